"""Answers that were under way when a run was interrupted. The next run reads their tokens as it reads a prompt."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from eaglekit.target.encode.encoder import Request
from eaglekit.trace.records import RequestKey


@dataclass(frozen=True, slots=True)
class Begun:
    """An answer so far."""

    tokens: Sequence[int] = ()
    probabilities: Sequence[float] = ()


@dataclass(frozen=True, slots=True)
class _Resumed(Request):
    """Its `tokens` run on into the answer."""

    begun: Begun = Begun()


def resumed(request: Request, begun: Begun | None) -> Request:
    if begun is None:
        return request
    stated = {each.name: getattr(request, each.name) for each in fields(request)}
    return replace(_Resumed(**stated, begun=begun), tokens=(*request.tokens, *begun.tokens))


def begun_of(request: Request) -> Begun:
    return request.begun if isinstance(request, _Resumed) else Begun()


def as_asked(request: Request) -> Request:
    """With only its prompt."""
    return replace(request, tokens=request.tokens[: len(request.tokens) - len(begun_of(request).tokens)])


def write_begun(path: Path, answers: Mapping[RequestKey, Begun]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    with open(unfinished, "wb", opener=partial(os.open, mode=0o600)) as file:  # token ids are as private as their text
        np.savez(
            file,
            index=np.array([(*key, len(each.tokens)) for key, each in answers.items()], np.int64),
            tokens=np.fromiter(chain.from_iterable(each.tokens for each in answers.values()), np.int32),
            probabilities=np.fromiter(chain.from_iterable(each.probabilities for each in answers.values()), np.float32),
        )
    unfinished.replace(path)


def read_begun(path: Path) -> dict[RequestKey, Begun]:
    """Empty if the file is absent, or fails its checksums."""
    with suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile), open(path, "rb") as file:
        stored = np.load(file)
        index, tokens, probabilities = (stored[name].tolist() for name in ("index", "tokens", "probabilities"))
        answers, end = {}, 0
        for conversation, turn, count in index:
            start, end = end, end + count
            answers[conversation, turn] = Begun(tokens[start:end], probabilities[start:end])
        return answers
    return {}
