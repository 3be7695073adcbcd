"""Is a drafter worth serving, and at which k? A measurement's speed-ups: estimated, from a stated cost, or timed."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from eaglekit.drafters.spec.cost import DraftCost
from eaglekit.engines.deployment import Deployment
from eaglekit.measure.estimate import Estimator, server_of
from eaglekit.measure.metrics import Acceptance, ChainLength, SpeedupSource
from eaglekit.measure.roofline import Round, draft_step_share
from eaglekit.measure.tally import Measurement


def _rounds(acceptance: Acceptance, deployment: Deployment) -> dict[int, Round]:
    """By k. A tree has only its own."""
    width = deployment.tree.top_k if deployment.tree else 1
    counted: list[Acceptance | ChainLength] = [*acceptance.by_k, acceptance]
    return {each.k: Round(each.k, 1 + each.draft_tokens / each.passes, each.tokens_per_pass, width) for each in counted}


def _estimator(acceptance: Acceptance, cost: DraftCost, deployment: Deployment) -> Estimator:
    server = server_of(
        deployment,
        prompt_tokens=fmean(request.prompt_tokens for request in acceptance.requests),
        answer_tokens=fmean(request.output_tokens for request in acceptance.requests),
    )
    return Estimator(server, cost, _rounds(acceptance, deployment))


def _by_step_cost(rounds: Mapping[int, Round], cost: DraftCost, step: float) -> dict[int, float]:
    """Checking takes one pass of the target, and a draft step this share of one."""
    return {k: each.length / (1 + step * (1 if cost.drafts_in_one_pass else k)) for k, each in rounds.items()}


def _with_speedups(acceptance: Acceptance, by_k: Mapping[int, float], source: SpeedupSource) -> Acceptance:
    """Of a timed run, only the k that was timed can be the best."""
    best = acceptance.k if source == "measured" else max(by_k, key=lambda k: by_k[k])
    return replace(
        acceptance,
        by_k=tuple(replace(chain, speedup=by_k[chain.k]) for chain in acceptance.by_k),
        best_k=best if acceptance.by_k and by_k[best] > 1 else None,
        speedup=by_k[acceptance.k],
        speedup_source=source,
    )


def with_acceptance(measurement: Measurement, cost: DraftCost, deployment: Deployment) -> Measurement:
    """With the figures that follow from its tally, the speed-ups among them."""
    acceptance = measurement.tally.acceptance(deployment)
    if acceptance is None:
        return measurement
    estimator, concurrency = _estimator(acceptance, cost, deployment), deployment.serving.concurrency or 1
    if deployment.draft_cost is None:
        estimate, step = estimator.estimate(concurrency), draft_step_share(estimator.server, cost)
        by_k = {k: each.value for k, each in estimator.by_k(concurrency).items()}
        if not estimate.no_claim:
            acceptance = _with_speedups(acceptance, by_k, "estimated")
    else:
        estimate, step = None, deployment.draft_cost if cost.model else 0.0
        by_k = _by_step_cost(estimator.rounds, cost, step)
        acceptance = _with_speedups(acceptance, by_k, "stated")
    if (live := measurement.live) and live.speedup:  # the other values of k are scaled to agree with it
        if estimate and measurement.drafting_cost is not None:
            step = measurement.drafting_cost / (1 if cost.drafts_in_one_pass else deployment.k)
        timed = _by_step_cost(estimator.rounds, cost, step)
        scaled = {k: live.speedup * value / timed[acceptance.k] for k, value in timed.items()}
        acceptance = _with_speedups(acceptance, scaled, "measured")
    return replace(
        measurement, acceptance=replace(acceptance, draft_cost=step), estimate=estimate, merit=max(by_k.values())
    )


def tuned(deployment: Deployment, measurement: Measurement) -> Deployment:
    """As it should be launched: with the best k, and with a schedule where that changes with the load."""
    acceptance, estimate = measurement.acceptance, measurement.estimate
    if not acceptance or deployment.tree:
        return deployment
    if not estimate or estimate.no_claim:
        return replace(deployment, k=acceptance.best_k or deployment.k)
    elsewhere = next((load.best_k for load in estimate.paying), None)
    return replace(deployment, k=estimate.best_k or elsewhere or deployment.k, schedule=estimate.schedule)


def pays(measurement: Measurement) -> bool | None:
    """At any load. None where nothing is claimed."""
    acceptance, estimate = measurement.acceptance, measurement.estimate
    if estimate and not estimate.no_claim:
        return bool(estimate.paying)
    if not acceptance or acceptance.speedup is None:
        return None
    return acceptance.best_k is not None or acceptance.speedup > 1
