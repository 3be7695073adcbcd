"""The estimate command. It reads only configs and headers."""

import os

from eaglekit.drafters.alternatives import has_sizes_of, names_lookup, whole_model
from eaglekit.drafters.layouts.named_target import default_target
from eaglekit.drafters.layouts.sizes import configured_cost
from eaglekit.drafters.mtp.assistant import find_assistant
from eaglekit.drafters.mtp.head import may_have_head
from eaglekit.drafters.spec.cost import NO_WEIGHTS, DraftCost, draft_model_cost, mtp_cost
from eaglekit.drafters.spec.target import Target, open_target
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.io.source import ModelName
from eaglekit.measure.estimate import Estimator, server_of
from eaglekit.measure.gates.floors import check_speedup
from eaglekit.measure.roofline import Round
from eaglekit.options import ANSWER_TOKENS, PROMPT_TOKENS, Decoding, Gates, Options, Serving, Tree, require
from eaglekit.report.record import Report
from eaglekit.report.sections.inputs import target_summary
from eaglekit.sampling import MOST_NEW_TOKENS
from eaglekit.version import versions


def _cost(draft: ModelName, target: Target) -> DraftCost:
    if names_lookup(draft):
        return NO_WEIGHTS
    if assistant := find_assistant(draft):
        return draft_model_cost(assistant.model)
    model = whole_model(draft)
    if not model:
        return configured_cost(draft, target)
    if has_sizes_of(model, target) and may_have_head(model):
        return mtp_cost(target)
    return draft_model_cost(model)


def _default_target(draft: ModelName) -> ModelName:
    model = None if names_lookup(draft) else whole_model(draft)
    return draft if model and may_have_head(model) else default_target([draft], Options())


def estimate(
    draft: ModelName,
    target: ModelName | None = None,
    *,
    acceptance_length: float,
    k: int | None = None,
    tree: Tree | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
    answer_tokens: int = ANSWER_TOKENS,
    serving: Serving = Serving(),
    min_speedup: float | None = None,
) -> Report:
    """Estimate the speed-up on a GPU server, at each load, from the two configs and an acceptance length that was
    found at `k` or with a `tree`. `draft` is a drafter, a draft model, `ngram`, or the target, for its MTP head."""
    require(k or tree, "Give -k or --tree: the one at which the acceptance length was found.")
    options = Options(serving=serving, decoding=Decoding(k=k, tree=tree), gates=Gates(min_speedup=min_speedup))
    require(not (k and tree) or (tree and k == tree.steps), "-k and the tree's steps disagree.")
    for name, count in (("prompt_tokens", prompt_tokens), ("answer_tokens", answer_tokens)):
        require(1 <= count <= 16 * MOST_NEW_TOKENS, f"{name} must be from 1 to {16 * MOST_NEW_TOKENS}, not {count}.")
    opened = open_target(_default_target(draft) if target is None else target, serving.hf_overrides)
    deployment = resolve_deployment(options, opened, is_measured=False)
    depth = deployment.k
    message = f"The acceptance length counts the target's own token, so it is from 1 to {depth + 1} at k={depth}."
    require(1 <= acceptance_length <= depth + 1, message)

    shape = tree or Tree(depth, 1, depth + 1)
    rounds = {depth: Round(depth, shape.tokens, acceptance_length, shape.top_k)}
    server = server_of(deployment, prompt_tokens=prompt_tokens, answer_tokens=answer_tokens)
    estimated = Estimator(server, _cost(draft, opened), rounds).estimate(serving.concurrency or 1)
    return Report(
        command="estimate",
        name=os.fspath(draft),
        findings=tuple(check_speedup(estimated, None, options.gates)),
        estimate=estimated,
        target=target_summary(opened),
        settings={"k": depth, "acceptance_length": acceptance_length, "verified_tokens": shape.tokens},
        versions=versions(),
    )
