"""The requests of a recording, by their lengths. No weight is read for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from eaglekit.prompts.conversation import Conversation
from eaglekit.target.encode.encoder import Encoder, Request
from eaglekit.trace.records import Recording, RequestKey


@dataclass(frozen=True, slots=True, kw_only=True)
class Length:
    """Of a request, with its answer."""

    key: RequestKey
    beginning: Sequence[int]  # the tokens that are known, and that others may begin with too
    prompt: int
    least: int
    most: int


def recorded_length(recording: Recording) -> Length:
    answer = recording.answer
    length = answer.prompt_tokens + answer.output_tokens
    beginning = () if answer.images else recording.tokens.read(0, length).tolist()
    return Length(key=answer.key, beginning=beginning, prompt=answer.prompt_tokens, least=length, most=length)


def _logged_length(request: Request, encoder: Encoder) -> Length:
    tokens = request.tokens + request.logged[: encoder.answer_length(request, request.logged)]
    beginning = () if request.images else tokens
    return Length(key=request.key, beginning=beginning, prompt=len(request.tokens), least=len(tokens), most=len(tokens))


def _generated_length(request: Request, first: Request, encoder: Encoder) -> Length:
    """A later turn's prompt lacks the earlier answers, each of which may be as long as its own."""
    sampling, prompt = request.sampling, len(request.tokens)
    is_endless = sampling.ignore_eos and not (sampling.stop or sampling.stop_token_ids or sampling.grammar)
    shortest = sampling.max_new_tokens if is_endless else max(1, min(sampling.min_tokens, sampling.max_new_tokens))
    most = prompt + (request.turn + 1) * sampling.max_new_tokens
    beginning = request.tokens
    if request is not first:
        beginning = tuple(
            own for own, _ in takewhile(lambda pair: pair[0] == pair[1], zip(beginning, first.tokens, strict=False))
        )
    return Length(
        key=request.key,
        beginning=() if request.images else beginning,
        prompt=prompt,
        least=prompt + shortest,
        most=min(most, encoder.target.context_length or most),
    )


def expected_lengths(conversation: Conversation, encoder: Encoder) -> Iterator[Length]:
    """Of each turn that is not skipped. The encoder keeps its requests for the recording."""
    first = None
    for turn in range(len(conversation.asked)):
        if conversation.is_logged:
            request = encoder.prepare(conversation, turn)
            yield from [_logged_length(request, encoder)] if request else []
            continue
        request = encoder.request(conversation, turn, [()] * turn) if turn else encoder.prepare(conversation, turn)
        if request is None:
            return
        first = first or request
        yield _generated_length(request, first, encoder)
