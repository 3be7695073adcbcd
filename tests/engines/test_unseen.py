"""What eaglekit has never seen is unknown: never a pass, and never the fault of the engine or the user."""

import shutil
import string
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eaglekit
from tests.support import layouts, mtp, quantize
from tests.support.drafters import random_drafter, save
from tests.support.layouts import edit_config, read_config
from tests.support.recipes import write_recipe
from tests.support.zoo import FINE

NAMES = st.text(string.ascii_lowercase, min_size=2, max_size=6).map("zq{}".format)  # no real name begins so
RELEASES = st.one_of(
    st.tuples(st.integers(2, 40), st.integers(0, 99)).map("{0[0]}.{0[1]}".format),
    st.integers(40, 999).map("0.{}.0".format),
    st.integers(0, 3).map("0.{}.1".format),
)


@dataclass
class Job:
    folder: Path
    draft: Path
    target: Path
    engine: str | None

    def arguments(self, command, prompts):
        if command == "run":
            measuring = {"prompts": {"file": prompts}, "decoding": {"max_new_tokens": 8}}
            models = {"draft": self.draft, "target": self.target, "output": self.folder / "out"}
            engines = {"convert": {"engines": [self.engine]}} if self.engine else {}
            return [command, write_recipe(self.folder / "recipe.yaml", **models, **measuring, **engines)]
        own = {
            "check": [],
            "convert": ["--target-out" if self.draft == self.target else "--out", self.folder / "out"],
            "validate": ["--prompts", prompts, "--max-new-tokens", 8, "--no-cache"],
        }[command]
        return [command, self.draft, "--target", self.target, *own, *(["--engine", self.engine] if self.engine else [])]


def _class_name(name):
    return f"{name.capitalize()}ForCausalLM"


def _edit_quantization(folder, **changes):
    edit_config(folder, quantization_config=read_config(folder).get("quantization_config", {}) | changes)


def _unseen_form(folder, name):
    method = read_config(folder).get("quantization_config", {}).get("quant_method")
    key = {"compressed-tensors": "format", "fp8": "fmt", "gptq": "checkpoint_format", "modelopt": "quant_algo"}
    _edit_quantization(folder, **{key.get(method, "quant_method"): name})


def _unseen_method(job, name):
    key = "speculators_model_type" if "speculators_model_type" in read_config(job.draft) else None
    edit_config(job.draft, **{key: name} if key else {"architectures": [f"{name.capitalize()}DraftModel"]})


CHANGES = {
    "family": lambda job, name: edit_config(job.target, model_type=name, architectures=[_class_name(name)]),
    "model type": lambda job, name: edit_config(job.target, model_type=name),
    "class": lambda job, name: edit_config(job.target, architectures=[_class_name(name)]),
    "target's quantization": lambda job, name: _edit_quantization(job.target, quant_method=name),
    "target's form": lambda job, name: _unseen_form(job.target, name),
    "drafter's quantization": lambda job, name: _edit_quantization(job.draft, quant_method=name),
    "drafter's form": lambda job, name: _unseen_form(job.draft, name),
    "method": _unseen_method,
}
EVERY_COMMAND = ("check", "convert", "validate", "run")
# Each passes as it is: the drafter, the target, the engines and the commands.
SOUND = [
    ("eagle3", "llama", (None, "vllm", "vllm@0.20"), EVERY_COMMAND),
    ("eagle3", "llama", ("sglang", "llamacpp"), ("convert", "run")),
    ("eagle3", "llama", ("trtllm",), ("convert",)),
    ("eagle3", "W8A8", (None, "vllm"), EVERY_COMMAND),
    ("eagle3", "gptq", (None,), ("check", "convert")),
    ("speculators", "llama", (None, "vllm"), EVERY_COMMAND),
    ("packed", "llama", (None,), ("convert", "run")),
    ("dflash", "llama", (None, "vllm", "sglang"), EVERY_COMMAND),
    ("mtp", "mtp", (None, "vllm", "sglang"), ("check",)),
    ("unlisted mtp", "unlisted mtp", ("vllm", "sglang"), ("convert",)),
]
CASES = [
    (draft, target, engine, command)
    for draft, target, engines, commands in SOUND
    for engine in engines
    for command in commands
]


@pytest.fixture(scope="module")
def models(zoo, pair, tmp_path_factory):
    home = tmp_path_factory.mktemp("sound")
    for source, name, method in (
        (pair.target, "W8A8", "W8A8"),
        (pair.target, "gptq", "gptq"),
        (pair.draft, "packed", "W4A16"),
    ):
        quantize.quantize(source, home / name, method)
    eaglekit.convert(pair.draft, home / "speculators", pair.target, options=eaglekit.Conversion(layout="speculators"))
    mtp.save_model(home / "mtp", "glm4_moe", "fp8", head="quantized")
    mtp.save_model(home / "unlisted mtp", "glm4_moe", "W8A8")
    built = {"llama": pair.target, "eagle3": pair.draft, "dflash": zoo.pair("llama", "dflash").draft}
    return built | {folder.name: folder for folder in home.iterdir()}


@pytest.fixture
def outcome(cli, zoo, models, tmp_path_factory):
    """Runs a case on copies of its models, after `change`. Gives the result, and whether anything was written."""

    def run(case, change=lambda job: None):
        draft, target, engine, command = case
        folder = tmp_path_factory.mktemp("unseen")
        copies = {name: shutil.copytree(models[name], folder / name) for name in {draft, target}}
        job = Job(folder, copies[draft], copies[target], engine)
        change(job)
        return cli(*job.arguments(command, zoo.prompts)), (folder / "out").exists()

    return run


@pytest.mark.quick(18)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_case_passes_until_something_is_changed(outcome, case):
    result, _ = outcome(case)
    assert result.code == 0, result.text


@settings(max_examples=3 * settings().max_examples)
@given(st.sampled_from(CASES), st.sampled_from(list(CHANGES)), NAMES)
def test_an_unseen_family_format_or_method_never_gives_exit_0(outcome, case, change, name):
    result, written = outcome(case, lambda job: CHANGES[change](job, name))
    assert (result.code, written) in ((1, False), (2, False)), result.text


@given(st.sampled_from(CASES), RELEASES)
def test_an_unseen_release_gives_exit_2(outcome, case, version):
    def change(job):
        job.engine = f"{(job.engine or 'vllm').partition('@')[0]}@{version}"

    result, written = outcome(case, change)
    assert (result.code, written) == (2, False), result.text


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("fields", [{"quantization_config": {"quant_method": "zq"}}, {"model_type": "zq"}])
def test_a_head_that_is_not_covered_is_neither_fine_nor_repaired(cli, tmp_path, fields, engine):
    model = mtp.save_model(tmp_path / "model", "glm4_moe", "W8A8")
    edit_config(model, **fields)
    given = (model, "--target", model, "--engine", engine)
    checked = cli("check", *given, "--format", "json")
    assert (checked.code, [each["verdict"] for each in checked.json["engines"]]) == (2, ["unknown"])
    assert (cli("convert", *given, "--target-out", tmp_path / "out").code, (tmp_path / "out").exists()) == (2, False)


@pytest.mark.parametrize("engine", ["trtllm", "llamacpp"])
def test_an_engine_is_not_blamed_for_a_method_that_eaglekit_does_not_follow_there(cli, target, tmp_path, engine):
    result = cli("check", save(tmp_path, *random_drafter("mla")), "--target", target, "--engine", engine)
    assert (result.code, "is not covered by eaglekit" in result.words, "no class" in result.words) == (2, True, False)


def test_an_assistant_is_refused_as_what_it_is(cli, target, tmp_path):
    config, weights = random_drafter()
    named = {"architectures": ["LaterAssistantForCausalLM"], "model_type": "later_assistant"}
    weights = layouts.renamed(weights, ("hidden_norm", "encoder.norm"))
    result = cli("check", save(tmp_path, config | named, weights), "--target", target)
    said = " ".join(result.text.split())
    assert (result.code, f"{named['architectures'][0]} assistant" in said) == (2, True)
    assert "says nothing against the files or the engines" in said


def test_unknown_is_not_counted_as_fine_in_any_format(cli, pair, tmp_path):
    target = layouts.target_config(tmp_path / "target", pair.target, model_type="zq", architectures=["ZqForCausalLM"])
    reports = [tmp_path / f"report.{suffix}" for suffix in ("json", "xml", "md", "html")]
    result = cli("check", pair.draft, "--target", target, *(f"--report={path}" for path in reports))
    assert (result.code, "ZqForCausalLM" in result.text, "vllm serve" in result.text) == (2, True, False)
    for path in reports:
        assert "EK422" in path.read_text()
        assert f'"verdict": "{FINE}"' not in path.read_text()
    assert 'errors="0"' not in reports[1].read_text() or 'failures="0"' not in reports[1].read_text()
