"""Prompt sets in every shape, saved in every way."""

import base64
from collections import Counter

import pytest

import eaglekit
from eaglekit import Code, EaglekitError, Prompts
from eaglekit.prompts.read import read_prompts
from eaglekit.trace.format import read_trace
from tests.support.prompts import QUESTIONS, SHAPES
from tests.support.targets import TOKENS
from tests.support.zoo import counters, finding, recorded, write_prompts

SAVINGS = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n") + "\n\n").encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_and_savings_give_the_same_prompts(tmp_path, name, saving):
    (path := tmp_path / f"mes données {name}").write_bytes(SAVINGS[saving](SHAPES[name]))
    expected = read_prompts(Prompts(file=write_prompts(tmp_path / "expected.jsonl", QUESTIONS)))
    conversations = read_prompts(Prompts(file=path))
    assert [c.messages[c.asked[0]].text for c in conversations] == QUESTIONS
    assert [c.fingerprint() for c in conversations] == [c.fingerprint() for c in expected]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "no prompts"),
        (b'{"prompt": "a"}\n{"prompt": ', "Line 2"),
        (b'{"prompt": "a"}\n{"answer": "b"}', "Line 2 .* has no prompt"),
        ('{"prompt": "é"}'.encode("cp1252"), "not UTF-8 text .it holds the byte 0xe9"),
        (b'{"prompt": "a", "image": "gone.png"}', "gone.png, which does not exist"),
        (b'{"prompt": "a", "image": "http://127.0.0.1/a.png"}', "never fetched"),
        (b'{"prompt": "a", "image": {"bytes": true}}', "not a local file"),
        (b'{"messages": [{"role": "system", "content": "a"}]}', "no user message"),
        (b'{"prompt": "\\ud800"}', "not a whole character"),
        (b'{"messages": [{"role": "user", "content": ""}]}', "an empty prompt"),
        (b'{"prompt": "a", "truncate_prompt_tokens": 5}', "truncate_prompt_tokens, which would change the prompt"),
        (b'{"prompt": "a", "tools": [{"type": "web_search"}]}', "a tool that is not a function"),
        (b'{"prompt_token_ids": [1, -2]}', "not a list of token ids"),
        (b'{"body": {"prompt": ["a", "b"]}}', "other than one prompt"),
        (b'{"turns": ["FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"]}', "SPEED-Bench's placeholder"),
    ],
)
def test_bad_prompts_are_named(tmp_path, content, said):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(EaglekitError, match=said):
        read_prompts(Prompts(file=tmp_path / "p.jsonl"))


def test_images_inline(tmp_path):
    parts = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(b"bytes").decode()}},
        "what?",
    ]
    (conversation,) = read_prompts(
        Prompts(file=write_prompts(tmp_path / "p.jsonl", [{"messages": [{"role": "user", "content": parts}]}]))
    )
    assert (conversation.messages[0].text, conversation.messages[0].images) == ("what?", (b"bytes",))


def test_the_built_in_set():
    conversations = read_prompts(Prompts())
    assert len({conversation.messages[0].text for conversation in conversations}) == 100
    assert set(Counter(conversation.category for conversation in conversations[:20]).values()) == {2}


def test_a_dataset(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    write_prompts(tmp_path / "set" / "test.jsonl", ({"prompt": [q], "category": "x"} for q in ("a", "b", "c")))
    conversations = read_prompts(Prompts(file=f"hf:{tmp_path / 'set'}:test", limit=2))
    assert [(c.category, c.messages[0].text) for c in conversations] == [("x", "a"), ("x", "b")]
    with pytest.raises(EaglekitError, match="Could not read the dataset"):
        read_prompts(Prompts(file=f"hf:{tmp_path / 'set'}:train"))


def recorded_prompts(cli, target, tmp_path, record, *flags):
    file = write_prompts(tmp_path / "p.jsonl", [record])
    assert (
        cli(
            "record",
            "--target",
            target,
            "--prompts",
            file,
            "--max-new-tokens",
            3,
            "--out",
            tmp_path / "t",
            "--overwrite",
            *flags,
        ).code
        == 0
    )
    texts = []
    for recording in read_trace(tmp_path / "t").recordings:
        answer, text_of = recording.answer, dict(enumerate(TOKENS))
        pieces = [text_of.get(token, "") for token in recording.tokens.array()]  # the vocabulary is padded
        prompt, output = pieces[: answer.prompt_tokens], pieces[answer.prompt_tokens :][: answer.output_tokens]
        texts.append(("".join(prompt), "".join(output)))
    return texts


def test_turns_system_prompts_and_template_options(cli, target, tmp_path):
    turns = {"turns": ["one", "two"]}
    assert [prompt for prompt, _ in recorded_prompts(cli, target, tmp_path, turns)] == ["<s>u:one\na:"]
    (_, answer), (second, _) = recorded_prompts(cli, target, tmp_path, turns, "--all-turns")
    assert second == f"<s>u:one\na:{answer}\nu:two\na:"
    dialogue = {
        "messages": [
            {"role": role, "content": text}
            for role, text in zip(("system", "user", "assistant", "user"), "wxyz", strict=True)
        ]
    }
    ((prompt, _),) = recorded_prompts(
        cli, target, tmp_path, dialogue, "--system", "hi", "--template-option", "enable_thinking=false"
    )
    assert prompt == "<s>s:hi\nu:x\na:y\nu:z\nnoa:"


def test_several_turns_live_and_broken_down(zoo, pair, tmp_path):
    records = [
        {"turns": [text, "and?", "so?"], "category": name}
        for name, text in (("short", "a"), ("long", "many words " * 12))
    ]
    prompts = Prompts(file=write_prompts(tmp_path / "p.jsonl", records), all_turns=True)
    report = zoo.validate(pair, prompts=prompts)
    assert counters(report) == counters(zoo.validate(pair, prompts=prompts, live=True))
    acceptance = report.acceptance
    assert [(r.conversation, r.turn) for r in acceptance.requests] == [(c, t) for c in (0, 1) for t in (0, 1, 2)]
    assert (list(acceptance.by_category), list(acceptance.by_context)) == (["long", "short"], ["0-127", "128-255"])
    assert acceptance.by_category["short"] == acceptance.by_context["0-127"]


def test_a_prompt_beyond_the_context_stops_the_run_or_is_counted(cli, zoo, pair, tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", ["a", {"turns": ["a" * 2100, "b"]}, "b"])
    with pytest.raises(EaglekitError, match=r"Prompt 2 has 2106 tokens.*--skip-long-prompts"):
        zoo.validate(pair, prompts=Prompts(file=file))
    prompts = Prompts(file=file, all_turns=True, skip_long_prompts=True)
    recorded(pair.target, tmp_path / "t", prompts)
    for report in (
        zoo.validate(pair, prompts=prompts),
        zoo.validate(pair, prompts=prompts, live=True),
        eaglekit.validate(None, pair.draft, trace=tmp_path / "t"),
    ):
        assert [request.conversation for request in report.acceptance.requests] == [0, 2]
        assert (report.answers.skipped, finding(report, Code.PROMPTS_SKIPPED).message[:6]) == (2, "2 of 4")
    with pytest.raises(EaglekitError, match="Every prompt is too long"):
        zoo.validate(pair, prompts=prompts, max_new_tokens=2047)
