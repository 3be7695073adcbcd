"""Plain PyTorch stand-ins for the CPU kernels that SGLang's EAGLE path calls. PyPI has no CPU build of them.

Only attention, fused norms and index bookkeeping are here.
Configs, models, loading, taps, drafting and counting are SGLang's.
"""

import ctypes

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from . import norms  # noqa: F401


def _attend(q, keys, values, slots, visible, scale, sinks=None):
    q, k, v = (x.transpose(0, 1)[None] for x in (q, keys[slots], values[slots]))
    if sinks is not None:  # one more key and value, of zeros, whose score is the sink
        k, v = (pad(x, (0, 0, 0, 1)) for x in (k, v))
        mask = torch.where(visible, 0, -torch.inf).expand(len(sinks), -1, -1)
        visible = torch.cat([mask, sinks.view(-1, 1, 1).expand(-1, len(visible), 1)], -1).to(q.dtype)
    return scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def _visible(new, total, window, causal=True):
    """`window` counts the query's own key; 0 is no window."""
    distance = torch.arange(total - new, total)[:, None] - torch.arange(total)
    return ((distance >= 0) | (not causal)) & (distance < (window or total))


def extend_attention_cpu(
    q,
    k,
    v,
    out,
    keys,
    values,
    k_scale,
    v_scale,
    table,
    requests,
    lengths,
    counts,
    starts,
    longest,
    scale,
    cap,
    cross,
    window,
    encoder_lengths,
    sinks,
    tree,
    causal,
):
    assert not cap
    for row, (request, total, new, start) in enumerate(
        zip(*(x.tolist() for x in (requests, lengths, counts, starts)), strict=False)
    ):
        visible, span = _visible(new, total, window, causal), slice(start, start + new)
        if tree is not None:
            visible[:, -new:] = tree[row * new * new : (row + 1) * new * new].view(new, new)
        if q.shape[-1] == keys.shape[-1]:
            out[span] = _attend(q[span], keys, values, table[request, :total].long(), visible, scale, sinks)
        else:  # a prompt under latent attention, whose keys come expanded
            assert new == total
            out[span] = _attend(q[span], k, v, span, visible, scale)


def decode_attention_cpu(
    q,
    keys,
    values,
    k_scale,
    v_scale,
    out,
    k,
    v,
    places,
    scratch,
    table,
    requests,
    lengths,
    scale,
    cap,
    cross,
    window,
    encoder_lengths,
    sinks,
):
    assert not cap
    if k is not None:  # Gemma 4's assistant has none of its own
        keys[places], values[places] = k.view(-1, *keys.shape[1:]), v.view(-1, *values.shape[1:])
    for row, (request, total) in enumerate(zip(requests.tolist(), lengths.tolist(), strict=False)):
        slots = table[request, :total].long()
        out[row : row + 1] = _attend(q[row : row + 1], keys, values, slots, _visible(1, total, window), scale, sinks)


torch.ops.sgl_kernel.extend_attention_cpu = extend_attention_cpu
torch.ops.sgl_kernel.decode_attention_cpu = decode_attention_cpu


def _spans(requests, starts, ends):
    done = 0
    for request, start, end in zip(requests.tolist(), starts.tolist(), ends.tolist(), strict=False):
        yield (request, slice(start, end)), slice(done, done + end - start)
        done += end - start


def assign_req_to_token_pool_cpu(requests, table, starts, ends, places, width):
    for there, here in _spans(requests, starts, ends):
        table[there] = places[here]


def assign_extend_cache_locs_cpu(requests, table, starts, ends, places, width):
    for there, here in _spans(requests, starts, ends):
        places[here] = table[there]


def assign_draft_cache_locs_contiguous_cpu(requests, table, lengths, places, width, topk, steps):
    assign_extend_cache_locs_cpu(requests, table, lengths, lengths + topk * steps, places, width)


def build_draft_decode_metadata_cpu(table, requests, lengths, topk, steps, width):
    rows = table[requests].repeat_interleave(topk, 0)
    for row, length in enumerate(lengths.repeat_interleave(topk).tolist()):
        own = length + row % topk * steps
        rows[row, length : length + steps] = rows[row, own : own + steps].clone()
    return rows


def build_tree_kernel_efficient_cpu(
    parent_list, chosen, lengths, mask, positions, index, child, sibling, topk, steps, nodes, mode
):
    assert int(mode) == 1 or topk == 1  # the layout of the mask, which a chain does not need
    for row, (picks, length) in enumerate(zip(chosen.tolist(), lengths.tolist(), strict=False)):
        parents = [0] + [pick // topk and 1 + picks.index(int(parent_list[row, pick // topk])) for pick in picks]
        sees = torch.eye(nodes, dtype=torch.bool)
        for node in range(1, nodes):
            sees[node] |= sees[parents[node]]
        for node in range(nodes - 1, 0, -1):
            sibling[row, node] = child[row, parents[node]]
            child[row, parents[node]] = node
        mask[row * nodes * nodes : (row + 1) * nodes * nodes] = sees.flatten()
        positions[row * nodes : (row + 1) * nodes] = length + sees.sum(1) - 1
        index[row] = row * nodes + torch.arange(nodes)


def verify_tree_greedy_cpu(
    predicts,
    accept_index,
    accept_token_num,
    candidates,
    retrive_index,
    retrive_next_token,
    retrive_next_sibling,
    target_predict,
):
    for row, wanted in enumerate(target_predict.view(candidates.shape).tolist()):
        node = 0
        for depth in range(accept_index.shape[1]):
            accept_index[row, depth], accept_token_num[row] = retrive_index[row, node], depth
            predicts[retrive_index[row, node]] = wanted[node]
            following = int(retrive_next_token[row, node])
            while following != -1 and candidates[row, following] != wanted[node]:
                following = int(retrive_next_sibling[row, following])
            if (node := following) == -1:
                break


def fill_bonus_tokens_cpu(tokens, lengths, bonus, stride):
    bonus.copy_(tokens.flatten()[torch.arange(len(lengths)) * stride + lengths - 1])


def fill_accept_out_cache_loc_cpu(index, places, out):
    kept = index[index >= 0]
    out[: len(kept)] = places[kept]


def copy_all_layer_kv_cache_cpu(pointers, strides, targets, sources):
    for base, size in zip(pointers.tolist(), strides.tolist(), strict=False):
        rows = [ctypes.string_at(base + source * size, size) for source in sources.tolist()]
        for target, row in zip(targets.tolist(), rows, strict=False):
            ctypes.memmove(base + target * size, row, size)


def rotate_input_ids_cpu(ids, starts, lengths, newest, places):
    for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=False)):
        ids[start : start + length - 1] = ids[start + 1 : start + length].clone()
        ids[start + length - 1 if places is None else places[row]] = newest.flatten()[row]
