"""Each engine's reader and launch command."""

from eaglekit.engines.llamacpp import reader as llamacpp
from eaglekit.engines.reading import Deployment, Launch, Loading
from eaglekit.engines.release import Release
from eaglekit.engines.sglang import reader as sglang
from eaglekit.engines.trtllm import reader as trtllm
from eaglekit.engines.vllm import reader as vllm
from eaglekit.spec.drafter import Drafter

_READERS = {"vllm": vllm, "sglang": sglang, "trtllm": trtllm, "llamacpp": llamacpp}


def build_drafter(loading: Loading) -> Drafter:
    """The drafter that the engine builds from the files. Raises `Stop` where it gives up."""
    drafter: Drafter = _READERS[loading.release.engine].build(loading)
    return drafter


def launch_command(release: Release, deployment: Deployment, launch: Launch) -> str:
    command: str = _READERS[release.engine].launch_command(release, deployment, launch)
    return command
