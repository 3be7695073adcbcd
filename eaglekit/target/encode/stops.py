"""Where a request's answer ends: at its length, a stop token or a stop string."""

from collections.abc import Sequence
from typing import Any

from eaglekit.nn.sampling import Sampler
from eaglekit.sampling import Sampling

_SPARE_TOKENS = 8  # decoded before those that could hold a stop string, since special ones give no text


def _completes_stop_string(tokenizer: Any, sampling: Sampling, output: Sequence[int], count: int) -> bool:
    """Whether the last of the first `count` tokens does. Only their end is decoded."""
    longest = max(len(stop.encode()) for stop in sampling.stop)
    tail = list(output[max(0, count - longest - _SPARE_TOKENS) : count])
    before, after = (
        tokenizer.decode(tokens, skip_special_tokens=sampling.skip_special_tokens, clean_up_tokenization_spaces=False)
        for tokens in (tail[:-1], tail)
    )
    return any(after.count(stop) > before.count(stop) for stop in sampling.stop)


def answer_length(tokenizer: Any, sampler: Sampler, output: Sequence[int], *, checked: int = 0) -> int | None:
    """How many of these tokens an engine would emit, or None while the answer goes on. The first `checked` of them
    are known not to end it."""
    sampling, limit = sampler.sampling, sampler.sampling.max_new_tokens
    for count, token in enumerate(output[checked:limit], checked + 1):
        if token in sampler.stops:
            return count
        if sampling.stop and count > sampling.min_tokens and _completes_stop_string(tokenizer, sampling, output, count):
            return count
    return limit if len(output) >= limit else None
