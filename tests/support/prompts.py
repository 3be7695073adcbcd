"""Two questions in every shape that a prompt file can have."""

import json

QUESTIONS = ["Où est la gare ?", "Line\u2028two"]
SHAPES = {
    "plain.txt": "\n".join(QUESTIONS),
    "strings.json": json.dumps(QUESTIONS, indent=1),
    "strings.jsonl": "\n".join(map(json.dumps, QUESTIONS)),
    "wrapped.json": json.dumps({"prompts": QUESTIONS}),
    "mt.jsonl": "\n".join(json.dumps({"turns": [q, "more"]}, ensure_ascii=False) for q in QUESTIONS),
    "misnamed.txt": "\n".join(json.dumps({"prompt": q}) for q in QUESTIONS),
    "table.csv": "id,prompt\n" + "\n".join(f'{n},"{q}"' for n, q in enumerate(QUESTIONS)),
    "table.tsv": "Question\tSource\n" + "\n".join(f"{q}\tx" for q in QUESTIONS),
    "excel.csv": "Exported prompts;\n;\nid;Prompt\n" + "\n".join(f"{n};{q}" for n, q in enumerate(QUESTIONS)),
    "no header.csv": "\n".join(QUESTIONS),
    "log.jsonl": "\n".join(json.dumps({"request": {"messages": [{"role": "user", "content": q}]}}) for q in QUESTIONS),
    "speed-bench.jsonl": "\n".join(
        json.dumps({"question_id": "f0", "messages": [{"role": "user", "content": text} for text in (q, "more")]})
        for q in QUESTIONS
    ),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": "x"}]} for q in QUESTIONS]
    ),
    "openai.jsonl": "\n".join(
        json.dumps({"messages": [{"role": "user", "content": [{"type": "text", "text": q}]}]}) for q in QUESTIONS
    ),
}

# What servers are sent. The template shows all that it is given.
TEMPLATE = """{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}{{ m.tool_call_id }}
{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<call>{{ call | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{{ mood }}{% endif %}"""
PARTS_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endif %}",
)
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"parameters": _CITY, "name": "weather", "description": "Für eine Stadt"}},
    {"function": {"name": "clock", "strict": True}, "type": "function"},
]
ASKED = {"role": "user", "content": "Is it warm in Oslo?"}
CALLED = {
    "role": "assistant",
    "content": None,
    "tool_calls": [
        {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
        {"function": {"arguments": "", "name": "clock"}, "type": "function", "id": "c2"},
    ],
}
RESULTS = [{"role": "tool", "tool_call_id": call, "content": text} for call, text in (("c1", "21 C"), ("c2", "noon"))]
ANSWERED = {"role": "assistant", "reasoning_content": "21 is warm.", "content": "Yes."}
_THOUGHT = {"role": "assistant", "reasoning": "21 is warm.", "content": "Yes."}  # /tokenize knows only this spelling
REQUESTS = {
    "tools": {"tools": TOOLS, "messages": [ASKED]},
    "tool results": {"tools": TOOLS, "messages": [ASKED, CALLED, *RESULTS]},
    "reasoning": {"messages": [ASKED, _THOUGHT, {"role": "user", "name": "ann", "content": "And Lima?"}]},
    "parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in ("One.", "Two.")]}]},
    "developer": {"messages": [ASKED, {"role": "developer", "content": "Be brief."}]},
    "options": {"messages": [ASKED], "chat_template_kwargs": {"mood": "Gladly: "}},
    "continued": {
        "messages": [ASKED, {"role": "assistant", "content": "In Oslo it"}],
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
}
