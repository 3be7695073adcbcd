"""Why is acceptance low? Pick the best hypothesis on half of the prompts, and confirm it on the other half."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from eaglekit.drafters.checks.drafter import spread_aux_layers, unmeasurable
from eaglekit.drafters.checks.noise import random_weights
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.load import ModelLoader, proposer_spec
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import HEAD
from eaglekit.engines.deployment import Deployment, resolve_deployment
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.measure.diagnosis.coordinates import Coordinates, switched_norms
from eaglekit.measure.diagnosis.evidence import Cause, Evidence, Outcome, likeliest_cause
from eaglekit.measure.diagnosis.guesses import gather_evidence
from eaglekit.measure.diagnosis.halves import Halves, Trial, diagnosing_placement
from eaglekit.measure.diagnosis.hypotheses import Hypotheses, Hypothesis
from eaglekit.measure.diagnosis.outcome import Confirmed, confirm, outcome_of
from eaglekit.measure.diagnosis.search import Search
from eaglekit.measure.meters import replay_meter
from eaglekit.measure.metrics import length_of
from eaglekit.measure.replay.replayer import replayer_for
from eaglekit.options import BUILT_IN, Decoding, Prompts
from eaglekit.progress import Progress
from eaglekit.recording.local import LocalTarget
from eaglekit.recording.output import every_layer_id
from eaglekit.recording.source import TraceSource
from eaglekit.recording.workers import Workers
from eaglekit.trace.records import Trace

Control = Callable[[Drafter], float | None]  # its acceptance length on everyday text

_SEARCHABLE = (Code.TAPS_INVALID, Code.HEAD_MISSING, Code.MASK_TOKEN)

_SHORTLIST = 1024  # tokens
_PROMPTS = 10
_NEW_TOKENS = 48


def can_diagnose(static: Sequence[Finding]) -> bool:
    return all(finding.code in _SEARCHABLE for finding in unmeasurable(static))


def layers_to_search(drafter: Drafter, target: Target) -> tuple[int, ...]:
    return every_layer_id(target) if drafter.method.num_aux_layers else drafter.needed_layer_ids(target)


def _runnable_aux_layers(drafter: Drafter, trace: Trace) -> tuple[int, ...]:
    spread = spread_aux_layers(drafter.method.num_aux_layers, trace.target.num_layers)
    held = [layer_id for layer_id in trace.layer_ids if layer_id >= 0]
    if held and trace.lacking(spread):
        return tuple(held[: len(spread)])
    return spread


def _starting_point(drafter: Drafter, trace: Trace, static: Sequence[Finding]) -> Hypothesis:
    """The least change after which the drafter runs at all."""
    codes = {finding.code for finding in static}
    start: dict[str, object] = {}
    if Code.TAPS_INVALID in codes:
        start["taps"] = _runnable_aux_layers(drafter, trace)
    if Code.HEAD_MISSING in codes:
        start["head"] = "target"
    if Code.MASK_TOKEN in codes:
        start["mask_token_id"] = 0
    return start


def _shortlist(halves: Halves) -> list[int]:
    """The answers' own tokens, filled up with the lowest ids, which are a tokenizer's commonest."""
    return list(dict.fromkeys([*halves.commonest_tokens(2 * _SHORTLIST), *range(_SHORTLIST)]))[: 2 * _SHORTLIST]


class Diagnoser:
    def __init__(
        self, trained: Trained, trace: Trace, deployment: Deployment, source: TraceSource, progress: Progress
    ) -> None:
        options, placement = source.options, diagnosing_placement(source, trace)
        only_k = not options.decoding.max_k and deployment.draft_cost is None  # other chains only when asked about
        if only_k:
            deployment = replace(deployment, max_k=deployment.k)
        self._trace, self._progress = trace, progress
        self._has_own_k = not (options.decoding.k or deployment.tree)
        self._replayer = replace(replayer_for(trace, deployment, source), only_k=only_k)
        self._halves = Halves(trace, placement, source.budget.proposers[0])
        self._hypotheses = Hypotheses(trained, trace.target, options.overrides, _shortlist(self._halves))
        self._loader = ModelLoader(trace.target, placement)

    def _model(self, hypothesis: Hypothesis, *, is_quick: bool = False) -> DraftModel:
        return self._loader.load(self._hypotheses.drafter(hypothesis, is_quick=is_quick))

    def _trial(self, hypothesis: Hypothesis) -> Trial:
        """The anchor's row changes how many tokens a block drafts, and so the k at which `validate` will measure it."""
        model, replayer = self._model(hypothesis), self._replayer
        if "sample_from_anchor" in hypothesis and self._has_own_k and model.spec.trained_k:
            k = min(model.spec.trained_k, self._trace.max_k)
            replayer = replace(replayer, deployment=replace(replayer.deployment, k=k, max_k=k), only_k=True)
        return self._halves.trial(replayer, model, self._progress)

    def _evidence(self, hypothesis: Hypothesis) -> Evidence:
        model = self._model(hypothesis)
        return gather_evidence(model, self._halves, random_weights(model.drafter))

    def _search(self, start: Hypothesis) -> Search:
        hypotheses, drafter = self._hypotheses, self._hypotheses.trained.drafter
        required = {**start, **{option: False for option, is_held in switched_norms(drafter).items() if not is_held}}
        keeps_head = HEAD in drafter.weights and self._evidence(required).stale_map
        return Search(
            space=Coordinates(hypotheses, self._trace.layer_ids, keeps_head),
            load=partial(self._model, is_quick=True),
            halves=self._halves,
            required=required,
            steps=min(2, self._trace.max_k),
            progress=self._progress,
        )

    def _with_control(self, evidence: Evidence, found: Confirmed, control: Control) -> Evidence:
        """It is run only where it can change the verdict."""
        if self._trace.details.get("prompts") == BUILT_IN:
            return replace(evidence, is_everyday_text=True)
        if likeliest_cause(evidence, found.after.length) in (None, Cause.UNTRAINED, Cause.STALE_MAP):
            return evidence
        return replace(evidence, everyday_length=control(self._hypotheses.drafter(found.best)))

    def diagnose(self, static: Sequence[Finding], control: Control) -> Outcome:
        start = _starting_point(self._hypotheses.trained.drafter, self._trace, static)
        layer_ids = self._hypotheses.drafter(start).needed_layer_ids(self._trace.target)
        self._trace.require(layer_ids, self._replayer.deployment.max_k)
        found = confirm(self._search(start), start, self._trial)
        outcome = outcome_of(found, self._with_control(self._evidence(found.best), found, control))
        if outcome.is_undecided or not found.best:
            outcome = replace(outcome, overrides=self._hypotheses.given)
        else:
            # The least change that lets a drafter run is not the cause if it then stays useless.
            cause, overrides = outcome.cause or Cause.MISREAD, self._hypotheses.overrides(found.best)
            outcome = replace(outcome, cause=cause, is_repair=True, overrides=overrides)
        return replace(outcome, before=None, held_out_before=None) if start else outcome


def everyday_length(source: TraceSource, drafter: Drafter, progress: Progress) -> float | None:
    """The control for unfamiliar text: the same drafter and target on a few of the built-in prompts.

    None without a target that may generate: whoever gives a log has spared it that."""
    given = source.options.prompts
    if not isinstance(source, LocalTarget) or given.is_logged:
        return None
    prompts = Prompts(limit=_PROMPTS, template_options=given.template_options, chat_template=given.chat_template)
    decoding = Decoding(k=source.deployment.k, max_new_tokens=_NEW_TOKENS)
    options = replace(source.options, prompts=prompts, decoding=decoding)
    deployment, spec = resolve_deployment(options, source.target), proposer_spec(drafter, source.target)
    control = type(source)(deployment, options, progress)
    control.budget = replace(source.budget)  # which has counted on this
    try:
        with replay_meter(control, [spec], deployment.max_k, workers=Workers(), progress=progress) as meter:
            return length_of(meter.measure(spec, deployment).acceptance)
    except EaglekitError as error:  # the target cannot take these prompts, which says nothing of the user's
        if error.finding.code in (Code.MEMORY_LIMIT, Code.BAD_OUTPUT):
            raise
        return None
