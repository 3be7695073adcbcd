"""No text of a user's leaves in a report, a CI summary or the folder for the Hub, unless it is asked for."""

import json
import re
import shutil
import stat
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eaglekit
from eaglekit.trace.format import read_trace
from tests.support import targets
from tests.support.layouts import read_config
from tests.support.recipes import write_recipe
from tests.support.zoo import write_prompts

FORMATS = ("json", "html", "md", "xml", "txt")
SECRETS = st.text(string.ascii_lowercase, min_size=6, max_size=10).map("zq{}".format)  # the tiny tokenizer spells it
TEMPLATE = "{{ company }}{{ tools | tojson if tools }}" + targets.TEMPLATE


def holders(folder, secret):
    """The files under a folder that hold it, in their name or their bytes, in any case and however it is marked up."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    texts = {path: path.name.encode() + re.sub(rb"<[^<>]*>|\\|\s", b"", path.read_bytes()) for path in files}
    assert files
    return [path.name for path in files if secret.encode() in (path.read_bytes() + texts[path]).lower()]


def reporting(folder):
    folder.mkdir()
    return [f"--report={folder}/report.{suffix}" for suffix in FORMATS]


def records(secret, *, logged):
    """The secret is in every part of a record that holds text."""
    for number in range(6):
        tool = {"type": "function", "function": {"name": secret, "description": secret}}
        messages = [{"role": role, "content": f"{secret} {number}"} for role in ("system", "user", "assistant", "user")]
        answer = [{"role": "assistant", "content": f"{secret} it is {number}"}] if logged else []
        own = {"chat_template_kwargs": {"company": secret}, "tools": [tool]} if number % 2 else {}
        yield {
            "id": secret,
            "messages": messages[1:] + answer if number % 3 else messages + answer,
            "note": secret,
            **own,
        }


def shaping(folder, secret, *, logged=False):
    (folder / "template.jinja").write_text(f"{secret}{TEMPLATE}")
    return [
        *("--prompts", write_prompts(folder / "prompts.jsonl", records(secret, logged=logged))),
        *("--system", f"code {secret}", "--template-option", f"company={secret}"),
        *("--chat-template", folder / "template.jinja", "--no-cache"),
        *(("--answers", "logged") if logged else ("--max-new-tokens", 8)),
    ]


# What follows the command's models, and the exit codes that show it got as far as it should.
RUNS = {
    "passing": (["validate"], {0, 1}),
    "under a floor": (["validate", "--min-acceptance-length", 3.99], {1}),
    "live": (["validate", "--live"], {0, 1}),
    "tree": (["validate", "--tree", "2,2,3"], {0, 1}),
    "sampled": (["validate", "--temperature", 1], {0, 1}),
    "as an engine reads it": (["validate", "--engine", "sglang"], {0, 1}),
    "diagnosed": (["diagnose", "--taps", "1,3,7"], {0, 1, 2}),
    "too long": (["validate", "--max-new-tokens", 5000], {2}),
    "two system prompts": (["validate", "--system", "other"], {2}),
}


@settings(max_examples=settings().max_examples // 2)
@given(SECRETS, st.sampled_from(list(RUNS)), st.booleans())
def test_a_secret_in_every_input_is_in_no_report(cli, pair, tmp_path_factory, secret, name, logged):
    folder, ((command, *flags), exits) = tmp_path_factory.mktemp("private"), RUNS[name]
    logged = logged and command == "validate" and not flags
    inputs = shaping(folder, secret, logged=logged)
    if "--max-new-tokens" in flags:
        inputs = inputs[:-2]
    result = cli(command, pair.draft, "--target", pair.target, *inputs, *flags, *reporting(folder / "reports"))
    assert result.code in exits | ({2} if logged else set()), result.text
    assert holders(folder / "reports", secret) == []


@settings(max_examples=4)
@given(SECRETS, st.booleans())
def test_a_trace_is_its_owners_and_holds_no_text(cli, pair, tmp_path_factory, secret, logged):
    folder = tmp_path_factory.mktemp("private")
    trace, inputs = folder / "kept" / "trace", shaping(folder, secret, logged=logged)
    flags = reporting(folder / "kept")
    result = cli("record", pair.draft, "--target", pair.target, "--out", trace, *inputs, *flags)
    assert result.code == (2 if logged else 0)  # the log's answers are not this target's
    assert stat.S_IMODE(trace.stat().st_mode) == 0o600
    assert holders(folder / "kept", secret) == []
    for number, other in enumerate([[], ["--system", f"{secret} 2"], ["--template-option", f"company={secret}2"]]):
        result = cli("validate", pair.draft, "--trace", trace, *other, *reporting(folder / str(number)))
        assert ("EK007" in result.text) == bool(other)
        assert holders(folder / str(number), secret) == []


@settings(max_examples=8)
@given(SECRETS, st.sampled_from(["vllm", "sglang", "llamacpp"]), st.booleans())
def test_the_folder_for_the_hub_holds_no_text_category_or_name_of_theirs(
    zoo, pair, tmp_path_factory, secret, engine, from_trace
):
    home = tmp_path_factory.mktemp("private") / secret
    draft = shutil.copytree(pair.draft, home / f"{secret}-drafter")
    (home / f"{secret}.json").write_text(json.dumps(read_config(draft) | {"_name_or_path": secret}))
    (home / f"{secret}.jinja").write_text(TEMPLATE)
    categorised = (each | {"category": f"{secret}{n % 2}"} for n, each in enumerate(records(secret, logged=False)))
    prompts = {
        "file": write_prompts(home / f"{secret}.jsonl", categorised),
        "system": secret,
        "chat_template": home / f"{secret}.jinja",
        "template_options": {"company": secret, secret: True},
    }
    values = {"draft": draft, "target": pair.target, "output": home / "out", "convert": {"engines": [engine]}}
    values |= {"prompts": prompts, "decoding": {"max_new_tokens": 16}, "overrides": {"config": home / f"{secret}.json"}}
    if from_trace:
        values["trace"] = home / f"{secret}.trace"
        measuring = {"prompts": eaglekit.Prompts(**prompts), "decoding": eaglekit.Decoding(max_new_tokens=16)}
        eaglekit.record(pair.target, values["trace"], taps="all", **measuring)
    first = eaglekit.run(write_recipe(home / f"{secret}.yaml", **values))
    assert first.passed, first.findings
    baseline = shutil.copy(home / "out" / "eaglekit-report.json", home / f"{secret}-baseline.json")
    gates = {"baseline": baseline, "min_category_lengths": {f"{secret}0": 1.0}}
    again = eaglekit.run(write_recipe(home / f"{secret}.yaml", **values, gates=gates))
    assert (again.passed, again.baseline.change) == (True, 0)
    assert holders(home / "out", secret) == []


BAD_PROMPTS = {
    "broken.jsonl": '{{"prompt": "fine"}}\n{{"prompt": "{0}" {0}}}',
    "broken.json": '[{{"prompt": "{0}" {0}}}]',
    "odd.jsonl": '{{"prompt": {{"text": ["{0}"]}}}}',
    "unknown.jsonl": '{{"whatever": "{0}"}}',
    "role.jsonl": '{{"messages": [{{"role": "user", "content": [{{"type": "audio", "data": "{0}"}}]}}]}}',
    "image.jsonl": '{{"messages": [{{"role": "user", "content": "{0}"}}], "image": "data:image/png;base64,{0}"}}',
    "ids.jsonl": '{{"prompt_token_ids": ["{0}"]}}',
    "tools.jsonl": '{{"messages": [{{"role": "user", "content": "a"}}], "tools": "{0}"}}',
    "latin.txt": "{0} \udce9",
    "ragged.csv": 'id,prompt\n1,"{0}\n',
}


@pytest.mark.parametrize("name", BAD_PROMPTS)
def test_an_error_quotes_no_prompt(cli, pair, tmp_path, name):
    (tmp_path / name).write_text(BAD_PROMPTS[name].format("zqsecret"), errors="surrogateescape")
    flags = ("--prompts", tmp_path / name, "--max-new-tokens", 2, *reporting(tmp_path / "reports"))
    assert cli("validate", pair.draft, "--target", pair.target, *flags).code
    assert holders(tmp_path / "reports", "zqsecret") == []


def test_an_error_quotes_no_template_recipe_or_url(cli, zoo, pair, tmp_path):
    (tmp_path / "raising.jinja").write_text("{{ raise_exception('cannot take ' + messages[0].content) }}")
    (tmp_path / "r.yaml").write_text("prompts:\n  system: zqsecret: [\n")
    write_recipe(tmp_path / "typed.yaml", draft=pair.draft, prompts={"system": ["zqsecret"]})
    validate = ("validate", pair.draft, "--target", pair.target)
    for number, arguments in enumerate(
        [
            (*validate, "--system", "zqsecret", "--chat-template", tmp_path / "raising.jinja"),
            (*validate, "--template-option", "zqsecret"),
            (*validate, "--prompts", "ftp://ann:zqsecret@files.invalid/p.jsonl?token=zqsecret"),
            (*validate, "--prompts", zoo.prompts, "--server", "ftp://ann:zqsecret@server.invalid/?key=zqsecret"),
            ("run", tmp_path / "r.yaml"),
            ("run", tmp_path / "typed.yaml"),
        ]
    ):
        result = cli(*arguments, *reporting(tmp_path / str(number)))
        assert (result.code, holders(tmp_path / str(number), "zqsecret")) == (2, []), result.text


def test_samples_are_given_when_they_are_asked_for(cli, pair, tmp_path):
    inputs = shaping(tmp_path, "zqsecret")
    cli("record", pair.draft, "--target", pair.target, "--out", tmp_path / "trace", *inputs)
    assert read_trace(tmp_path / "trace").recordings
    for name, source in (("direct", inputs), ("replayed", ["--trace", tmp_path / "trace"])):
        cli("validate", pair.draft, "--target", pair.target, *source, "--samples", *reporting(tmp_path / name))
        assert {"report.html", "report.json"} <= set(holders(tmp_path / name, "zqsecret"))


def test_a_category_is_text_in_a_log_and_one_however_it_is_spelt(cli, pair, tmp_path):
    categories = ["::error::owned", "Writing", "writing ", "x\n::warning::owned"]
    prompts = write_prompts(
        tmp_path / "p.jsonl", ({"prompt": f"go {n}", "category": c} for n, c in enumerate(categories))
    )
    flags = ("--prompts", prompts, "--max-new-tokens", 8, "--verbose", "--min-category-length", "::error::owned=3.99")
    result = cli("validate", pair.draft, "--target", pair.target, *flags, "--report", tmp_path / "r.json")
    assert "owned" in result.out
    assert not re.search(r"^\s*::", result.text, re.MULTILINE)
    assert len(json.loads((tmp_path / "r.json").read_text())["acceptance"]["by_category"]) == 3
