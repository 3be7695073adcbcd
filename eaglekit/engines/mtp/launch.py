"""The commands that serve a model with its own head."""

import json
import shlex

from eaglekit.engines.reading import Launch
from eaglekit.engines.release import Release


def launch_command(release: Release, launch: Launch) -> str:
    if release.engine == "vllm":
        speculation = {"method": "mtp", "num_speculative_tokens": launch.k}
        words = ["vllm", "serve", launch.target, "--speculative-config", json.dumps(speculation)]
    else:
        words = ["python", "-m", "sglang.launch_server", "--model-path", launch.target]
        words += ["--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"]
        words += ["--speculative-num-steps", str(launch.k), "--speculative-num-draft-tokens", str(launch.k + 1)]
    if launch.target_revision:
        words += ["--revision", launch.target_revision]
    return " && ".join([*launch.before, shlex.join(words)])
