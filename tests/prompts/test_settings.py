"""A record's own sampling: read in every spelling, or refused by name."""

import json

import pytest

from eaglekit import EaglekitError, Prompts
from eaglekit.prompts.read import read_prompts
from tests.support.zoo import write_prompts

SCHEMA = {"type": "object", "properties": {"contains": {"type": "string", "format": "date"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
OF_SCHEMA = {"grammar": ("json", json.dumps(SCHEMA))}


def read(tmp_path, own):
    path = write_prompts(tmp_path / "log.jsonl", [{"request": {"messages": [{"role": "user", "content": "a"}], **own}}])
    (conversation,) = read_prompts(Prompts(file=path))
    assert not conversation.unused_fields
    return conversation.sampling


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"temperature": 1, "top_k": -1, "min_p": None}, {"temperature": 1.0, "top_k": 0}),
        ({"extra_body": {"repetition_penalty": 1.1}}, {"repetition_penalty": 1.1}),
        ({"sampling_params": {"max_new_tokens": 5, "min_new_tokens": 2}}, {"max_new_tokens": 5, "min_tokens": 2}),
        ({"max_tokens": 9, "max_completion_tokens": 7}, {"max_new_tokens": 7}),
        ({"stop": "the end", "ignore_eos": True}, {"stop": ("the end",), "ignore_eos": True}),
        ({"logit_bias": {"7": -1000, "5": 2}}, {"logit_bias": ((5, 2.0), (7, -100.0))}),
        ({"n": 4, "seed": 3, "stream": True, "logprobs": True, "best_of": 1, "bad_words": [], "stop": []}, {}),
        ({"response_format": {"type": "text"}, "tools": TOOLS, "tool_choice": "auto"}, {}),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a b", "schema": SCHEMA}}}, OF_SCHEMA),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, OF_SCHEMA),
        ({"guided_json": json.dumps(SCHEMA)}, OF_SCHEMA),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, OF_SCHEMA),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, OF_SCHEMA),
        ({"ebnf": 'root ::= "a b"'}, {"grammar": ("ebnf", 'root ::= "a b"')}),
    ],
    ids=str,
)
def test_spellings(tmp_path, own, expected):
    assert read(tmp_path, own) == expected


def test_a_tables_cells_are_read_as_their_values(tmp_path):
    (tmp_path / "log.csv").write_text("prompt,temperature,max_tokens,ignore_eos\na,0.5,7,True\nb,,,\n")
    first, second = read_prompts(Prompts(file=tmp_path / "log.csv"))
    assert (first.sampling, second.sampling) == ({"temperature": 0.5, "max_new_tokens": 7, "ignore_eos": True}, {})


@pytest.mark.parametrize(
    ("own", "said"),
    [
        ({"temperature": -1}, "temperature that is not at least 0"),
        ({"presence_penalty": 3}, "from -2 to 2"),
        ({"top_p": "high"}, "top_p that is not a number"),
        ({"max_tokens": 0}, "max_tokens that is not from 1"),
        ({"min_tokens": 1.5}, "min_tokens"),
        ({"stop": [""]}, "stop that is not text"),
        ({"stop_token_ids": ["a"]}, "stop_token_ids"),
        ({"ignore_eos": 3}, "neither true nor false"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"bad_words": ["x"]}, "bad_words"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"sampling_params": {"stop_regex": "a+"}}, "stop_regex"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "not an object"),
        ({"guided_json": "{"}, "malformed"),
        ({"guided_json": {"type": "array", "items": {"type": "integer", "multipleOf": 3}}}, "multipleOf"),
        ({"guided_json": {"type": "string", "format": "phone"}}, "such a format"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"structured_outputs": 3}, "not an object"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "more than one grammar"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, "none of its tools"),
    ],
    ids=str,
)
def test_what_cannot_be_followed_stops_the_run(tmp_path, own, said):
    with pytest.raises(EaglekitError, match=said):
        read(tmp_path, own)
