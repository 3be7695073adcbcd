"""Is a drafter worth serving, and at which k? A speed-up is the tokens that a round gives, over what it costs."""

from dataclasses import dataclass, replace

from eaglekit.drafters.proposer import ProposerSpec
from eaglekit.drafters.spec.cost import target_pass_bytes
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.deployment import Deployment
from eaglekit.measure.metrics import Acceptance
from eaglekit.measure.tally import Measurement

# An A100 multiplies for about this many tokens in the time that it takes to read the weights: 312 TFLOP/s, 2 TB/s.
_COMPUTE_BOUND_TOKENS = 150


@dataclass(frozen=True, slots=True)
class _Costs:
    """In passes of the target over one token."""

    draft_step: float
    drafts_in_one_pass: bool  # then a round has one step, whatever its k
    target: Target | None  # with it, verifying is modelled too; otherwise that is one pass

    def _verifying(self, tokens: int) -> float:
        if not self.target:
            return 1.0
        memory_bound = target_pass_bytes(self.target, tokens) / target_pass_bytes(self.target)
        return max(memory_bound, tokens / _COMPUTE_BOUND_TOKENS)

    def of_round(self, *, depth: int, tokens: int) -> float:
        steps = 1 if self.drafts_in_one_pass else depth
        return self._verifying(tokens) + steps * self.draft_step


def _costs(spec: ProposerSpec, deployment: Deployment, timed: float | None) -> _Costs:
    target = deployment.target
    drafts_in_one_pass = spec.drafts_in_one_pass
    if deployment.draft_cost is not None:
        return _Costs(deployment.draft_cost, drafts_in_one_pass, None)
    if timed is not None:
        steps = 1 if drafts_in_one_pass else deployment.k
        return _Costs(timed / steps, drafts_in_one_pass, None)
    return _Costs(spec.step_bytes / target_pass_bytes(target), drafts_in_one_pass, target)


def _modelled(acceptance: Acceptance, costs: _Costs, deployment: Deployment) -> Acceptance:
    chains = tuple(
        replace(chain, speedup=chain.acceptance_length / costs.of_round(depth=chain.k, tokens=chain.k + 1))
        for chain in acceptance.by_k
    )
    best = max(chains, key=lambda chain: chain.speedup or 0, default=None)
    tokens = deployment.tree.tokens if deployment.tree else deployment.k + 1
    return replace(
        acceptance,
        by_k=chains,
        draft_cost=costs.draft_step,
        best_k=best.k if best and (best.speedup or 0) > 1 else None,
        speedup=acceptance.acceptance_length / costs.of_round(depth=deployment.k, tokens=tokens),
        speedup_source="estimated" if deployment.draft_cost is None else "stated",
    )


def _measured(modelled: Acceptance, speedup: float) -> Acceptance:
    """Only the k that was timed can be the best. The others are scaled to agree with it."""
    timed = next((chain for chain in modelled.by_k if chain.k == modelled.k), None)
    scale = speedup / timed.speedup if timed and timed.speedup else 1.0
    return replace(
        modelled,
        by_k=tuple(replace(chain, speedup=scale * (chain.speedup or 0)) for chain in modelled.by_k),
        best_k=modelled.k if timed and speedup > 1 else None,
        speedup=speedup,
        speedup_source="measured",
    )


def with_acceptance(measurement: Measurement, spec: ProposerSpec, deployment: Deployment) -> Measurement:
    """With the figures that follow from its tally, the speed-ups among them."""
    acceptance = measurement.tally.acceptance(deployment)
    if acceptance is None:
        return measurement
    acceptance = _modelled(acceptance, _costs(spec, deployment, measurement.drafting_cost), deployment)
    if measurement.live:
        acceptance = _measured(acceptance, measurement.live.speedup)
    return replace(measurement, acceptance=acceptance)
