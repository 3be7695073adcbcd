"""The map from the head's rows to target ids: found wherever trainers leave it, and brought to offsets.

`d2t` holds an offset for each row. `t2d` marks, for each target id, whether some row stands for it.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import FROM_USER, Stored
from eaglekit.drafters.spec.weights import HEAD, TOKEN_MAP
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.formats.checkpoint import MAP_ARRAYS, MAP_PICKLES, NEMO_FILE
from eaglekit.io.formats.companions import read_token_list
from eaglekit.io.formats.safetensors import damaged
from eaglekit.io.source import Source
from eaglekit.io.tensors import BY_DTYPE, Array, Tensor, from_array, is_zero, numeric, take_rows, with_rows
from eaglekit.options import Overrides

_FEWEST_ROWS_TO_DOUBT = 65


@dataclass(frozen=True, slots=True)
class _Found:
    d2t: Tensor | None
    marked_ids: Array | None  # by t2d
    rebuilt_from: str | None = None  # set when the weights lack a d2t that they need


def offsets(ids: Array) -> Tensor:
    return from_array(ids.astype(np.int64) - np.arange(len(ids)))


def _are_valid(ids: Array, vocab_size: int) -> bool:
    in_range = len(ids) and ids.min() >= 0 and ids.max() < vocab_size
    return bool(in_range and len(np.unique(ids)) == len(ids))


def _marked_ids(t2d: Tensor | None, rows: int) -> Array | None:
    """None unless it marks one id for each row."""
    if t2d is None or len(t2d.shape) != 1:
        return None
    ids = np.flatnonzero(numeric(t2d.array()))
    return ids if len(ids) == rows else None


def _side_files(source: Source) -> tuple[dict[str, Tensor], str]:
    """The maps that a trainer left beside the weights, and the names of their files."""
    for file in MAP_PICKLES:
        if file in source.files:
            from eaglekit.io.formats.torch import read_pickle

            tensors, _ = read_pickle(source.fetch(file), ())
            return tensors, file
    if NEMO_FILE in source.files:
        return {TOKEN_MAP: offsets(read_token_list(source.fetch(NEMO_FILE)))}, NEMO_FILE
    tensors = {}
    for file in MAP_ARRAYS:
        if file not in source.files:
            continue
        try:
            array = np.load(source.fetch(file), mmap_mode="r", allow_pickle=False)
        except (EOFError, ValueError) as error:
            raise damaged(file, "it is not a plain numpy array") from error
        if isinstance(array, np.ndarray) and array.dtype in BY_DTYPE:
            tensors[file.removesuffix(".npy")] = from_array(array)
    return tensors, " and ".join(f"{name}.npy" for name in tensors)


def _adopt_wrapper_map(drafter: Drafter, stored: Stored) -> Drafter:
    """vLLM's old wrapper keeps the whole head, and picks rows by the ids in `token_map` as it loads."""
    head = stored.tensors.get(HEAD)
    ids = stored.tensors["token_map"].integers().reshape(-1)
    if not head or not head.nbytes or not _are_valid(ids, drafter.vocab_size):
        return drafter
    if (stored.config.size("truncated_vocab_size") or len(ids)) >= drafter.vocab_size:
        stored.drop("token_map", "unused")
        return drafter
    stored.drop("token_map", "became d2t")
    stored.tensors[TOKEN_MAP] = offsets(ids)
    if head.rows == drafter.vocab_size:
        stored.tensors[HEAD] = take_rows(head, ids)
    return replace(drafter, draft_vocab_size=len(ids))


def _find(drafter: Drafter, stored: Stored, source: Source | None) -> _Found:
    rows = drafter.draft_vocab_size
    marked_ids = _marked_ids(stored.tensors.get("t2d"), rows)
    stored.drop("t2d", "follows from d2t")
    d2t = stored.tensors.get(TOKEN_MAP)
    is_marked_otherwise = marked_ids is not None and marked_ids[-1] >= rows
    if rows >= drafter.vocab_size or (d2t and not (is_marked_otherwise and is_zero(d2t))):
        return _Found(d2t, marked_ids)
    if marked_ids is not None:
        return _Found(None, marked_ids, rebuilt_from="t2d")
    tensors, files = _side_files(source) if source else ({}, "")
    return _Found(tensors.get(TOKEN_MAP), _marked_ids(tensors.get("t2d"), rows), rebuilt_from=files)


def _tell_ids_from_offsets(values: Array, marked_ids: Array | None, vocab_size: int) -> tuple[Array, Finding | None]:
    """The target ids that d2t's values stand for."""
    ids = values + np.arange(len(values))
    if marked_ids is not None and np.array_equal(np.sort(ids), marked_ids):
        return ids, None
    confirmed = marked_ids is not None and np.array_equal(np.sort(values), marked_ids)
    if confirmed or (_are_valid(values, vocab_size) and not _are_valid(ids, vocab_size)):
        evidence = "t2d confirms it" if confirmed else "read as offsets, they are out of range or repeat"
        message = f"d2t holds absolute target ids, not offsets: {evidence}."
        return values, Finding(Code.MAP_ABSOLUTE, message, expected="target id - row", found="target id")
    if not _are_valid(ids, vocab_size):
        message = f"d2t gives target ids that repeat or lie outside the vocabulary of {vocab_size}."
        return ids, Finding(Code.MAP_INVALID, message, found=f"ids from {ids.min()} to {ids.max()}")
    if marked_ids is not None:
        message = "d2t and t2d name different tokens; engines follow d2t."
        fix = "Say which was trained with, by --set token_map=offsets or =t2d; `eaglekit diagnose` can tell."
        return ids, Finding(Code.MAP_INVALID, message, fix=fix, undecided=True)
    if len(values) >= _FEWEST_ROWS_TO_DOUBT and (np.diff(values) > 0).all():
        message = "d2t never repeats a value, as real offsets do, so it may hold absolute ids. It is read as offsets."
        fix = "Say what it holds, by --set token_map=offsets or =absolute; `eaglekit diagnose` can tell."
        return ids, Finding(Code.MAP_ABSOLUTE, message, fix=fix, undecided=True)
    return ids, None


def _ids_as_told(found: _Found, drafter: Drafter, convention: str) -> tuple[Array | None, Finding | None]:
    """The user has said what d2t holds, so only an error is left to report."""
    if convention == "t2d" and found.marked_ids is None:
        message = f"There is no t2d that marks {drafter.draft_vocab_size} tokens."
        raise EaglekitError(Code.BAD_OPTION, message, "Leave out token_map.")
    if convention == "t2d" or found.d2t is None:
        return found.marked_ids, None
    values = found.d2t.integers()
    if convention == "absolute":
        values = values - np.arange(len(values))
    ids, finding = _tell_ids_from_offsets(values, None, drafter.vocab_size)
    return ids, finding if finding and not finding.undecided else None


def _ids_as_found(found: _Found, drafter: Drafter) -> tuple[Array | None, Finding | None]:
    if found.d2t is None:
        return found.marked_ids, None
    values = found.d2t.integers()
    if found.marked_ids is None and len(values) < drafter.vocab_size and not values.any():
        message = "d2t is all zeros: it is still the trainer's empty buffer, and no t2d says otherwise."
        fix = "Pass the trainer's list with --set token_map=FILE; or --set token_map=offsets, if zeros are right."
        return np.arange(len(values)), Finding(Code.MAP_INVALID, message, found="zeros", fix=fix)
    return _tell_ids_from_offsets(values, found.marked_ids, drafter.vocab_size)


def _missing_map(drafter: Drafter, rebuilt_from: str, *, is_rebuilt: bool) -> Finding:
    lack = (
        f"The head has {drafter.draft_vocab_size} of {drafter.vocab_size} rows, but the tensor d2t is missing or empty."
    )
    if is_rebuilt:
        return Finding(Code.MAP_MISSING, f"{lack} It is rebuilt from {rebuilt_from}.", expected="d2t", found="nothing")
    message = f"{lack} Neither t2d nor a side file can replace it."
    fix = "Export again, put the trainer's vocab_mapping.pt or d2t.npy beside it, or pass --set token_map=FILE."
    return Finding(Code.TENSOR_MISSING, message, expected="d2t", found="nothing", fix=fix)


def _keep_offsets(stored: Stored, ids: Array, vocab_size: int) -> None:
    if len(ids) == vocab_size and np.array_equal(ids, np.arange(vocab_size)):
        stored.drop(TOKEN_MAP, "maps every token to itself")
    else:
        stored.tensors[TOKEN_MAP] = offsets(ids)


def _adopt_list(drafter: Drafter, stored: Stored, path: Path) -> Drafter:
    """The list names the rows of a reduced head in their order. Otherwise it chooses rows of a whole head."""
    ids, head = read_token_list(path), stored.tensors.get(HEAD)
    if not _are_valid(ids, drafter.vocab_size):
        message = f"The ids in {path} repeat, or lie outside the vocabulary of {drafter.vocab_size}."
        raise EaglekitError(Code.BAD_FILE, message, "Give the list that was made for this target.")
    rows = drafter.draft_vocab_size
    if rows not in (len(ids), drafter.vocab_size):
        message = f"{path} lists {len(ids)} ids, but the drafter's head has {rows} rows."
        raise EaglekitError(Code.BAD_FILE, message, "Give the list that it was trained with.")
    if rows != len(ids):
        ids = np.sort(ids)
        if head and head.rows == rows:
            stored.tensors[HEAD] = take_rows(head, ids)
        elif drafter.method.has_draft_vocabulary and stored.target:
            stored.tensors[HEAD] = take_rows(with_rows(stored.target.require("head"), rows), ids)
    stored.drop("t2d", "follows from d2t")
    _keep_offsets(stored, ids, drafter.vocab_size)
    stored.sources["draft_vocabulary"] = FROM_USER
    return replace(drafter, draft_vocab_size=len(ids))


def read_token_map(
    drafter: Drafter, stored: Stored, *, source: Source | None, overrides: Overrides
) -> tuple[Drafter, Array | None]:
    """Leave offsets among the stored tensors if the head needs them. Also gives the ids that t2d marks."""
    if "token_map" in stored.tensors:
        drafter = _adopt_wrapper_map(drafter, stored)
    if overrides.token_list:
        return _adopt_list(drafter, stored, overrides.token_list), None
    convention = overrides.token_map and str(overrides.token_map)
    found = _find(drafter, stored, source)
    if found.d2t and found.d2t.shape != (drafter.draft_vocab_size,):
        return drafter, found.marked_ids  # reported with every other wrong shape
    ids, finding = _ids_as_told(found, drafter, convention) if convention else _ids_as_found(found, drafter)
    if finding:
        stored.findings.append(finding)
        if finding.code is Code.MAP_ABSOLUTE and finding.undecided:
            stored.doubts.add("token_map")
    if found.rebuilt_from is not None and not convention:
        stored.findings.append(_missing_map(drafter, found.rebuilt_from, is_rebuilt=ids is not None))
    if ids is not None:
        _keep_offsets(stored, ids, drafter.vocab_size)
    return drafter, found.marked_ids
