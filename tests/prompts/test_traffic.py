"""The target gets the tokens that a server would build, and no field is dropped silently."""

import json
from dataclasses import replace

import pytest

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Prompts
from eaglekit.drafters.spec.target import open_target
from eaglekit.options import Options
from eaglekit.prompts.read import read_prompts
from eaglekit.target.session import open_files
from eaglekit.trace.identity import settings_for
from tests.references.cases import DRAFTERS
from tests.references.tokenized import STORED, TEMPLATES
from tests.support.paths import EXAMPLE
from tests.support.prompts import ANSWERED, ASKED, CALLED, REQUESTS, RESULTS, TEMPLATE, TOOLS
from tests.support.zoo import codes, finding, recorded, runtime, write_prompts


def encoded(target, folder, records, template=None, **options):
    """Each request, and the tokenizer's `decode`."""
    prompts = Prompts(file=write_prompts(folder / "p.jsonl", records), **options)
    if template:
        (folder / "chat.jinja").write_text(template)
        prompts = replace(prompts, chat_template=folder / "chat.jinja")
    given = Options(prompts=prompts)
    encoder = open_files(open_target(target), settings_for(given, open_target(target), as_sglang=False), given).encoder
    requests = [encoder.request(each, turn, ()) for each in read_prompts(prompts) for turn in range(len(each.asked))]
    return requests, encoder.tokenizer.decode


@pytest.mark.hub
@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_tokens_are_those_of_real_vllm(smollm2, tmp_path, kind):
    requests, decode = encoded(smollm2, tmp_path, REQUESTS.values(), TEMPLATES[kind])
    for name, request in zip(REQUESTS, requests, strict=True):
        theirs = json.loads(STORED.read_text())[f"{kind}: {name}"]
        assert (decode(request.tokens), list(request.tokens)) == (decode(theirs), theirs)


def chat(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


SYSTEM = {"role": "system", "content": "be brief"}
SAME_AS = {
    "ShareGPT's text": ({"conversations": [{"from": "human", "text": "a"}]}, chat("a")),
    "context": ({"instruction": "a", "context": "b"}, chat("a\n\nb")),
    "question and input": ({"question": "a", "input": "b"}, chat("a\n\nb")),
    "history": (
        {"system": "be brief", "instruction": "c", "input": "", "history": [["a", "b"]]},
        [SYSTEM, *chat(*"abc")],
    ),
    "system beside messages": ({"system": "be brief", "messages": chat("a")}, [SYSTEM, *chat("a")]),
    "a batch file": ({"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": chat("a")}}, chat("a")),
    "a log": ({"request": {"messages": chat(*"abc")}, "response": {"choices": [{"text": "d"}]}}, chat(*"abc")),
    "the Responses API": ({"instructions": "be brief", "input": chat("a")}, [SYSTEM, *chat("a")]),
}


@pytest.mark.parametrize("name", SAME_AS)
def test_each_field_reaches_the_target(target, tmp_path, name):
    record, messages = SAME_AS[name]
    (first, second), _ = encoded(target, tmp_path, [record, {"messages": messages}])
    assert (first.tokens, first.conversation.unused_fields) == (second.tokens, ())


def test_sharegpts_function_calls(tmp_path):
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    turns = [("human", "a"), ("function_call", json.dumps(call)), ("observation", "21"), ("gpt", "warm")]
    record = {"tools": json.dumps([TOOLS[0]["function"]]), "conversations": [{"from": f, "value": v} for f, v in turns]}
    (conversation,) = read_prompts(Prompts(file=write_prompts(tmp_path / "p.jsonl", [record])))
    assert conversation.messages[1].extras["tool_calls"][0]["function"] == call
    assert (conversation.asked, conversation.template_options["tools"][0]["function"]["name"]) == ((2,), "weather")


def test_the_answer_after_the_last_tool_result_is_asked_for(tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", [{"messages": [ASKED, CALLED, *RESULTS, ANSWERED]}])
    assert [read_prompts(Prompts(file=file, all_turns=each))[0].asked for each in (False, True)] == [(3,), (0, 3)]


def test_raw_prompts_meet_no_template(target, tmp_path):
    records = [{"prompt_token_ids": [0, 6, 7]}, {"prompt": [0, 6, 7]}, {"request": {"prompt": "<s>ab"}}]
    assert [request.tokens for request in encoded(target, tmp_path, records)[0]] == [(0, 6, 7)] * 3
    with pytest.raises(EaglekitError, match="not below 64"):
        encoded(target, tmp_path, [{"prompt_token_ids": [0, 64]}])


def test_fields_that_do_not_reach_the_target_are_named(zoo, pair, tmp_path):
    records = [
        {"question": "which one", "choices": ["the first", "the last"], "id": "q 1", "level": 3},
        {"prompt": "is it", "messages": chat("is it warm"), "tools": TOOLS},
    ]
    recorded(pair.target, tmp_path / "t", Prompts(file=write_prompts(tmp_path / "p.jsonl", records)))
    findings = eaglekit.validate(None, pair.draft, trace=tmp_path / "t").findings
    unused, unrendered = (each for each in findings if each.code is Code.FIELD_UNUSED)
    assert unused.message.endswith(": choices (in 1).")
    assert (unrendered.message[-14:], "--chat-template" in unrendered.fix) == (" tools (in 1).", True)


def test_options_that_token_ids_escape_are_reported(zoo, pair, tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", [{"prompt_token_ids": [0, 6, 7]}])
    assert Code.OPTION_UNUSED in codes(zoo.validate(pair, prompts=Prompts(file=file, system="a")), "warning")


def test_tools_and_the_template_are_part_of_a_traces_identity(cli, pair, tmp_path):
    def record(request, template):
        (tmp_path / "chat.jinja").write_text(template)
        given = [
            "--prompts",
            write_prompts(tmp_path / "p.jsonl", [request]),
            "--chat-template",
            tmp_path / "chat.jinja",
        ]
        flags = ["--out", tmp_path / "t", "--max-new-tokens", 2, "--overwrite", "--format", "json"]
        return cli("record", "--target", pair.target, *given, *flags).json["trace"]["reused"]

    tools = REQUESTS["tools"]
    runs = [
        (tools, TEMPLATE),
        (tools, TEMPLATE),
        (tools, TEMPLATE + "a"),
        (tools | {"tools": TOOLS[:1]}, TEMPLATE + "a"),
    ]
    assert [record(*run) for run in runs] == [False, True, False, False]
    assert (
        "not a chat template"
        in cli(
            "record", "--target", pair.target, "--out", tmp_path / "t", "--chat-template", pair.target / "config.json"
        ).err
    )


def reply(message, **others):
    return {"request": {"messages": [ASKED]}, "response": {"choices": [{"message": message, **others}]}}


THINKING = TEMPLATE.replace("({{ m.reasoning_content }})", "").replace("{{ mood }}", "<think>\n")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("record", "template", "answer", "left_out"),
    [
        ({"messages": chat(*"abc")}, None, "b<|im_end|>", ()),
        ({"instruction": "a", "output": "b"}, None, "b<|im_end|>", ()),
        (reply({"content": "Ye"}, finish_reason="length"), None, "Ye", ()),
        (reply(ANSWERED), TEMPLATE, "(21 is warm.)Yes.<|im_end|>", ()),
        (reply(ANSWERED), None, "Yes.<|im_end|>", ("reasoning",)),
        (reply(ANSWERED), THINKING, "21 is warm.\n</think>\n\nYes.<|im_end|>", ()),
        (reply(ANSWERED, token_ids=[81, 2]), None, "a<|im_end|>", ()),
        (reply(CALLED), None, "<|im_end|>", ("tool_calls",)),
        ({"body": {"prompt": "a"}, "response": {"body": {"choices": [{"text": " b"}]}}}, None, " b<|im_end|>", ()),
    ],
)
def test_logged_answers_as_the_target_wrote_them(smollm2, tmp_path, record, template, answer, left_out):
    (request,), decode = encoded(smollm2, tmp_path, [record], template, answers="logged")
    assert (decode(request.logged), request.unrendered) == (answer, left_out)


def test_an_answer_ends_with_a_stop_token_where_the_template_has_none(target, tmp_path):
    (request,), decode = encoded(target, tmp_path, [{"messages": chat("a", "b")}], answers="logged")
    assert decode(request.logged) == "b</s>"


def test_a_record_without_an_answer(target, tmp_path):
    with pytest.raises(EaglekitError, match=r"Line 2 .* has no answer"):
        encoded(target, tmp_path, [{"messages": chat("a", "b")}, {"messages": chat("a")}], answers="logged")


OTHER_LANGUAGES = [  # model-written
    "Erkläre bitte kurz auf Deutsch, wie ein Kühlschrank funktioniert.",
    "Écris en français un court poème sur la mer.",
    "Explica en español qué es la fotosíntesis.",
    "Scrivi in italiano una breve storia su un gatto.",
    "Schreibe auf Deutsch eine kurze E-Mail an meinen Vermieter.",
    "Explique en français ce qu'est l'inflation.",
]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.xdist_group("smollm2")
def test_unfamiliar_text_is_not_blamed_on_the_drafter(smollm2, tmp_path):
    prompts = Prompts(file=write_prompts(tmp_path / "p.jsonl", OTHER_LANGUAGES))
    eaglekit.record(smollm2, tmp_path / "t", prompts=prompts, decoding=Decoding(max_new_tokens=32), runtime=runtime())
    report = eaglekit.diagnose(None, EXAMPLE, trace=tmp_path / "t", runtime=runtime())
    assert "unlike the drafter's training" in finding(report, Code.OUTSIDE_VOCABULARY).message
    assert Code.NO_READING_HELPS not in {each.code for each in report.findings}


@pytest.mark.hub
@pytest.mark.slow
def test_a_drafter_of_the_whole_vocabulary_is_tried_on_everyday_prompts_too(smollm2, tmp_path):
    prompts = Prompts(file=write_prompts(tmp_path / "p.jsonl", OTHER_LANGUAGES))
    report = eaglekit.diagnose(
        smollm2, DRAFTERS["eagle1"], prompts=prompts, decoding=Decoding(max_new_tokens=32), runtime=runtime()
    )
    assert "on everyday prompts" in finding(report, Code.UNFAMILIAR_TEXT).message
