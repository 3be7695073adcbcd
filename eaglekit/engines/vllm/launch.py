"""The command that serves a drafter with vLLM."""

import json
import shlex

from eaglekit.engines.reading import Deployment, Launch
from eaglekit.engines.release import Release
from eaglekit.engines.requirements import missing_image_field


def launch_command(release: Release, deployment: Deployment, launch: Launch) -> str:
    target, serving = deployment.target, deployment.serving
    speculation = {"method": deployment.trained.method.kind, "model": launch.draft, "num_speculative_tokens": launch.k}
    if launch.draft_revision:
        speculation["revision"] = launch.draft_revision
    words = ["vllm", "serve", launch.target, "--speculative-config", json.dumps(speculation, ensure_ascii=False)]
    overrides = deployment.overrides
    if field := missing_image_field(release, target):
        overrides[field] = target.image_token
    if overrides:
        words += ["--hf-overrides", json.dumps(overrides)]
    if serving.pipeline_parallel:
        words += ["--pipeline-parallel-size", "2"]
    if launch.target_revision:
        words += ["--revision", launch.target_revision]
    return shlex.join(words)
