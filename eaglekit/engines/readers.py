"""Each engine's reader and launch command."""

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.engines import llamacpp, trtllm
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.loading import Loading
from eaglekit.engines.model_refs import Launch
from eaglekit.engines.releases.release import Release
from eaglekit.engines.sglang import launch as sglang_launch
from eaglekit.engines.sglang import reader as sglang
from eaglekit.engines.shared.coverage import check_adapter, check_target_is_covered
from eaglekit.engines.shared.precision import choose_drafter_dtype
from eaglekit.engines.shared.requests import check_requests
from eaglekit.engines.vllm import launch as vllm_launch
from eaglekit.engines.vllm import reader as vllm

_READERS = {"vllm": vllm.build, "sglang": sglang.build, "trtllm": trtllm.build, "llamacpp": llamacpp.build}
_COMMANDS = {
    "vllm": vllm_launch.launch_command,
    "sglang": sglang_launch.launch_command,
    "trtllm": trtllm.launch_command,
    "llamacpp": llamacpp.launch_command,
}
DRAFTING_TREES = ("sglang",)


def build_drafter(loading: Loading) -> Drafter:
    """The drafter that the engine builds from the files. Raises `Stop` where it gives up."""
    check_target_is_covered(loading, loading.target)
    check_adapter(loading)
    check_requests(loading, loading.deployment, loading.trained.method.name)
    drafter = _READERS[loading.release.engine](loading)
    choose_drafter_dtype(loading, drafter)
    return drafter


def launch_command(release: Release, drafter: Drafter, deployment: Deployment, launch: Launch) -> str:
    return " && ".join([*launch.downloads, _COMMANDS[release.engine](release, drafter, deployment, launch)])
