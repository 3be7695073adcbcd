"""Tables and compressed files, and reading no further than is asked."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from eaglekit import EaglekitError, Prompts
from eaglekit.prompts.read import read_prompts
from tests.support.prompts import QUESTIONS, REQUESTS, SHAPES
from tests.support.zoo import write_prompts


def questions(path, **options):
    return [each.messages[each.asked[0]].text for each in read_prompts(Prompts(file=path, **options))]


@pytest.mark.parametrize("name", SHAPES)
def test_gzip(tmp_path, name):
    (tmp_path / f"{name}.GZ").write_bytes(gzip.compress(SHAPES[name].encode()))
    assert questions(tmp_path / f"{name}.GZ") == QUESTIONS


TEXTS = st.text(st.sampled_from('ab ,;\t"\n{[é'), min_size=1).map(lambda text: text.lstrip(" ")).filter(str.strip)


@given(texts=st.lists(TEXTS, min_size=1, max_size=4), delimiter=st.sampled_from(",;\t"))
def test_whatever_a_table_holds_is_read_back(tmp_path_factory, texts, delimiter):
    csv.writer(table := io.StringIO(), delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
    (path := tmp_path_factory.mktemp("table") / "p.csv").write_bytes(table.getvalue().encode())
    assert questions(path) == texts


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_table_holds_whole_requests(tmp_path, suffix):
    requests = [REQUESTS[name] for name in ("tools", "tool results", "reasoning")]
    rows = [{"messages": each["messages"], "tools": json.dumps(each.get("tools", []))} for each in requests]
    path = tmp_path / f"p.{suffix}"
    if suffix == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *((json.dumps(row["messages"]), row["tools"]) for row in rows)])
    assert read_prompts(Prompts(file=path)) == read_prompts(Prompts(file=write_prompts(tmp_path / "p.jsonl", requests)))


@pytest.mark.parametrize(
    "lines",
    [
        ['{"a": 1} is this JSON?', "[1, 2] reversed?"],
        ['{"a": 1}', "is that JSON?"],
        ["[INST] hello", "[1]"],
        ["1", "2"],
    ],
    ids=str,
)
def test_text_that_begins_like_json(tmp_path, lines):
    (tmp_path / "p.txt").write_text("\n".join(lines))
    assert questions(tmp_path / "p.txt") == lines


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("p.csv", b"id,prompt\n1,tea, or coffee", "Line 2 .* more cells than the header"),
        ("p.csv", b'id,prompt\n1,"never closed', "cannot be read"),
        ("p.csv", b"id,body_text\n1,hello", "none is named as the prompts'"),
        ("p.csv", b"prompt,prompt\na,b", "two columns of one name"),
        ("p.csv", b"id,prompt\n1,", "Line 2 .* has no prompt"),
        ("p.csv", b"messages\n[oops", "The column messages in line 2"),
        ("p.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("p.jsonl.gz", gzip.compress(b'{"prompt": "a"}')[:-9], "not a whole gzip file"),
        ("p.jsonl.gz", b'{"prompt": "a"}', "not a whole gzip file"),
        ("p.json", b"[" + (b'"' + b"a" * 9000 + b'", ') * 200, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(EaglekitError, match=said):
        questions(tmp_path / name)


LONG = "word " * 2000
LARGE = {
    "p.txt": lambda: f"{LONG}\n" * 4000,
    "p.jsonl": lambda: f'{{"prompt": "{LONG}"}}\n' * 4000,
    "p.json": lambda: json.dumps([{"prompt": LONG}] * 4000),
    "p.csv": lambda: "prompt\n" + f"{LONG}\n" * 4000,
}


@pytest.mark.parametrize("name", LARGE)
def test_a_limit_reads_only_the_start(tmp_path, name):
    (tmp_path / name).write_text(LARGE[name]())
    tracemalloc.start()
    found = questions(tmp_path / name, limit=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [text.strip() for text in found] == [LONG.strip()] * 2
    assert peak < (tmp_path / name).stat().st_size / 2
