"""A request's sampling in each engine's words. Everything is stated, or the server would take its own defaults."""

import json
import re

from eaglekit.io.text import Json
from eaglekit.sampling import NEUTRAL, Sampling


def _shared(sampling: Sampling) -> Json:
    """No seed is sent: vLLM's CPU build crashes on one when a drafter is loaded."""
    body = {name: getattr(sampling, name) for name in (*NEUTRAL, "ignore_eos", "skip_special_tokens")}
    lists = {
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias},
    }
    return body | {"top_k": sampling.top_k or -1} | {name: value for name, value in lists.items() if value}


def vllm_body(sampling: Sampling) -> Json:
    body = _shared(sampling) | {"max_tokens": sampling.max_new_tokens, "min_tokens": sampling.min_tokens}
    if sampling.grammar:
        kind, text = sampling.grammar
        body["structured_outputs"] = {
            "grammar" if kind == "ebnf" else kind: json.loads(text) if kind == "choice" else text
        }
    return body


def sglang_body(sampling: Sampling) -> Json:
    body = _shared(sampling) | {"max_new_tokens": sampling.max_new_tokens, "min_new_tokens": sampling.min_tokens}
    if sampling.grammar:
        kind, text = sampling.grammar
        if kind == "choice":
            kind, text = "regex", "|".join(map(re.escape, json.loads(text)))
        body["json_schema" if kind == "json" else kind] = text
    return body
