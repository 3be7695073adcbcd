"""The control for unfamiliar text: the same drafter and target on a few of the built-in prompts."""

from dataclasses import replace

from eaglekit.findings import EaglekitError
from eaglekit.measure.counters import length_of
from eaglekit.measure.meters import replay_meter
from eaglekit.progress import Progress
from eaglekit.recipe.options import Decoding, Prompts
from eaglekit.runner.workers import Workers
from eaglekit.spec.drafter import Drafter
from eaglekit.trace.from_target import LocalTarget
from eaglekit.trace.source import TraceSource

_PROMPTS = 10
_NEW_TOKENS = 48


def everyday_length(source: TraceSource, drafter: Drafter, progress: Progress) -> float | None:
    """None without a target that may generate: whoever gives a log has spared it that."""
    given = source.options.prompts
    if not isinstance(source, LocalTarget) or given.is_logged:
        return None
    prompts = Prompts(limit=_PROMPTS, template_options=given.template_options, chat_template=given.chat_template)
    decoding = Decoding(k=source.options.decoding.depth, max_new_tokens=_NEW_TOKENS)
    control = type(source)(source.target, replace(source.options, prompts=prompts, decoding=decoding), progress)
    try:
        with replay_meter(control, [drafter], workers=Workers(), progress=progress) as meter:
            return length_of(meter.measure(drafter, decoding).tally.acceptance(decoding))
    except EaglekitError:  # the target cannot take these prompts, which says nothing of the user's
        return None
