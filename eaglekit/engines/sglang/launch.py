"""The command that serves a drafter with SGLang."""

import json
import shlex

from eaglekit.drafters.spec.target import Target
from eaglekit.engines.reading import Deployment, Launch
from eaglekit.engines.releases.faults import strikes
from eaglekit.engines.releases.release import Fault, Release
from eaglekit.options import Tree


def launch_window(release: Release, deployment: Deployment) -> int | None:
    """One option sets the window, for every layer, and only EAGLE-3's class takes it."""
    drafter = deployment.trained
    windows = set(drafter.attention.windows)
    if len(windows) > 1 or drafter.method.name != "eagle3":
        return None
    window = windows.pop()
    return None if window == 1 or strikes(Fault.NO_WINDOW, release, drafter, deployment.target) else window


def launch_dtype(target: Target) -> str:
    """What it would choose for the target. Left to choose, it chooses again for the drafter, and the two may differ."""
    if target.dtype in ("float16", "bfloat16"):
        return target.dtype
    return "float16" if target.dtype == "float32" and not target.family.startswith("gemma") else "bfloat16"


def launch_command(release: Release, deployment: Deployment, launch: Launch) -> str:
    drafter, target = deployment.trained, deployment.target
    tree = launch.tree or Tree(launch.k, 1, launch.k + 1)
    words = ["python", "-m", "sglang.launch_server", "--model-path", launch.target]
    words += ["--speculative-algorithm", drafter.method.kind.upper()]
    words += ["--speculative-draft-model-path", launch.draft]
    if not drafter.method.drafts_in_one_pass:
        words += ["--speculative-num-steps", str(launch.k)]
        words += ["--speculative-eagle-topk", str(tree.top_k)]
    if drafter.method.kind == "dspark":  # it would take the trained block, and refuse any other count of tokens
        words += ["--speculative-dspark-block-size", str(launch.k)]
    words += ["--speculative-num-draft-tokens", str(tree.tokens)]
    words += ["--dtype", launch_dtype(target)]
    has_option = not strikes(Fault.NO_DRAFT_QUANTIZATION_OPTION, release, drafter, target)
    if target.quantization and not drafter.quantization and has_option:
        words += ["--speculative-draft-model-quantization", "unquant"]
    if window := launch_window(release, deployment):
        words += ["--speculative-draft-window-size", str(window - 1)]  # it does not count the token itself
    if drafter.has_token_list and launch.token_list:
        words += ["--speculative-token-map", launch.token_list]
    if deployment.overrides:
        words += ["--json-model-override-args", json.dumps(deployment.overrides)]
    if deployment.serving.pipeline_parallel:
        words += ["--pp-size", "2"]
    if launch.target_revision:
        words += ["--revision", launch.target_revision]
    if launch.chat_template:
        words += ["--chat-template", launch.chat_template]
    if launch.trust_remote_code:
        words.append("--trust-remote-code")
    if launch.adapter:
        words += ["--enable-lora", "--lora-paths", f"adapter={launch.adapter}"]
    if launch.draft_revision:
        words += ["--speculative-draft-model-revision", launch.draft_revision]
    return shlex.join(words)
