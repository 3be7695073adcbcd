"""Why is acceptance low? Pick the best hypothesis on half of the prompts, and confirm it on the other half."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from eaglekit.drafters.checks.drafter import spread_aux_layers, unmeasurable
from eaglekit.drafters.checks.noise import random_weights
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.load import ModelLoader, proposer_spec
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.deployment import Deployment, resolve_deployment
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.measure.diagnosis.coordinates import Coordinates
from eaglekit.measure.diagnosis.evidence import Cause, Evidence, Outcome, explain_evidence, likeliest_cause
from eaglekit.measure.diagnosis.halves import MOST_SLOTS, Trial, confirmed_gain, halves, slot_count, trial
from eaglekit.measure.diagnosis.hypotheses import Hypotheses, Hypothesis
from eaglekit.measure.diagnosis.likelihood import Slots, gather_evidence, sample_slots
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
from eaglekit.trace.records import Recording, Trace

Control = Callable[[Drafter], float | None]  # its acceptance length on everyday text

_SEARCHABLE = (Code.TAPS_INVALID, Code.HEAD_MISSING, Code.MASK_TOKEN)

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


def _sample_sizes(slots: int) -> list[int]:
    first = min(192, max(96, slots // 8))
    if slots > 1536:
        return [first, 768, MOST_SLOTS]
    return [first, MOST_SLOTS]


class Diagnoser:
    def __init__(
        self, trained: Trained, trace: Trace, deployment: Deployment, source: TraceSource, progress: Progress
    ) -> None:
        options, placement = source.options, source.replay_placement
        if not options.decoding.max_k and deployment.draft_cost is None:
            deployment = replace(deployment, max_k=deployment.k)  # longer chains are replayed only when asked about

        def sample(recordings: Sequence[Recording], count: int) -> Slots:
            return sample_slots(recordings, count, layer_ids=trace.layer_ids, placement=placement)

        self._trace = trace
        self._hypotheses = Hypotheses(trained, trace.target, options.overrides)
        self._replayer = replayer_for(trace, deployment, source)
        self._picking, held_out = halves(trace)
        self._held_out_keys = {recording.answer.key for recording in held_out}
        self._held_out = sample(held_out, MOST_SLOTS)
        self._search = Search(
            coordinates=Coordinates(self._hypotheses, trace.layer_ids),
            loader=ModelLoader(trace.target, placement),
            samples=[sample(self._picking, size) for size in _sample_sizes(slot_count(self._picking))],
            steps=min(2, trace.max_k),
            progress=progress,
        )

    def _measure(self, hypothesis: Hypothesis, recordings: Sequence[Recording]) -> Trial:
        return trial(self._replayer, self._search.model(hypothesis), recordings, self._held_out_keys)

    def _picking_length(self, hypothesis: Hypothesis) -> float:
        return self._measure(hypothesis, self._picking).length

    def _evidence(self, hypothesis: Hypothesis) -> Evidence:
        model = self._search.model(hypothesis)
        return gather_evidence(model, self._search.samples[-1], self._held_out, random_weights(model.drafter))

    def _pick(self, start: Hypothesis) -> tuple[Hypothesis, Evidence]:
        """Also gives the evidence under the best token map."""
        search, coordinates = self._search, self._search.coordinates
        required = {**start, **coordinates.without_missing_norms()}
        best = search.race(coordinates.token_map(), required)
        evidence = self._evidence(best)
        # The target's head would hide a stale map without restoring the drafter.
        best = search.climb(list(coordinates.in_order(keep_head=evidence.stale_map)), best)
        best = search.polished(best)
        best = search.settled(best, self._picking_length)
        best = search.with_settled_mask(best, self._picking_length)
        return search.pruned(best, required), evidence

    def _confirmed_gain(self, best: Hypothesis, start: Hypothesis) -> float | None:
        search = self._search
        return confirmed_gain(search.model(best), search.model(start), self._held_out, search.steps)

    def _with_control(self, evidence: Evidence, best: Hypothesis, length: float, control: Control) -> Evidence:
        """It is run only where it can change the verdict."""
        if self._trace.details.get("prompts") == BUILT_IN:
            return replace(evidence, is_everyday_text=True)
        if likeliest_cause(evidence, length) in (None, Cause.UNTRAINED, Cause.STALE_MAP):
            return evidence
        return replace(evidence, everyday_length=control(self._hypotheses.drafter(best)))

    def diagnose(self, static: Sequence[Finding], control: Control) -> Outcome:
        start = _starting_point(self._hypotheses.trained.drafter, self._trace, static)
        layer_ids = self._hypotheses.drafter(start).needed_layer_ids(self._trace.target)
        self._trace.require(layer_ids, self._replayer.deployment.max_k)
        best, evidence = self._pick(start)

        before = after = self._measure(start, self._trace.recordings)
        likelihood_gain = None if best == start else self._confirmed_gain(best, start)
        if likelihood_gain:
            after = self._measure(best, self._trace.recordings)
        if after.improves_on(before):
            evidence = self._evidence(best)
        else:
            best, after, likelihood_gain = start, before, None
        evidence = self._with_control(evidence, best, after.length, control)

        # The least change that lets a drafter run is not the cause if it then stays useless.
        cause = likeliest_cause(evidence, after.length)
        is_misread = bool(best) and (likelihood_gain is not None or cause is None)
        return Outcome(
            cause=Cause.MISREAD if is_misread else cause,
            is_repair=bool(best),
            overrides=self._hypotheses.overrides(best),
            before=None if start else before.acceptance,
            after=after.acceptance,
            held_out_before=None if start else before.held_out_length,
            held_out_after=after.held_out_length,
            likelihood_gain=likelihood_gain,
            hypotheses_tried=len(self._search.tried),
            evidence=evidence,
            findings=tuple(explain_evidence(evidence, after.length)),
        )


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
    try:
        with replay_meter(control, [spec], deployment.max_k, workers=Workers(), progress=progress) as meter:
            return length_of(meter.measure(spec, deployment).acceptance)
    except EaglekitError:  # the target cannot take these prompts, which says nothing of the user's
        return None
