"""Replace a target's norms, MLPs and attentions by forms with fewer kernels, each only if it computes the same.

No family is named here. Every module is run beside its fused form, on the host and in float32, with inputs from tiny to
huge so that a clamp or another epsilon shows. Small stand-ins take the place of its projections, so no weight is read.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from eaglekit.target.load.deferred import Deferred

_MAGNITUDES = (1e-3, 1.0, 1.0, 30.0, 1e4)  # of the probe's tokens
_ROUNDING = 1e-4  # as a share of a token's length
_STAND_IN_RANK = 4
_GATE_UP = ("gate_proj", "up_proj")
_QKV = ("q_proj", "k_proj", "v_proj")


def _fused_norm(module: Any, own_forward: Callable[..., Tensor], eps: float, *arguments: Any, **options: Any) -> Tensor:
    """An RMS norm that scales by its weight or, as Gemma's, by a `scale` in float32. A gated call stays its own."""
    if options or len(arguments) > 1:
        return own_forward(*arguments, **options)
    (inputs,) = arguments
    if module.scale is not None:
        return torch.rms_norm(inputs.float(), module.scale.shape, module.scale, eps).to(inputs.dtype)
    if inputs.dtype != module.weight.dtype:
        return own_forward(inputs)
    return torch.rms_norm(inputs, module.weight.shape, module.weight, eps)


def _fused_mlp(module: Any, inputs: Tensor) -> Tensor:
    gate, up = module.gate_up_proj(inputs).chunk(2, dim=-1)
    outputs: Tensor = module.down_proj(module.act_fn(gate).mul_(up))
    return outputs


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [T, heads, d], and the other two are [1, T, d]."""
    first, second = heads.chunk(2, dim=-1)
    first_sin, second_sin = sin.transpose(0, 1).chunk(2, dim=-1)
    rotated = heads * cos.transpose(0, 1)
    rotated_first, rotated_second = rotated.chunk(2, dim=-1)
    rotated_first.addcmul_(second, first_sin, value=-1)
    rotated_second.addcmul_(first, second_sin)
    return rotated.to(heads.dtype)  # OLMo rotates in float32


def _fused_attention(
    module: Any, options: Mapping[str, Any], hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
) -> tuple[Tensor, None]:
    """`options` are those that its own forward gives to the attention function."""
    heads = module.qkv_proj(hidden_states).view(hidden_states.shape[1], -1, module.head_dim)
    num_kv_heads = module.k_proj.out_features // module.head_dim
    sizes = (heads.shape[1] - 2 * num_kv_heads, num_kv_heads)
    positioned, values = heads.split((sum(sizes), num_kv_heads), dim=1)
    if "q_norm" in module._modules:
        queries, keys = positioned.split(sizes, dim=1)
        positioned = torch.cat([module.q_norm(queries), module.k_norm(keys)], dim=1)
    queries, keys = _rotated(positioned, *position_embeddings).split(sizes, dim=1)
    mixed = module.eaglekit_layer.attend(queries, keys, values, options)
    return module.o_proj(mixed.reshape(1, len(mixed), -1)), None


def _noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def _probe(size: int) -> Tensor:
    """[1, T, size]."""
    return _noise(1, len(_MAGNITUDES), size) * torch.tensor(_MAGNITUDES, device="cpu")[:, None]


def _agree(own: Callable[[], Tensor], ours: Callable[[], Tensor]) -> bool:
    with suppress(Exception):  # a module of another design may fail in any way
        expected, found = own(), ours()
        errors = (found - expected).norm(dim=-1)
        return expected.shape == found.shape and bool((errors <= _ROUNDING * expected.norm(dim=-1)).all())
    return False


def _modules(layers: Sequence[nn.Module]) -> list[Any]:
    """Those whose forward no other library has wrapped, and whose own parameters are at hand."""
    modules = [module for layer in layers for module in layer.modules() if "forward" not in vars(module)]
    return [module for module in modules if all(weight.is_cpu for weight in module.parameters(recurse=False))]


def _fuse_norm(module: Any) -> None:
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", 0.0)
    probe = _probe(len(module.weight))
    for scale in (None, 1 + module.weight.float()):
        trial = copy.copy(module)
        vars(trial).update(scale=scale, weight=module.weight.float())
        if _agree(partial(module, probe), partial(_fused_norm, trial, module.forward, eps, probe)):
            module.register_buffer("scale", scale, persistent=False)
            module.forward = partial(_fused_norm, module, module.forward, eps)
            return


def fuse_norms(layers: Sequence[nn.Module]) -> None:
    for module in _modules(layers):
        has_one_vector = [(name, weight.dim()) for name, weight in module.named_parameters()] == [("weight", 1)]
        if has_one_vector and not isinstance(module, nn.RMSNorm | nn.LayerNorm) and not hasattr(module, "scale"):
            _fuse_norm(module)


def _can_join(module: Any, joined: Sequence[str], *, beside: set[str]) -> bool:
    """Plain projections, with no adapter and no rounding of their inputs, in a module that holds nothing unknown."""
    children = dict(module.named_children())
    if not set(joined) <= children.keys() <= {*joined, *beside} or list(module.parameters(recurse=False)):
        return False
    parts = [children[name] for name in joined]
    are_plain = all(type(part) is nn.Linear and not part._forward_pre_hooks for part in parts)
    return are_plain and all(isinstance(part.weight, Deferred) for part in parts)


def _stand_in(projection: Any, seed: int) -> Callable[[Tensor], Tensor]:
    inward = _noise(projection.in_features, _STAND_IN_RANK, seed=seed) / projection.in_features**0.5
    outward = _noise(_STAND_IN_RANK, projection.out_features, seed=seed + 1)
    return lambda inputs: inputs @ inward @ outward


def _trial(module: Any, joined: Sequence[str], name: str) -> Any:
    """A copy with stand-ins for its projections, and under `name` one for those that are to be joined."""
    trial = copy.copy(module)
    trial._modules = dict(module._modules)
    for seed, (child, projection) in enumerate(module.named_children()):
        if child.endswith("_proj"):
            stand_in = trial._modules[child] = nn.Module()
            vars(stand_in).update(forward=_stand_in(projection, 2 * seed + 1), out_features=projection.out_features)
    parts = [trial._modules[child] for child in joined]
    setattr(trial, name, lambda inputs: torch.cat([part(inputs) for part in parts], dim=-1))
    return trial


def _apart(part: nn.Linear, whole: nn.Linear, rows: slice, inputs: Tensor) -> Tensor:
    """A projection that was joined. It reads its own file again, unless an accelerator holds the whole."""
    if isinstance(whole.weight, Deferred):
        return nn.functional.linear(inputs, part.weight, part.bias)
    return nn.functional.linear(inputs, whole.weight[rows], None if part.bias is None else whole.bias[rows])


def _join(module: Any, joined: Sequence[str], name: str) -> None:
    """The parts stay readable as attributes, but are no longer submodules, so their weights are never loaded."""
    parts = [module._modules.pop(child) for child in joined]
    vars(module).update(zip(joined, parts, strict=True))
    whole = nn.Linear(parts[0].in_features, sum(part.out_features for part in parts), bias=False, device="meta")
    whole.weight = nn.Parameter(torch.cat([part.weight for part in parts]), requires_grad=False)
    if any(part.bias is not None for part in parts):
        zeros = partial(torch.zeros, dtype=whole.weight.dtype, device="cpu")
        biases = [zeros(part.out_features) if part.bias is None else part.bias for part in parts]
        whole.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
    module.add_module(name, whole)
    for part, end in zip(parts, accumulate(part.out_features for part in parts), strict=True):
        part.forward = partial(_apart, part, whole, slice(end - part.out_features, end))


def _takes_one_argument(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def fuse_mlps(layers: Sequence[nn.Module]) -> None:
    for module in _modules(layers):
        if _can_join(module, _GATE_UP, beside={"down_proj", "act_fn"}) and _takes_one_argument(module):
            trial, probe = _trial(module, _GATE_UP, "gate_up_proj"), _probe(module.gate_proj.in_features)
            if _agree(partial(trial.forward, probe), partial(_fused_mlp, trial, probe)):
                _join(module, _GATE_UP, "gate_up_proj")
                module.forward = partial(_fused_mlp, module)


class _AttentionProbe:
    """In place of attention. Its result depends on every query, key and value, and it keeps the layer's options."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: Mapping[str, Any]) -> Tensor:
        self.options.update(options)
        group = queries.shape[1] // keys.shape[1]
        return queries + (keys + values.flip(-1)).repeat_interleave(group, 1)


def _position_embeddings(text: Any) -> list[Any]:
    """Those that the language model hands each of its layers, which are skipped."""
    handed = []

    def skip(hidden_states: Tensor, *_: Any, position_embeddings: Any = None, **__: Any) -> Tensor:
        handed.append(position_embeddings)
        return hidden_states

    with ExitStack() as stack, suppress(Exception):  # a model of another design may fail in any way
        for layer in text.layers:
            layer.forward = skip
            stack.callback(vars(layer).pop, "forward")
        tokens = torch.arange(len(_MAGNITUDES), device="cpu")[None]
        text(input_ids=tokens, position_ids=7 * tokens + 3, use_cache=False)
    return handed


def _fuse_attention(module: Any, position_embeddings: Any) -> None:
    trial = _trial(module, _QKV, "qkv_proj")
    probe = trial.eaglekit_layer = _AttentionProbe()
    inputs = {"hidden_states": _probe(module.q_proj.in_features), "position_embeddings": position_embeddings}
    if _agree(
        lambda: trial.forward(**inputs, attention_mask=None)[0], lambda: _fused_attention(trial, {}, **inputs)[0]
    ):
        _join(module, _QKV, "qkv_proj")
        module.forward = partial(_fused_attention, module, probe.options)


def fuse_attentions(text: Any) -> None:
    """For a language model whose attention is patched, and switched to ours."""
    plain = {id(module) for module in _modules(text.layers)}
    beside = {"o_proj", "q_norm", "k_norm"}
    chosen = [id(layer) in plain and _can_join(layer.self_attn, _QKV, beside=beside) for layer in text.layers]
    if not any(chosen):
        return
    for layer, is_chosen, handed in zip(text.layers, chosen, _position_embeddings(text), strict=False):
        if is_chosen:
            _fuse_attention(layer.self_attn, handed)


@contextmanager
def unfused(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Each module runs its own forward again."""
    forms = (_fused_norm, _fused_mlp, _fused_attention)
    modules = (module for layer in layers for module in layer.modules())
    fused = {each: vars(each).pop("forward") for each in modules if getattr(each.forward, "func", None) in forms}
    try:
        yield
    finally:
        for module, forward in fused.items():
            module.forward = forward
