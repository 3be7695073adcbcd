"""The command that serves a drafter with SGLang."""

import json
import shlex
from collections.abc import Iterable

from eaglekit.drafters.alternatives import Standalone
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.deployment import Deployment, Schedule
from eaglekit.engines.model_refs import Launch
from eaglekit.engines.releases.faults import has_fault, strikes
from eaglekit.engines.releases.release import Fault, Release
from eaglekit.options import Tree

_SCHEDULE_FILE = "eaglekit-schedule.json"
_CACHE_DTYPES = {"fp8": "fp8_e4m3", "float16": "bfloat16"}  # its names for those that vLLM calls otherwise


def launch_window(release: Release, drafter: Drafter, target: Target) -> int | None:
    """One option sets the window, for every layer, and only EAGLE-3's class takes it."""
    windows = set(drafter.attention.windows)
    if len(windows) > 1 or drafter.method.name != "eagle3":
        return None
    window = windows.pop()
    return None if window == 1 or strikes(Fault.NO_WINDOW, release, drafter, target) else window


def default_dtype(target: Target) -> str:
    """What it would choose for the target. Left to choose, it may take another for the drafter."""
    if target.dtype in ("float16", "bfloat16"):
        return target.dtype
    return "float16" if target.dtype == "float32" and not target.family.startswith("gemma") else "bfloat16"


def _dtype_words(deployment: Deployment, drafter: Drafter | None = None) -> list[str]:
    """A float32 target has no need of the float16 that it would get, and a bfloat16 drafter could overflow there."""
    is_free = deployment.target.dtype == "float32" and drafter and drafter.dtype == "BF16"
    return ["--dtype", deployment.launch_dtype or ("bfloat16" if is_free else default_dtype(deployment.target))]


def _sampling_words(deployment: Deployment) -> list[str]:
    """Its own API takes these defaults. Its OpenAI API takes only those of the target's generation config."""
    words = []
    if deployment.is_measured and deployment.target_defaults is None:
        words += ["--sampling-defaults", "openai"]
    if defaults := deployment.launch_sampling(takes_targets=False):
        words += ["--preferred-sampling-params", json.dumps(defaults)]
    return words


def _chain_words(deployment: Deployment, steps: int) -> list[str]:
    tree = deployment.tree or Tree(steps, 1, steps + 1)
    words = ["--speculative-num-steps", str(tree.steps), "--speculative-eagle-topk", str(tree.top_k)]
    return [*words, "--speculative-num-draft-tokens", str(tree.tokens)]


def _most_steps(schedule: Schedule, k: int) -> int:
    return max((steps for *_, steps in schedule), default=k)


def _schedule_words(schedule: Schedule) -> list[str]:
    return ["--speculative-adaptive", "--speculative-adaptive-config", _SCHEDULE_FILE] if schedule else []


def _after_writing(schedule: Schedule, command: str) -> str:
    if not schedule:
        return command
    config = json.dumps({str(first): {"candidate_steps": [steps]} for first, _, steps in schedule})
    return f"{shlex.join(['printf', '%s', config])} > {_SCHEDULE_FILE} && {command}"


def _unquantized_words(release: Release, method: str, target: Target) -> list[str]:
    """A drafter would otherwise inherit the target's quantization."""
    has_option = not has_fault(Fault.NO_DRAFT_QUANTIZATION_OPTION, release, method)
    return ["--speculative-draft-model-quantization", "unquant"] if target.quantization and has_option else []


def launch_command(release: Release, drafter: Drafter, deployment: Deployment, launch: Launch) -> str:
    target, method, k = deployment.target, drafter.method, deployment.k
    schedule = deployment.schedule_for(release, method.name)
    words = ["--speculative-algorithm", method.kind.upper(), "--speculative-draft-model-path", launch.draft.name]
    if method.kind == "dspark":  # it would take the trained block, and refuse any other count of tokens
        words += ["--speculative-dspark-block-size", str(k)]
    if method.drafts_in_one_pass:
        words += ["--speculative-num-draft-tokens", str(k + 1)]
    else:
        words += _chain_words(deployment, _most_steps(schedule, k))
    words += [*_schedule_words(schedule), *_dtype_words(deployment, drafter)]
    if not drafter.quantization:
        words += _unquantized_words(release, method.name, target)
    if window := launch_window(release, drafter, target):
        words += ["--speculative-draft-window-size", str(window - 1)]  # it does not count the token itself
    if drafter.has_token_list and launch.token_list:
        words += ["--speculative-token-map", launch.token_list]
    if deployment.is_drawing and not has_fault(Fault.ALWAYS_SAMPLES_DRAFTS, release, method.name):
        words.append("--speculative-use-rejection-sampling")
    return _after_writing(schedule, _serve_command(words, deployment, launch))


def head_command(release: Release, method: str, needed: Iterable[str], deployment: Deployment, launch: Launch) -> str:
    """`needed` holds the words without which the release does not serve that head."""
    schedule = deployment.schedule_for(release, method)
    steps = _most_steps(schedule, deployment.k)
    tree = deployment.tree or Tree(steps, 1, steps + 1)
    words = ["--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", str(tree.top_k)]
    words += ["--speculative-num-steps", str(tree.steps), "--speculative-num-draft-tokens", str(tree.tokens)]
    words += [*_schedule_words(schedule), *needed]
    if deployment.launch_dtype:
        words += _dtype_words(deployment)
    if deployment.is_drawing:
        words.append("--speculative-use-rejection-sampling")
    return _after_writing(schedule, _serve_command(words, deployment, launch))


def assistant_command(release: Release, method: str, deployment: Deployment, launch: Launch) -> str:
    """It knows an assistant by its class. It neither samples its drafts nor changes k for it."""
    words = ["--speculative-algorithm", "NEXTN", "--speculative-draft-model-path", launch.draft.name]
    words += [*_chain_words(deployment, deployment.k), *_dtype_words(deployment)]
    words += _unquantized_words(release, method, deployment.target)
    return _serve_command(words, deployment, launch)


def standalone_command(release: Release, model: Target, deployment: Deployment, launch: Launch) -> str:
    words = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", launch.draft.name]
    words += [*_chain_words(deployment, deployment.k), *_dtype_words(deployment)]
    # The draft model's cache is one token ahead of the prefix that it is filed under. After a shared
    # beginning it would read the first token of another request's text.
    words.append("--disable-radix-cache")
    if not model.quantization:
        words += _unquantized_words(release, Standalone.name, deployment.target)
    return _serve_command(words, deployment, launch)


def _serve_command(drafting: list[str], deployment: Deployment, launch: Launch) -> str:
    words = ["python", "-m", "sglang.launch_server", "--model-path", launch.target.name, *drafting]
    if size := deployment.serving.tensor_parallel:
        words += ["--tp-size", str(size)]
    if cache_dtype := deployment.launch_cache_dtype:
        words += ["--kv-cache-dtype", _CACHE_DTYPES.get(cache_dtype, cache_dtype)]
    if deployment.overrides:
        words += ["--json-model-override-args", json.dumps(deployment.overrides)]
    if deployment.pipeline_parallel:
        words += ["--pp-size", "2"]
    if launch.target.revision:
        words += ["--revision", launch.target.revision]
    if deployment.chat_template:
        words += ["--chat-template", deployment.chat_template]
    if deployment.trust_remote_code:
        words.append("--trust-remote-code")
    if launch.adapter:
        words += ["--enable-lora", "--lora-paths", f"adapter={launch.adapter.name}"]
    if launch.draft.revision:
        words += ["--speculative-draft-model-revision", launch.draft.revision]
    return shlex.join([*words, *_sampling_words(deployment)])
