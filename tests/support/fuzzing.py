"""Changes to files for property tests: harmless ones, and ones that may do any damage."""

import contextlib
import copy
import functools
import json
import operator

from hypothesis import strategies as st

from eaglekit import Code, EaglekitError

_SCALARS = st.sampled_from(
    [None, True, False, 0, 1, -1, 2, 3, 64, 2**31, 2**70, 0.5, 1e308, float("nan"), "", "yarn", "re:(", "../x"]
)
VALUES = st.recursive(
    _SCALARS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def _paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    return [found for key, child in children for found in ((*path, key), *_paths(child, (*path, key)))]


def mutated(data, value):
    """With up to three values replaced or removed, at any depth."""
    value = copy.deepcopy(value)
    for _ in range(data.draw(st.integers(1, 3))):
        if paths := _paths(value):
            *parents, key = data.draw(st.sampled_from(paths))
            home = functools.reduce(operator.getitem, parents, value)
            home[key] = copy.deepcopy(data.draw(VALUES))
            if data.draw(st.integers(0, 4)) == 0:
                del home[key]
    return value


def corrupted(data, content, within):
    content = bytearray(content)
    for _ in range(data.draw(st.integers(1, 4))):
        content[data.draw(st.integers(0, min(within, len(content)) - 1))] = data.draw(st.integers(0, 255))
    return bytes(content[: data.draw(st.sampled_from([None, None, None, within // 2]))])


def reordered(data, value):
    """With every object's keys in another order. GPTQ's `dynamic` table is the one object whose order counts."""
    if isinstance(value, list):
        return [reordered(data, item) for item in value]
    if not isinstance(value, dict):
        return value
    keys = sorted(value, reverse=data.draw(st.booleans()))
    return {key: value[key] if key == "dynamic" else reordered(data, value[key]) for key in keys}


def saved_otherwise(data, text):
    """The same text as another editor or system saves it."""
    text = text.replace("\n", data.draw(st.sampled_from(["\n", "\r\n"]))) + data.draw(st.sampled_from(["", "\n\n"]))
    return text.encode(data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])))


def harmless_json(data, value):
    """In another order, layout and encoding, and with a key that means nothing."""
    value = reordered(data, value | {"a_note": data.draw(st.text(max_size=5))})
    return saved_otherwise(data, json.dumps(value, indent=data.draw(st.sampled_from([None, 1, "\t"]))))


@contextlib.contextmanager
def replaced(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


@contextlib.contextmanager
def read_or_refused_by_name(path):
    """A refusal names the file, says what is wrong with it, and gives a remedy."""
    try:
        yield
    except EaglekitError as error:
        finding = error.finding
        assert str(path) in finding.message, finding
        assert len(finding.message.replace(str(path), "").split()) >= 3, finding
        assert finding.fix and finding.code is not Code.RUN_FAILED, finding
