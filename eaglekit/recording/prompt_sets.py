"""The prompts of a recording: all at once, or drawn in stages."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial

from eaglekit.io.text import RunningDigest
from eaglekit.options import Options
from eaglekit.prompts.conversation import Conversation
from eaglekit.prompts.draw import Draw
from eaglekit.prompts.read import stream_prompts
from eaglekit.recording.stages import stage_ends
from eaglekit.sampling import Sampling
from eaglekit.trace.identity import IGNORED, Settings, own_samplings, sampling_flags, under_flags


def _read(options: Options, settings: Settings) -> Iterator[Conversation]:
    flags = sampling_flags(options)
    for each in stream_prompts(options.prompts, with_settings=settings.request_settings != IGNORED):
        yield replace(each, sampling=under_flags(each.sampling, settings, flags)) if each.sampling else each


def _has_images(conversation: Conversation) -> bool:
    return any(message.images for message in conversation.messages)


class WholeSet:
    def __init__(self, options: Options, settings: Settings) -> None:
        self._conversations = list(_read(options, settings))
        self.stage_ends = [len(self._conversations)]
        self.samplings = frozenset(settings.sampling_with(each.sampling) for each in self._conversations)
        self.has_images = any(map(_has_images, self._conversations))
        self.fingerprints: dict[str, str] = {}

    def first(self, count: int) -> list[Conversation]:
        return self._conversations[:count]


def _kind(sampling: Sampling) -> tuple[bool, ...]:
    """An engine's verdict depends on which settings are in use, not on their values."""
    return sampling.greedy, *(getattr(sampling, each.name) == each.default for each in fields(sampling))


class DrawnSet:
    """Its verdicts and fingerprints are those of a run on all the prompts, though it holds only a few."""

    def __init__(self, options: Options, settings: Settings) -> None:
        prompts, requests = RunningDigest("[]"), RunningDigest("{}")
        samplings: dict[tuple[bool, ...] | None, Sampling] = {None: settings.sampling}  # one of each kind
        self.has_images, plain = False, 0

        def see(conversation: Conversation) -> None:
            nonlocal plain
            prompts.add([conversation.fingerprint()])
            self.has_images |= _has_images(conversation)
            if own := conversation.sampling and own_samplings([conversation.sampling], settings).get(0):
                requests.add({conversation.index: own})
                sampling = settings.sampling_with(own)
                samplings[_kind(sampling)] = sampling
            else:
                plain += 1

        draw = Draw(partial(_read, options, settings), settings.seed, is_piped=options.prompts.is_piped, see=see)
        self.first = draw.first
        self.stage_ends = list(stage_ends(draw.available))
        self.samplings = frozenset(each for kind, each in samplings.items() if kind or plain)
        self.fingerprints = {"prompts": prompts.value}
        if plain < draw.available:
            self.fingerprints["request_settings"] = requests.value
