"""DFlash, DSpark and DFlash2, written as plainly as possible and sharing no code with the package.

Each round recomputes its whole context. A drafter is a flat config in z-lab's spelling, and a dictionary of weights.
"""

import torch
from torch.nn import functional

from tests.support import oracle
from tests.support.oracle import _linear, _norm, _rotate


def _heads(config, weights, name, x):
    return _linear(weights, name, x).unflatten(-1, (-1, config["head_dim"])).transpose(1, 2)


def _visible(config, layer, anchor, rows):
    queries, keys = torch.arange(anchor, anchor + rows)[:, None], torch.arange(anchor + rows)
    is_sliding = config["layer_types"][layer] == "sliding_attention"
    visible = keys <= queries if config.get("is_causal", is_sliding) else torch.ones(rows, len(keys), dtype=torch.bool)
    return visible & ((queries - keys).abs() < config["sliding_window"]) if is_sliding else visible


def _attention(config, weights, layer, context, x):
    prefix, both = f"layers.{layer}.self_attn", torch.cat([context, x], 1)
    anchor, positions = context.shape[1], torch.arange(both.shape[1])
    q = _norm(config, _heads(config, weights, f"{prefix}.q_proj", x), weights[f"{prefix}.q_norm.weight"])
    k = _norm(config, _heads(config, weights, f"{prefix}.k_proj", both), weights[f"{prefix}.k_norm.weight"])
    v = _heads(config, weights, f"{prefix}.v_proj", both)
    q, k = _rotate(config, q, positions[anchor:]), _rotate(config, k, positions)
    visible = _visible(config, layer, anchor, x.shape[1])
    mixed = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return _linear(weights, f"{prefix}.o_proj", mixed.transpose(1, 2).flatten(2))


def _mlp(weights, prefix, x):
    gate, up = (_linear(weights, f"{prefix}.mlp.{name}_proj", x) for name in ("gate", "up"))
    return _linear(weights, f"{prefix}.mlp.down_proj", functional.silu(gate) * up)


def _between_convolutions(weights, name, sublayer, x):
    if f"{name}.base_kernel" not in weights:
        return sublayer(x)
    base = weights[f"{name}.base_kernel"]
    _, lags, width = base.shape
    by_group = _linear(weights, f"{name}.kernel_projection", x).unflatten(-1, (2, lags, -1))
    kernel = base + by_group.repeat_interleave(width // by_group.shape[-1], -1)

    def convolve(side, z):
        rows = range(z.shape[1])
        sums = [sum(kernel[:, j, side, lag] * z[:, j - lag] for lag in range(min(lags, j + 1))) for j in rows]
        return torch.stack(sums, 1)

    return convolve(1, sublayer(convolve(0, x)))


def anchor_drafts(config):
    return config["dflash_config"].get("sample_from_anchor", config.get("sample_from_anchor", False))


def block_states(config, weights, table, hidden, anchors, k):
    """[B, k, width], for the k tokens after `anchors`. `hidden` holds the target's states before them."""
    own = config["dflash_config"]
    hidden_states = torch.cat([hidden[layer + 1] for layer in own["target_layer_ids"]], -1)
    context = _norm(config, _linear(weights, "fc", hidden_states), weights["hidden_norm.weight"])
    masks = k - 1 if anchor_drafts(config) else k
    x = table[torch.cat([anchors[:, None], torch.full((len(anchors), masks), own["mask_token_id"])], 1)]
    for layer in range(config["num_hidden_layers"]):
        prefix = f"layers.{layer}"
        x = x + _between_convolutions(
            weights,
            f"{prefix}.attention_conv",
            lambda z, layer=layer: _attention(config, weights, layer, context, z),
            _norm(config, x, weights[f"{prefix}.input_layernorm.weight"]),
        )
        x = x + _between_convolutions(
            weights,
            f"{prefix}.mlp_conv",
            lambda z, prefix=prefix: _mlp(weights, prefix, z),
            _norm(config, x, weights[f"{prefix}.post_attention_layernorm.weight"]),
        )
    return _norm(config, x, weights["norm.weight"])[:, -k:]


def _markov_bias(weights, h, previous, state):
    m = weights["markov_head.markov_w1.weight"][previous]
    if "markov_head.gate_proj.weight" in weights:
        m = torch.sigmoid(_linear(weights, "markov_head.gate_proj", torch.cat([h, m], -1))) * m
    if "markov_head.joint_proj.weight" in weights:
        state = torch.zeros_like(m) if state is None else state
        g, c, o = _linear(weights, "markov_head.joint_proj", torch.cat([state, m, h], -1)).chunk(3, -1)
        state, m = torch.sigmoid(g) * state + (1 - torch.sigmoid(g)) * torch.tanh(c), torch.tanh(o)
    return _linear(weights, "markov_head.markov_w2", m), state


def row_logits(config, weights, head, states, previous, *, all_tokens=False):
    """[B, k, the head's rows], given the token before each row. With `all_tokens`, none is ruled out."""
    logits, state = [], None
    top_k = config["dflash_config"].get("selector_top_k") or config.get("dspark_draft_topk")
    for h, before in zip(states.unbind(1), previous.unbind(1), strict=True):
        row = h @ weights.get("lm_head.weight", head).T
        if top_k and not all_tokens:
            row = row.masked_fill(row < row.topk(top_k).values[:, -1:], -torch.inf)
        if "markov_head.markov_w1.weight" in weights:
            bias, state = _markov_bias(weights, h, before, state)
            row = row + bias
        if "candidate_selector.successor_codebook" in weights:
            projected = _linear(weights, "candidate_selector.hidden_projection", h)
            query = weights["candidate_selector.predecessor_codebook"][before] * projected
            row = row + query @ weights["candidate_selector.successor_codebook"].T
        logits.append(row)
    return torch.stack(logits, 1)


def forced_logits(model, config, weights, hidden, tokens, anchor, k, **options):
    """Of the round whose anchor is `tokens[:, anchor]`, if every draft is the true token."""
    table = weights.get("embed_tokens.weight", model.get_input_embeddings().weight.detach())
    states = block_states(config, weights, table, [state[:, :anchor] for state in hidden], tokens[:, anchor], k)
    head = model.get_output_embeddings().weight.detach()
    return row_logits(config, weights, head, states, tokens[:, anchor : anchor + k], **options)


@torch.no_grad()
def rounds(model, config, weights, tokens, prompt_length, answer_length, k):
    """The drafts accepted in each round of greedy speculation. `tokens` runs k past the answer."""
    batch = torch.tensor([tokens])
    _, hidden = oracle.target_pass(model, batch)
    accepted, last = [], prompt_length
    while last < prompt_length + answer_length - 1:
        logits = forced_logits(model, config, weights, hidden, batch, last, k)[0]
        guesses = oracle.token_ids(weights, logits.shape[-1])[logits.argmax(-1)].tolist()
        are_right = [guess == token for guess, token in zip(guesses, tokens[last + 1 :], strict=False)]
        accepted.append([*are_right, False].index(False))
        last += accepted[-1] + 1
    return accepted
