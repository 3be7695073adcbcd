"""The commands that serve a model with its MTP head, or with Gemma 4's assistant."""

from dataclasses import replace

from eaglekit.drafters.mtp.head import Head
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.model_refs import Launch, ModelRef
from eaglekit.engines.mtp.rows import ASSISTANT_FAMILY, fitting_rows
from eaglekit.engines.releases.release import Release
from eaglekit.engines.sglang import launch as sglang
from eaglekit.engines.vllm import launch as vllm


def head_command(release: Release, head: Head, deployment: Deployment, launch: Launch) -> str:
    """The head lies in the target's files, so `launch.draft` is not read."""
    method = head.method
    needed = [word for row in fitting_rows(release, head, "rule", deployment.k) for word in row.words]
    if release.engine == "vllm":  # it would read the head from the newest revision, whichever the target's is
        launch = replace(launch, draft=ModelRef("", launch.target.revision))
        command = " ".join([vllm.serve_command(release, {"method": "mtp"}, method, deployment, launch), *needed])
    else:
        launch = replace(launch, draft=ModelRef(""))
        command = sglang.head_command(release, method, needed, deployment, launch)
    return " && ".join([*launch.downloads, command])


def assistant_command(release: Release, deployment: Deployment, launch: Launch) -> str:
    method = f"mtp-{ASSISTANT_FAMILY}"
    if release.engine == "vllm":
        speculation = {"method": "mtp", "model": launch.draft.name}
        command = vllm.serve_command(release, speculation, method, deployment, launch)
    else:
        command = sglang.assistant_command(release, method, deployment, launch)
    return " && ".join([*launch.downloads, command])
