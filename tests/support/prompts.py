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
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": "x"}]} for q in QUESTIONS]
    ),
    "openai.jsonl": "\n".join(
        json.dumps({"messages": [{"role": "user", "content": [{"type": "text", "text": q}]}]}) for q in QUESTIONS
    ),
}
