"""A drafter's embedding that differs from the target's was trained, or left random. The target's in its place tells."""

from collections.abc import Iterator

from eaglekit.drafters.load import proposer_spec
from eaglekit.drafters.proposer import ProposerSpec
from eaglekit.drafters.spec.weights import EMBEDDING
from eaglekit.findings import Code, Finding
from eaglekit.measure.candidates import Candidate
from eaglekit.measure.gates.baseline import compare_paired
from eaglekit.measure.metrics import Acceptance
from eaglekit.options import Options

HARMLESS_GAIN = 0.03  # as a share of the acceptance length; a larger one needs the prompts to tell


def with_targets_embedding(candidate: Candidate, options: Options) -> ProposerSpec | None:
    """None where there is nothing to find out."""
    drafter, target = candidate.judgement.to_measure, candidate.deployment.target
    if options.overrides.embedding or not drafter:
        return None
    if EMBEDDING not in drafter.weights or drafter.hidden_size != target.hidden_size:
        return None
    if target.compare_vocab_weight(drafter.weights[EMBEDDING], "embedding", sample=True) != "different":
        return None
    return proposer_spec(drafter.without(EMBEDDING), target, candidate.judgement.dtype)


def check_embedding(own: Acceptance, shared: Acceptance) -> Iterator[Finding]:
    """The two were measured with the drafter's own embedding, and with the target's."""
    paired = compare_paired(own, shared)
    if paired.change <= 0:
        return
    message = (
        f"The drafter's own embedding gives an acceptance length of {own.acceptance_length:.3f}, "
        f"and the target's {shared.acceptance_length:.3f}."
    )
    fix = "Its own was never trained: pass --set embedding=target to `convert`, or put that among the overrides."
    if paired.interval and paired.interval[0] > 0:
        yield Finding(Code.OWN_EMBEDDING, message, fix=fix)
    elif not paired.interval or paired.change > HARMLESS_GAIN:
        fix = "Use more prompts, or say which to use with --set embedding=own or =target."
        yield Finding(Code.OWN_EMBEDDING, message, fix=fix, undecided=True)
