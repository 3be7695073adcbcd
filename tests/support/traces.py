"""Traces that are made up, without running a target."""

import numpy as np

from eaglekit.drafters.spec.target import describe_target
from eaglekit.io.fields import Fields
from eaglekit.io.tensors import cast, from_array
from eaglekit.trace.identity import Identity, Settings
from eaglekit.trace.records import Answer, Recording, Trace

VOCABULARY, MAX_K = 64, 2


def causal_states(tokens, *, layers=2, size=32):
    """[layers, slots, size], where a slot depends on its token and those before it."""
    seeds = np.cumsum((np.asarray(tokens[:-2]) + 1.0) * np.sqrt(np.arange(2, len(tokens))))
    return np.sin(seeds[:, None] * np.arange(1, layers * size + 1).reshape(layers, 1, size)).astype(np.float32)


def made_recording(conversation, tokens, states=None, *, dtype="F32", images=0):
    """Its answer is the last token."""
    states = causal_states(tokens) if states is None else states
    answer = Answer(conversation, 0, "", images, len(tokens) - 1, 1)
    stored = np.array([*tokens, *[0] * (MAX_K - 1)], np.int32)
    return Recording(answer, from_array(stored), from_array(cast(states, dtype)))


def made_trace(recordings, *, config=None, **settings):
    layers, _, size = recordings[0].hidden_states.shape
    sizes = {"hidden_size": size, "num_attention_heads": 1, "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    tables = {"model.embed_tokens.weight": from_array(np.ones((VOCABULARY, size), np.float32))}
    config = {"model_type": "llama", "tie_word_embeddings": True, **sizes, **(config or {})}
    return Trace(
        identity=Identity("", "", tuple(map(str, range(len(recordings)))), Settings(**settings)),
        layer_ids=tuple(range(layers)),
        max_k=MAX_K,
        target=describe_target("made", Fields(config), lambda: tables),
        recordings=recordings,
    )


def stored_slots(trace):
    return trace.recordings.layers[0].rows
