"""What each release makes of n-gram lookup, a draft model and an assistant, and the commands that serve them."""

from eaglekit.drafters.alternatives import Alternative, Lookup, Standalone, TokenizerMatch
from eaglekit.drafters.mtp.assistant import Assistant
from eaglekit.drafters.spec.cost import target_cost
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.catalogue import DEFAULT_ENGINE, GATING_ENGINES, releases_of
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.model_refs import Launch
from eaglekit.engines.mtp.launch import assistant_command
from eaglekit.engines.mtp.maths import has_assistant
from eaglekit.engines.reading import Attempt, EngineReading
from eaglekit.engines.releases.faults import has_fault
from eaglekit.engines.releases.release import Fault, Release
from eaglekit.engines.sglang import launch as sglang
from eaglekit.engines.sglang.serving import served_context
from eaglekit.engines.shared.coverage import check_target_is_covered
from eaglekit.engines.shared.requests import check_requests
from eaglekit.engines.vllm import launch as vllm
from eaglekit.findings import Code

_TRY_IT = "Try it on the engine itself, or measure it as vLLM runs it."


def takes_earliest_match(deployment: Deployment) -> bool:
    """vLLM's first lookup does, and drafts nothing without a match. Its second takes the latest match, and fills its
    drafts up with the last token."""
    release = deployment.release if deployment.release.engine == DEFAULT_ENGINE else releases_of(DEFAULT_ENGINE)[-1]
    return has_fault(Fault.EARLIEST_MATCH, release, Lookup.name)


def skips_first_token(release: Release) -> bool:
    return has_fault(Fault.SKIPS_FIRST_TOKEN, release, Standalone.name)


def is_modelled(alternative: Alternative, release: Release) -> bool:
    """Whether eaglekit's figure would be that release's."""
    return release.engine == "vllm" if isinstance(alternative, Lookup) else release.engine in GATING_ENGINES


def _is_plain(model: Target) -> bool:
    return len(model.layer_types) == 1 and not model.multimodal and not target_cost(model).state_bytes


def _check_vllm_model(attempt: Attempt, model: Target, target: Target) -> int | None:
    """Gives the longest request that it drafts for, if that is less than the target takes."""
    if has_fault(Fault.NO_DRAFT_MODELS, attempt.release, Standalone.name):
        attempt.fails_to_start(Code.ARCHITECTURE, "takes no draft model.", fix="Use a later release.")
    ours, theirs = model.context_length, target.context_length
    if not (ours and theirs and ours < theirs):
        return None
    attempt.warn(Code.CONTEXT, f"drafts only within the draft model's context, {ours} tokens.")
    return ours


def _check_sglang_model(attempt: Attempt, model: Target, target: Target, match: TokenizerMatch | None) -> None:
    ours, theirs = served_context(model.text), served_context(target.text)
    if ours < theirs:
        predicate = f"refuses a draft model whose context, {ours}, is shorter than the target's {theirs}."
        attempt.fails_to_start(Code.CONTEXT, predicate, fix="Serve it with vLLM.")
    if has_fault(Fault.IGNORES_TOKENIZERS, attempt.release, Standalone.name):
        return
    if not match:
        attempt.is_not_covered("compares the two tokenizers, and one is not at hand.", "Give --target too.")
    elif not match.has_same_special_tokens:
        attempt.fails_to_start(Code.ENGINE_VOCABULARY, "refuses a draft model with other special tokens.", fix=_TRY_IT)


def _check_assistant(attempt: Attempt, model: Target, deployment: Deployment) -> None:
    if not has_assistant(attempt.release, model.family):
        attempt.fails_to_start(Code.ARCHITECTURE, "has no class for an assistant.", fix="Use a later release.")
    elif model.quantization:
        attempt.is_not_covered("is not covered by eaglekit with a quantized assistant.")
    elif attempt.release.engine == "sglang" and deployment.is_drawing:
        attempt.is_not_covered("does not sample an assistant's drafts.", "Leave out --sample-drafts.")


def _check_coverage(attempt: Attempt, alternative: Alternative, deployment: Deployment) -> None:
    target = deployment.target
    check_target_is_covered(attempt, target)
    if target.adapter or deployment.pipeline_parallel or target_cost(target).state_bytes:
        predicate = (
            f"is not covered by eaglekit with {alternative.title} beside an adapter, stages or recurrent layers."
        )
        attempt.is_not_covered(predicate)
    if isinstance(alternative, Standalone):
        check_target_is_covered(attempt, alternative.model)
        if target.multimodal or not _is_plain(alternative.model):
            attempt.is_not_covered("is not covered by eaglekit with a draft model beside images or mixed layers.")


def read_alternative_as(
    release: Release, alternative: Alternative, deployment: Deployment, match: TokenizerMatch | None
) -> EngineReading:
    attempt, longest = Attempt(release), None
    if release.engine == "sglang" and isinstance(alternative, Lookup):
        predicate = "looks n-grams up in a tree that all requests share, so its figure depends on their order."
        attempt.is_not_covered(predicate, "Try it there, with --speculative-algorithm NGRAM, or measure it for vLLM.")
    elif not is_modelled(alternative, release):
        attempt.is_not_covered(f"is not covered by eaglekit with {alternative.title}.", _TRY_IT)
    else:
        _check_coverage(attempt, alternative, deployment)
        check_requests(attempt, deployment, alternative.name)
    if isinstance(alternative, Standalone) and release.engine == "vllm":
        longest = _check_vllm_model(attempt, alternative.model, deployment.target)
    if isinstance(alternative, Standalone) and release.engine == "sglang":
        _check_sglang_model(attempt, alternative.model, deployment.target, match)
    if isinstance(alternative, Assistant) and is_modelled(alternative, release):
        _check_assistant(attempt, alternative.model, deployment)
    return EngineReading(release, attempt.verdict, None, tuple(attempt.findings), longest_request=longest)


def alternative_command(release: Release, alternative: Alternative, deployment: Deployment, launch: Launch) -> str:
    if isinstance(alternative, Assistant):
        return assistant_command(release, deployment, launch)
    if isinstance(alternative, Lookup):
        speculation = {"method": Lookup.name, **alternative.lengths}
        command = vllm.serve_command(release, speculation, Lookup.name, deployment, launch)
    elif release.engine == "vllm":
        speculation = {"method": Standalone.name, "model": launch.draft.name}
        command = vllm.serve_command(release, speculation, Standalone.name, deployment, launch)
    else:
        command = sglang.standalone_command(release, alternative.model, deployment, launch)
    return " && ".join([*launch.downloads, command])
