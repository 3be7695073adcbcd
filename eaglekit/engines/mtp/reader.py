"""What one release makes of an MTP head's packaging."""

import re
from collections.abc import Sequence
from dataclasses import replace

from eaglekit.drafters.layouts.unsupported import family_stem
from eaglekit.drafters.mtp.head import Head
from eaglekit.engines.catalogue import GATING_ENGINES, RELEASES
from eaglekit.engines.mtp.matching import Built, misbuilt_modules
from eaglekit.engines.mtp.maths import has_class
from eaglekit.engines.mtp.modules import STACKED_EXPERTS, ServedHead, served_head
from eaglekit.engines.mtp.overrides import check_overrides
from eaglekit.engines.reading import Attempt, EngineReading
from eaglekit.engines.releases.release import Fact, Fault, Release
from eaglekit.engines.shared.coverage import check_target_is_covered
from eaglekit.engines.shared.quantization import is_packed
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.quantization.config import Quantization
from eaglekit.options import Serving

_TRY_IT = "Try it on the engine itself."
_CONVERT = "Run `eaglekit convert MODEL --target MODEL --target-out DIR` with this engine, which {}."
_LIST_IT = _CONVERT.format("writes the list")


def judged_releases(chosen: Sequence[Release]) -> Sequence[Release]:
    if others := [release.engine for release in chosen if release.engine not in GATING_ENGINES]:
        message = f"eaglekit does not know how {others[0]} loads an MTP head."
        raise EaglekitError(Code.UNSUPPORTED, message, "Choose vllm or sglang.")
    return chosen or [release for release in RELEASES if release.engine in GATING_ENGINES]


def _report_unloaded(attempt: Attempt, served: ServedHead, cause: str, *, is_whole: bool, fix: str = "") -> None:
    """vLLM notices weights that it did not load, unless the model is quantized. Later releases notice only norms."""
    head, response = served.head, served.facts[0].without_tensors
    lacks_norms = is_whole or any(re.search(r"norm|attn\.\*", part) for part in head.missing)
    is_watched = served.release.engine == "vllm" and response != "is silent" and not head.model.quantization
    if (is_whole and response == "stops") or (
        is_watched and (lacks_norms or not served.has(Fault.MTP_MISSES_MATRICES))
    ):
        attempt.fails_to_start(Code.MTP_HEAD_MISSING, f"{cause}stops on the weights that are missing.", fix=fix)
    else:
        attempt.loses_acceptance(Code.MTP_HEAD_MISSING, f"{cause}drafts with weights that were never loaded.", fix=fix)


def _check_presence(attempt: Attempt, served: ServedHead) -> bool:
    """Says whether every tensor of the head reaches its class."""
    head = served.head
    hidden = head.unindexed - {"mtp.safetensors"} if served.has(Fault.MTP_ADDS_ITS_FILE) else head.unindexed
    if head.missing:
        fix = "" if head.family else "Use a separate drafter."
        _report_unloaded(attempt, served, "", is_whole=not head.tensors, fix=fix)
    elif hidden:
        cause = f"does not open the head's {listing(sorted(hidden))}, which the index does not name, and "
        fix = _CONVERT.format("writes a new index")
        _report_unloaded(attempt, served, cause, is_whole=hidden.issuperset(head.shards), fix=fix)
    elif homes := served.overlooked_homes:
        cause = f"looks for the head under {served.prefixes(0)[0]}*, not under {homes[0]}*, and "
        fix = _CONVERT.format("renames it")
        if served.release.engine == "vllm" or served.facts[0].stops_on_strays:  # vLLM's class for the model does
            attempt.fails_to_start(Code.MTP_HEAD_MISSING, f"{cause}stops on those tensors.", fix=fix)
        else:
            _report_unloaded(attempt, served, cause, is_whole=True, fix=fix)
    elif any(map(STACKED_EXPERTS.search, head.tensors)) and not served.loads_stacked_experts:
        report = attempt.fails_to_start if served.facts[0].stops_on_strays else attempt.loses_acceptance
        predicate = "loads the head's experts only one by one, and the files hold them stacked."
        report(Code.MTP_HEAD_MISSING, predicate, fix=_CONVERT.format("parts them"))
    else:
        if head.unindexed:
            attempt.warn(Code.MTP_HEAD_MISSING, "loads mtp.safetensors, though the index does not name it.")
        return True
    return False


def _report_misbuilt(attempt: Attempt, served: ServedHead, quantization: Quantization) -> None:
    misbuilt, is_strict = misbuilt_modules(served), served.facts[0].stops_on_strays
    found = {form: [each.name or each.weight for each in misbuilt if misbuilt[each] is form] for form in Built}
    found[Built.UNKNOWN] += served.unknown_matrices
    names = {form: listing(dict.fromkeys(found[form])) for form in Built}
    # A matrix of the wrong width stops any loader. One for which it has built no parameter may only be skipped.
    stops = quantization.halves_weights or (is_packed(quantization) and is_strict)
    report = attempt.fails_to_start if stops else attempt.loses_acceptance
    applies = f"applies {quantization.method} quantization to the head's plain"
    if names[Built.MIXED]:
        predicate = f"finds only some shards of {names[Built.MIXED]} on the ignore list."
        attempt.fails_to_start(Code.QUANTIZATION_SCOPE, predicate, fix=_LIST_IT)
    if names[Built.QUANTIZED]:
        predicate = f"{applies} {names[Built.QUANTIZED]}: nothing on the ignore list matches these names."
        report(Code.QUANTIZATION_SCOPE, predicate, fix=_LIST_IT)
    if names[Built.UNLISTABLE]:
        predicate = f"{applies} {names[Built.UNLISTABLE]}, whatever the ignore list says."
        report(Code.QUANTIZATION_SCOPE, predicate, fix="Quantize those too, or use another engine or release.")
    if names[Built.PLAIN]:
        report = attempt.fails_to_start if is_strict else report  # their scales are strays
        predicate = f"builds {names[Built.PLAIN]} plain, though the files hold them quantized."
        report(Code.QUANTIZATION_SCOPE, predicate, fix=_CONVERT.format("dequantizes them"))
    if names[Built.UNKNOWN]:
        attempt.is_not_covered(f"may or may not quantize {names[Built.UNKNOWN]}; eaglekit does not know.", _TRY_IT)


def _check_files(attempt: Attempt, served: ServedHead) -> None:
    head, quantization = served.head, served.head.model.quantization
    if not _check_presence(attempt, served):
        return
    if head.is_counted_out and served.has(Fault.MTP_NEEDS_COUNT):
        attempt.fails_to_start(Code.ENGINE_CONFIG, "builds the head from the config's count, which is 0.")
    elif head.is_undeclared:
        attempt.is_not_covered("may or may not assume one module.", _CONVERT.format("writes the count"))
    elif head.surplus_experts:
        attempt.fails_to_start(Code.ENGINE_CONFIG, "builds the head with fewer experts than its router scores.")
    elif quantization and served.scope:
        _report_misbuilt(attempt, served, quantization)
    elif served.kind:
        predicate = f"is not covered by eaglekit with this MTP head under {served.kind} quantization."
        attempt.is_not_covered(predicate, _TRY_IT)


def _may_have_class(release: Release, head: Head) -> bool:
    """For a family that eaglekit does not know, by the names that the release registers."""
    stems = list(map(family_stem, (head.model.family, *head.model.config.texts("architectures"))))
    drafters = (name for fact, names in release.facts.items() if fact.startswith(Fact.DRAFTERS) for name in names)
    return any(
        stem in name.replace("_", "").lower() for name in drafters if re.search("MTP|NextN", name) for stem in stems
    )


def _check_without_facts(attempt: Attempt, head: Head) -> None:
    release, kind = attempt.release, head.model.family
    if head.family and not has_class(release, head):
        fix = "`eaglekit check` without --engine shows the releases that have one."
        attempt.fails_to_start(Code.ARCHITECTURE, "has no class for this head.", fix=fix)
    elif not head.family and head.missing and not _may_have_class(release, head):
        attempt.fails_to_start(Code.ARCHITECTURE, f"has no MTP class named for {kind}.", fix="Use a separate drafter.")
    else:
        attempt.is_not_covered(f"is not covered by eaglekit with the MTP head of a {kind} model.", _TRY_IT)


def read_head_as(release: Release, head: Head, serving: Serving) -> EngineReading:
    attempt, model = Attempt(release), head.model
    is_quark = model.quantization and model.quantization.method == "quark"  # its list is known, if not its weights
    check_target_is_covered(attempt, replace(model, quantization=None) if is_quark else model, _TRY_IT)
    if serving.pipeline_parallel:
        attempt.is_not_covered("is not covered by eaglekit with an MTP head under pipeline parallelism.", _TRY_IT)
    if has_class(release, head) and (served := served_head(release, head)):
        _check_files(attempt, served)
        if serving.hf_overrides:
            check_overrides(attempt, served, serving.hf_overrides)
    else:
        _check_without_facts(attempt, head)
    return EngineReading(release, attempt.verdict, None, tuple(attempt.findings))
