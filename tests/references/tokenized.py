"""Ask a running vLLM for the tokens of each request in tests/support/prompts.py, and keep them in tokenized.json.

usage: python -m tests.references.tokenized URL
The server must run SmolLM2-135M-Instruct, with --trust-request-chat-template.
"""

import json
import sys
from pathlib import Path

import httpx

from tests.support.prompts import PARTS_TEMPLATE, REQUESTS, TEMPLATE

STORED = Path(__file__).with_name("tokenized.json")
TEMPLATES = {"own": None, "text": TEMPLATE, "parts": PARTS_TEMPLATE}


def tokenized(url):
    """By template and request."""
    found = {}
    for kind, template in TEMPLATES.items():
        for name, request in REQUESTS.items():
            answer = httpx.post(f"{url}/tokenize", json=request | {"chat_template": template}, timeout=60)
            found[f"{kind}: {name}"] = answer.raise_for_status().json()["tokens"]
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(key)}: {json.dumps(tokens)}" for key, tokens in tokenized(sys.argv[1]).items()]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
