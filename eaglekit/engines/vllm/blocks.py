"""What vLLM does with a block drafter, beside reading its options."""

from eaglekit.engines import weights
from eaglekit.engines.faults import loses_key_norms, runs_older_runner
from eaglekit.engines.reading import Loading
from eaglekit.engines.release import Fault
from eaglekit.files.fields import Fields
from eaglekit.findings import Code
from eaglekit.methods.dflash2 import DFlash2
from eaglekit.methods.dspark import DSpark
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.weights import HEAD, TOKEN_MAP


def _check_runner(loading: Loading, config: Fields) -> None:
    trained = loading.deployment.trained
    if loading.has(Fault.NEEDS_NEWER_RUNNER) and runs_older_runner(loading.release, trained, loading.target):
        loading.fails_to_start(Code.ENGINE_OPTION, f"runs {trained.method.title} only with the runner that GPUs use.")
    if loading.has(Fault.REFUSES_ANCHOR_ROW) and config.section("dflash_config").flag("sample_from_anchor"):
        loading.fails_to_start(Code.ENGINE_OPTION, "refuses sample_from_anchor: true under dflash_config.")


def _check_key_norms(loading: Loading, drafter: Drafter) -> None:
    if loses_key_norms(loading.release, drafter):
        fix = f"The fault is in a CPU kernel: serve it on a GPU, and name {loading.release.number}+gpu."
        loading.loses_acceptance(Code.ENGINE_OPTION, "gives every layer's context the first layer's k_norm.", fix=fix)


def check_block_drafter(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    _check_runner(loading, config)
    _check_key_norms(loading, drafter)
    if isinstance(drafter.method, DFlash2):  # its selector takes the head's rows for token ids
        return drafter.without(TOKEN_MAP)
    if isinstance(drafter.method, DSpark) and drafter.draft_vocab_size != loading.target.vocab_size:
        return weights.leave_uninitialised(loading, drafter, [HEAD])  # it shares only a head of the same size
    return drafter
