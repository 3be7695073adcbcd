"""Which requests of a run are held against the reference, and what follows from a difference."""

from collections.abc import Iterable, Sequence

from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.formats.torch import to_torch
from eaglekit.nn.device import inference
from eaglekit.target.check.difference import Found, difference
from eaglekit.target.check.reference import Reference
from eaglekit.target.encode.encoder import Request
from eaglekit.target.model import TargetModel
from eaglekit.trace.records import Recording

_GROWTH = 2  # a wave is checked if it is this much longer than any before, so a fault shows early and at little cost

_Kind = tuple[bool, bool]  # whether the requests have images, and whether a logged answer counts into their length


class Differs(EaglekitError):
    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(Code.SELF_CHECK, message, fix)


def _lengths(request: Request) -> dict[_Kind, int]:
    has_images, prompt = bool(request.images), len(request.tokens)
    return {(has_images, False): prompt, (has_images, True): prompt + len(request.logged)}


def _by_length(requests: Iterable[Request]) -> dict[_Kind, dict[int, Request]]:
    """One of each length, shortest first."""
    found: dict[_Kind, dict[int, Request]] = {}
    for request in requests:
        for kind, length in _lengths(request).items():
            found.setdefault(kind, {})[length] = request
    return {kind: dict(sorted(alike.items())) for kind, alike in found.items()}


class SelfCheck:
    def __init__(self, model: TargetModel, layer_ids: Sequence[int]) -> None:
        self._model = model
        self._layer_ids = layer_ids
        self._longest: dict[_Kind, int] = {}  # of those to come
        self._passed: dict[_Kind, int] = {}  # the longest that has
        self.findings: list[Finding] = []

    def expect(self, requests: Iterable[Request]) -> None:
        """All that are to come, before any of them."""
        self._longest = {kind: max(alike) for kind, alike in _by_length(requests).items()}

    def sample(self, requests: Sequence[Request]) -> list[Request]:
        """Of one wave. The first gives its shortest, which has the most padding. Where batches are padded at the start,
        the longest has none, so the next comes with it."""
        chosen = []
        for kind, by_length in _by_length(requests).items():
            alike, longest, passed = list(by_length.values()), max(by_length), self._passed.get(kind, 0)
            if longest >= _GROWTH * passed or passed < longest == self._longest.get(kind):
                is_padded = not (self._model.has_static_cache or alike[0].logged or alike[0].images)
                chosen += alike[-2:] if is_padded else alike[-1:]
            if not passed and not kind[1]:
                chosen.append(alike[0])
        return list({request.key: request for request in chosen}.values())

    def logged_references(self, requests: Sequence[Request]) -> list[Reference]:
        """Where layers are not held, these all run at once."""
        sample = self.sample(requests)
        among = 1 if self._model.is_held else len(sample)
        return [Reference(self._model, each, each.logged, self._layer_ids, among=among) for each in sample]

    def check_generated(self, requests: Sequence[Request], recordings: Sequence[Recording]) -> None:
        tokens = {recording.answer.key: recording.tokens for recording in recordings}
        outputs = ((each, tokens[each.key].array()[len(each.tokens) : -1].tolist()) for each in self.sample(requests))
        self.check((Reference(self._model, *each, self._layer_ids) for each in outputs), recordings)

    @inference()
    def check(self, references: Iterable[Reference], recordings: Sequence[Recording]) -> None:
        """Raises `Differs`."""
        by_key = {recording.answer.key: recording for recording in recordings}
        checked = []
        for reference in references:
            request, recording = reference.request, by_key[reference.request.key]
            found = Found(
                to_torch(recording.hidden_states),
                recording.tokens.array().tolist(),
                recording.probabilities.array().tolist() if recording.probabilities else (),
            )
            name = f"prompt {request.conversation.place + 1}"
            if said := difference(reference, found):
                target = f"this {self._model.target.family} target"
                raise Differs(f"On {name}, {target} differs from transformers' own forward pass: {said}.")
            if reference.is_cut:
                message = f"Only the first {len(reference.tokens)} tokens of {name} were checked, for want of memory."
                self.findings = [Finding(Code.SELF_CHECK, message, "warning", fix="Give it more memory.")]
            checked.append(request)
        for kind, alike in _by_length(checked).items():
            self._passed[kind] = max(self._passed.get(kind, 0), *alike)
