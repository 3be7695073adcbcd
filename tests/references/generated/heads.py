"""Generated cases of MTP heads: a tiny trained model, quantized or not, whose files were damaged in one way."""

import hashlib
import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import eaglekit
from eaglekit.drafters.mtp.head import open_head
from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.engines.model_refs import launch_of, target_ref
from eaglekit.engines.mtp.launch import head_command
from eaglekit.findings import errors
from eaglekit.options import Options
from tests.references.generated.cases import NEW_TOKENS
from tests.references.generated.comparison import Claim, disagreement
from tests.support.heads import save_model
from tests.support.measured_heads import seeded_prompts
from tests.support.repackaging import DAMAGES, Files, quantize_model
from tests.support.zoo import FINE, write_prompts

# Those that each engine runs on a CPU, with what it needs for them there.
_TEXT_ONLY, _NOT_RECURRENT = "--language-model-only", "--no-enable-prefix-caching"
_FLAGS = {"qwen3_5": f"{_TEXT_ONLY} {_NOT_RECURRENT}", "qwen3_next": _NOT_RECURRENT, "exaone4_5": _TEXT_ONLY}
_SGLANG_FLAGS = dict.fromkeys(("qwen3_next", "nemotron_h"), "--disable-radix-cache")
_MODELS = {
    "vllm": ("qwen3_5", "qwen3_next", "deepseek", "glm", "glm_lite", "mimo", "ernie", "exaone", "exaone4_5", "hy3"),
    "sglang": ("qwen3_next", "deepseek", "glm", "glm_lite", "mimo", "ernie", "hy3", "nemotron_h"),
}
_WITH_EXPERTS = ("qwen3_next", "deepseek", "glm", "glm_lite", "hy3")
_UNDER_QUANTIZATION = {
    "vllm": ("unlisted", "listed", "quantized", "overlisted", "dropped"),
    "sglang": ("unlisted", "listed", "dropped"),
}


@dataclass(frozen=True)
class HeadCase:
    model: str
    method: str  # of quantization, or `plain`
    damage: str

    k = 3
    prompts = seeded_prompts(4)

    def __str__(self):
        return f"{self.model}/{self.method}/{self.damage}"

    @classmethod
    def named(cls, name):
        return cls(*name.split("/"))

    @classmethod
    def drawn(cls, seed, engine):
        """Seeds in a row go through every kind of damage."""
        name = engine.partition("@")[0]
        kinds = [("plain", damage) for damage in DAMAGES] + [("W8A8", head) for head in _UNDER_QUANTIZATION[name]]
        method, damage = kinds[seed % len(kinds)]
        models = [model for model in _MODELS[name] if damage != "stacked" or model in _WITH_EXPERTS]
        if method != "plain" and "nemotron_h" in models:  # SGLang then needs half precision, in which it fails on a CPU
            models.remove("nemotron_h")
        return cls(random.Random(f"{engine} {seed}").choice(models), method, damage)

    @property
    def is_exact(self):
        return self.method == "plain"

    def save(self, base, folder, engine):
        """SGLang has no quantized kernels here, so its config exempts the model's own layers."""
        files = Files.of(base)
        if self.method != "plain":
            quantize_model(files, self.method, self.damage, rounds_body=engine.startswith("vllm"))
        DAMAGES.get(self.damage, DAMAGES["sound"])(files)
        return files.save(folder, base)


def _counters(case, model, engine):
    prompts = write_prompts(model.with_name("prompts.jsonl"), [{"prompt_token_ids": ids} for ids in case.prompts])
    acceptance = eaglekit.validate(
        model,
        model,
        engine=engine,
        prompts=eaglekit.Prompts(file=prompts),
        decoding=eaglekit.Decoding(k=case.k, max_k=case.k, max_new_tokens=NEW_TOKENS),
        runtime=eaglekit.Runtime(device="cpu", dtype="float32"),
    ).acceptance
    return [acceptance.drafts, *acceptance.accepted_per_position]


def _command(case, engine, model):
    """As a report prints it, though also where the verdict is not fine."""
    head, options = open_head(model), Options(decoding=eaglekit.Decoding(k=case.k))
    deployment, name = resolve_deployment(options, head.model, is_measured=False), target_ref(head.model)
    command = head_command(select_releases([engine]).releases[0], head, deployment, launch_of(head.model, name, name))
    flags = _FLAGS if engine.startswith("vllm") else _SGLANG_FLAGS
    return f"{command} {flags.get(case.model, '')}"


def _claim(case, form, engine, model, sound):
    report, command = eaglekit.check(model, model, engines=[engine], k=case.k), _command(case, engine, model)
    verdict, head = report.engines[0].verdict, open_head(model)
    given = json.dumps([command.replace(str(model), "MODEL"), head.model.config.values, head.files], sort_keys=True)
    is_its_own = (case.damage, form) == ("another-head", "as-is") or (verdict == "fine" and not case.is_exact)
    return Claim(
        case=case,
        form=form,
        command=command,
        fingerprint=hashlib.sha256(given.encode()).hexdigest()[:12],
        verdict=verdict,
        findings=tuple(errors(report.findings)),
        as_trained=_counters(case, model, engine) if is_its_own else sound,
        as_read=None,
        in_float32=engine.startswith("vllm"),
    )


def head_claims(case, engine, root):
    """The second is left out where `convert` finds nothing to change, or refuses. The first is left out where SGLang
    would need a quantized kernel for it."""
    folder = Path(tempfile.mkdtemp(prefix="case-", dir=root))
    base, converted = save_model(case.model, folder / "base"), folder / "converted"
    model, sound = case.save(base, folder / "model", engine), _counters(case, base, engine)
    found = [_claim(case, "as-is", engine, model, sound)]
    if engine.startswith("sglang") and not case.is_exact and found[0].verdict != FINE:
        found = []
    eaglekit.convert(base, None, model, options=eaglekit.Conversion(engines=(engine,), target_out=converted))
    return [*found, _claim(case, "converted", engine, converted, sound)] if converted.exists() else found


def head_disagreement(claim, run):
    """An unknown verdict claims nothing, until it is converted."""
    if claim.verdict == "unknown":
        return None if claim.form == "as-is" else "unknown once converted"
    return disagreement(claim, run)
