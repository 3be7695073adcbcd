"""What one release makes of an MTP head's packaging, and the command that serves it."""

import json
import shlex
from collections.abc import Sequence

from eaglekit.drafters.mtp.head import Head
from eaglekit.engines.catalogue import RELEASES
from eaglekit.engines.model_refs import ModelRef
from eaglekit.engines.mtp.matching import Built, Matcher
from eaglekit.engines.mtp.modules import ServedHead
from eaglekit.engines.reading import Attempt, EngineReading
from eaglekit.engines.releases.release import Fault, Release
from eaglekit.engines.shared.coverage import check_target_is_covered
from eaglekit.engines.shared.quantization import (
    LISTING_METHODS,
    Module,
    explained_patterns,
    is_packed,
    refuse_slow_patterns,
)
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.quantization.config import Quantization
from eaglekit.options import Serving

_ENGINES = ("vllm", "sglang")
_TRY_IT = "Try it on the engine itself."
_LIST_IT = "Run `eaglekit convert MODEL --target MODEL --target-out DIR` with this engine, which writes the list."


def judged_releases(chosen: Sequence[Release]) -> Sequence[Release]:
    if others := [release.engine for release in chosen if release.engine not in _ENGINES]:
        message = f"eaglekit does not know how {others[0]} loads an MTP head."
        raise EaglekitError(Code.UNSUPPORTED, message, "Choose vllm or sglang.")
    return chosen or [release for release in RELEASES if release.engine in _ENGINES]


def _check_presence(attempt: Attempt, served: ServedHead) -> None:
    """vLLM notices weights that it did not load, unless the model is quantized."""
    is_strict = served.release.engine == "vllm" and not served.head.model.quantization
    if is_strict or (served.has(Fault.MTP_CHECKS_LAYERS) and not served.head.tensors):
        attempt.fails_to_start(Code.MTP_HEAD_MISSING, "stops on the weights that are missing.")
    else:
        attempt.loses_acceptance(Code.MTP_HEAD_MISSING, "drafts with weights that were never loaded.")


def knows_ignore_list(head: Head) -> bool:
    """Whether the head's modules can be held against its model's list, under the names that engines give them."""
    quantization = head.model.quantization
    if not quantization or quantization.unknown_format:
        return False
    return quantization.method in LISTING_METHODS and head.family is not None


def misbuilt_modules(served: ServedHead, quantization: Quantization) -> dict[Module, Built]:
    """Those that the release builds otherwise than they are stored."""
    modules, matcher = served.linear_modules(), Matcher(served, quantization)
    refuse_slow_patterns(quantization, modules)
    with explained_patterns(quantization):
        built = {module: matcher.built(module) for module in modules}
    stored = {name: Built.QUANTIZED if is_so else Built.PLAIN for name, is_so in served.head.modules.items()}
    return {module: form for module, form in built.items() if form is not stored[module.weight]}


def _check_scope(attempt: Attempt, served: ServedHead, quantization: Quantization) -> None:
    misbuilt = misbuilt_modules(served, quantization)
    names = {form: listing(module.name for module in misbuilt if misbuilt[module] is form) for form in Built}
    if names[Built.MIXED]:
        predicate = f"finds only some shards of {names[Built.MIXED]} on the ignore list."
        attempt.fails_to_start(Code.QUANTIZATION_SCOPE, predicate, fix=_LIST_IT)
    if names[Built.QUANTIZED]:
        predicate = (
            f"applies {quantization.method} quantization to the head's plain {names[Built.QUANTIZED]}: "
            "nothing on the ignore list matches these names."
        )
        # SGLang only warns of a tensor for which it has built no parameter.
        is_stopped = "NVFP4" in served.modelopt_algorithm or (
            is_packed(quantization) and served.release.engine == "vllm"
        )
        report = attempt.fails_to_start if is_stopped else attempt.loses_acceptance
        report(Code.QUANTIZATION_SCOPE, predicate, fix=_LIST_IT)
    if names[Built.PLAIN]:
        predicate = f"builds {names[Built.PLAIN]} plain, though the files hold them quantized."
        fix = "Take them off the ignore list, or quantize the model again without its head."
        attempt.fails_to_start(Code.QUANTIZATION_SCOPE, predicate, fix=fix)


def _check_is_covered(attempt: Attempt, head: Head, serving: Serving) -> None:
    quantization = head.model.quantization
    check_target_is_covered(attempt, head.model, _TRY_IT)
    if not head.family:
        predicate = f"is not covered by eaglekit with the MTP head of a {head.model.model_type} model."
        attempt.is_not_covered(predicate, _TRY_IT)
    elif quantization and not quantization.unknown_format and quantization.method not in LISTING_METHODS:
        predicate = f"is not covered by eaglekit with an MTP head under {quantization.method} quantization."
        attempt.is_not_covered(predicate, _TRY_IT)
    if serving.hf_overrides or serving.pipeline_parallel:
        predicate = "is not covered by eaglekit with an MTP head under overrides or pipeline parallelism."
        attempt.is_not_covered(predicate, _TRY_IT)


def read_head_as(release: Release, head: Head, serving: Serving) -> EngineReading:
    attempt, served, quantization = Attempt(release), ServedHead(head, release), head.model.quantization
    _check_is_covered(attempt, head, serving)
    if served.has(Fault.MTP_NO_CLASS):
        attempt.fails_to_start(Code.ARCHITECTURE, "has no class for this head.", fix="Use a later release.")
    elif head.missing:
        _check_presence(attempt, served)
    elif head.is_undeclared:
        attempt.fails_to_start(Code.ENGINE_CONFIG, "builds the head from num_nextn_predict_layers, and finds none.")
    elif quantization and knows_ignore_list(head):
        _check_scope(attempt, served, quantization)
    return EngineReading(release, attempt.verdict, None, tuple(attempt.findings))


def head_launch_command(release: Release, model: ModelRef, k: int) -> str:
    if release.engine == "vllm":
        speculation = {"method": "mtp", "num_speculative_tokens": k}
        words = ["vllm", "serve", model.name, "--speculative-config", json.dumps(speculation)]
    else:
        words = ["python", "-m", "sglang.launch_server", "--model-path", model.name]
        words += ["--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"]
        words += ["--speculative-num-steps", str(k), "--speculative-num-draft-tokens", str(k + 1)]
    if model.revision:
        words += ["--revision", model.revision]
    return " && ".join(filter(None, (model.download, shlex.join(words))))
