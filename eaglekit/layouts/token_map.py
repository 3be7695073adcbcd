"""The map from draft rows to target ids: found wherever trainers leave it, and brought to offsets."""

from dataclasses import replace

import numpy as np

from eaglekit.drafter import HEAD, MAP, Drafter
from eaglekit.files.checkpoint import MAP_ARRAYS, MAP_PICKLES
from eaglekit.files.dtypes import BY_DTYPE, Array, numeric
from eaglekit.files.safetensors import damaged
from eaglekit.files.source import Source
from eaglekit.files.tensors import Tensor, from_array, take_rows
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.layouts.names import Named


def offsets(ids: Array) -> Tensor:
    return from_array(ids.astype(np.int64) - np.arange(len(ids)))


def _valid(ids: Array, vocabulary: int) -> bool:
    return bool(len(ids) and ids.min() >= 0 and ids.max() < vocabulary and len(np.unique(ids)) == len(ids))


def _side_files(source: Source | None) -> tuple[dict[str, Tensor], str]:
    if source and (pickled := next((file for file in MAP_PICKLES if file in source.files), None)):
        from eaglekit.files.torch import read_pickle

        return read_pickle(source.fetch(pickled), ())[0], pickled
    found = {}
    for file in (file for file in MAP_ARRAYS if source and file in source.files):
        try:
            array = np.load(source.fetch(file), mmap_mode="r", allow_pickle=False) if source else None
        except (EOFError, ValueError) as error:
            raise damaged(file, "it is not a plain numpy array") from error
        if isinstance(array, np.ndarray) and array.dtype in BY_DTYPE:
            found[file.removesuffix(".npy")] = from_array(array)
    return found, " and ".join(f"{name}.npy" for name in found)


def _members(t2d: Tensor | None, rows: int) -> Array | None:
    members = np.flatnonzero(numeric(t2d.array())) if t2d and len(t2d.shape) == 1 else None
    return members if members is not None and len(members) == rows else None


def _read_ids(values: Array, members: Array | None, vocabulary: int) -> tuple[Array, Finding | None]:
    """Tell offsets from absolute ids."""
    ids = values + np.arange(len(values))
    if members is not None and np.array_equal(np.sort(ids), members):
        return ids, None
    confirmed = members is not None and np.array_equal(np.sort(values), members)
    if confirmed or (_valid(values, vocabulary) and not _valid(ids, vocabulary)):
        evidence = "t2d confirms it" if confirmed else "read as offsets, they are out of range or repeat"
        message = f"d2t holds absolute target ids, not offsets: {evidence}."
        return values, Finding(Code.MAP_ABSOLUTE, message, expected="target id - row", found="target id")
    if not _valid(ids, vocabulary):
        message = f"d2t gives target ids that repeat or lie outside the vocabulary of {vocabulary}."
        return ids, Finding(Code.MAP_INVALID, message, found=f"ids from {ids.min()} to {ids.max()}")
    if members is not None:
        return ids, Finding(Code.MAP_INVALID, "d2t and t2d name different tokens; engines follow d2t.", "warning")
    if len(values) > 64 and (np.diff(values) > 0).all():
        message = "d2t never repeats a value, as real offsets do, so it may hold absolute ids. It is read as offsets."
        return ids, Finding(Code.MAP_ABSOLUTE, message, "warning")
    return ids, None


def _wrapper_map(drafter: Drafter, named: Named, truncated: int | None) -> Drafter:
    """The old wrapper keeps the whole head, and picks rows by absolute ids as it loads."""
    head, tensor = named.tensors.get(HEAD), named.tensors["token_map"]
    ids = tensor.integers().reshape(-1)
    if not head or not head.nbytes or not _valid(ids, drafter.vocabulary):
        return drafter
    named.drop("token_map", "became d2t" if (truncated or len(ids)) < drafter.vocabulary else "unused")
    if (truncated or len(ids)) >= drafter.vocabulary:
        return drafter
    named.tensors[MAP] = offsets(ids)
    named.tensors[HEAD] = take_rows(head, ids) if head.rows == drafter.vocabulary else head
    return replace(drafter, draft_vocabulary=len(ids))


def settle_map(
    drafter: Drafter, named: Named, source: Source | None, convention: str | None, truncated: int | None
) -> tuple[Drafter, Array | None, list[Finding]]:
    """Leave offsets in `named` if the head needs them. Also gives the tokens that t2d marks."""
    if "token_map" in named.tensors:
        drafter = _wrapper_map(drafter, named, truncated)
    rows, findings = drafter.draft_vocabulary, []
    members = _members(named.tensors.get("t2d"), rows)
    named.drop("t2d", "follows from d2t")
    stored, origin = named.tensors.get(MAP), None
    if stored is None and rows < drafter.vocabulary:
        side, origin = _side_files(source) if members is None else ({}, "t2d")
        stored, members = side.get(MAP), members if members is not None else _members(side.get("t2d"), rows)
    if stored and stored.shape != (rows,):
        return drafter, members, []  # reported with every other wrong shape
    if convention == "t2d" and members is None:
        raise EaglekitError(Code.BAD_OPTION, f"There is no t2d that marks {rows} tokens.", "Leave out token_map.")
    ids = members if convention == "t2d" or stored is None else None
    if ids is None and stored:
        values = stored.integers()
        if convention == "absolute":
            values = values - np.arange(rows)
        ids, finding = _read_ids(values, None if convention else members, drafter.vocabulary)
        findings += [finding] if finding and not (convention and finding.severity == "warning") else []
    if origin is not None and not convention:
        rebuilt = f"It is rebuilt from {origin}." if ids is not None else "Neither t2d nor a side file can replace it."
        fix = "" if ids is not None else "Export again, or put the trainer's vocab_mapping.pt or d2t.npy beside it."
        message = f"The head has {rows} of {drafter.vocabulary} rows, but the tensor d2t is missing. {rebuilt}"
        code = Code.MAP_MISSING if ids is not None else Code.TENSOR_MISSING
        findings.append(Finding(code, message, expected="d2t", found="nothing", fix=fix))
    if ids is not None and rows == drafter.vocabulary and np.array_equal(ids, np.arange(rows)):
        named.drop(MAP, "maps every token to itself")
    elif ids is not None:
        named.tensors[MAP] = offsets(ids)
    return drafter, members, findings
