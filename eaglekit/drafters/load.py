"""Fill a drafter's model with its weights, strictly: every parameter gets a tensor, and every tensor a parameter."""

from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from eaglekit.drafters.dflash.model import DFlashModel
from eaglekit.drafters.dflash2.model import DFlash2Model
from eaglekit.drafters.dspark.model import DSparkModel
from eaglekit.drafters.eagle1.model import Eagle1Model
from eaglekit.drafters.eagle3.model import Eagle3Model
from eaglekit.drafters.eagle3_mla.model import LatentEagle3Model
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.proposer import ProposerSpec
from eaglekit.drafters.spec.cost import drafter_cost
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.footprint import drafter_footprint
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.findings import Code, EaglekitError
from eaglekit.io import tensors as lazy
from eaglekit.io.formats.torch import to_torch
from eaglekit.nn.device import Placement
from eaglekit.nn.float16 import Float16
from eaglekit.nn.linear import PackedLinear, input_rounding

# By the method's name.
MODELS: dict[str, type[DraftModel]] = {
    "eagle": Eagle1Model,
    "llama4-eagle": Eagle1Model,
    "mistral-eagle": Eagle1Model,
    "eagle3": Eagle3Model,
    "mla-eagle3": LatentEagle3Model,
    "dflash": DFlashModel,
    "dflash2": DFlash2Model,
    "dspark": DSparkModel,
}


def _with_every_weight(drafter: Drafter, target: Target) -> dict[str, lazy.Tensor]:
    """The target shares its embedding and LM head. A norm that was switched on without a weight runs with ones, as in
    the engines."""
    weights = drafter.used_weights
    if EMBEDDING not in weights:
        weights[EMBEDDING] = target.require("embedding")
    if HEAD not in weights:
        weights[HEAD] = target.require("head")
        weights.pop(TOKEN_MAP, None)
    for weight in drafter.missing_weights():
        if weight.is_switched_norm:
            weights[weight.name] = lazy.filled(weight.shape, "F32", 1)
    return weights


class ModelLoader:
    """Brings each tensor to the device once, however many readings of a drafter use it.

    With `trainable`, a model keeps ordinary parameters with gradients. Otherwise its matrices are packed."""

    def __init__(self, target: Target, placement: Placement, *, trainable: bool = False) -> None:
        self.target = target
        self.placement = placement
        self.trainable = trainable
        self._tensors: WeakKeyDictionary[lazy.Tensor, Tensor] = WeakKeyDictionary()
        self._packed: WeakKeyDictionary[lazy.Tensor, tuple[lazy.Tensor | None, PackedLinear]] = WeakKeyDictionary()

    def _cast(self, name: str, tensor: lazy.Tensor) -> Tensor:
        loaded = to_torch(tensor).to(self.placement.device, self.placement.dtype)
        if not torch.stack(loaded.aminmax()).isfinite().all():
            message = f"{name} holds NaN or infinite values in {self.placement.dtype_name}."
            raise EaglekitError(Code.NOT_FINITE, message, "Take a sound checkpoint, or use --dtype float32.")
        return loaded

    def _as_stored(self, name: str, tensor: lazy.Tensor, *, is_own: bool) -> Tensor:
        """In its stored dtype, and on a CPU only mapped: few of an embedding's rows are ever used."""
        if is_own and not tensor.is_finite():
            raise EaglekitError(Code.NOT_FINITE, f"{name} holds NaN or infinite values.")
        return to_torch(tensor).to(self.placement.device)

    def _tensor(self, name: str, tensor: lazy.Tensor, drafter: Drafter) -> Tensor:
        if tensor in self._tensors and not self.trainable:
            return self._tensors[tensor]
        if name in (EMBEDDING, TOKEN_MAP):
            loaded = self._as_stored(name, tensor, is_own=name in drafter.weights)
        else:
            loaded = self._cast(name, tensor)
        self._tensors[tensor] = loaded
        return loaded

    def _pack(self, module: str, weight: lazy.Tensor, bias: lazy.Tensor | None) -> PackedLinear:
        if weight not in self._packed or self._packed[weight][0] is not bias:
            offset = self._cast(f"{module}.bias", bias) if bias else None
            self._packed[weight] = (bias, PackedLinear(self._cast(f"{module}.weight", weight), offset))
        return self._packed[weight][1]

    def _replace_linears(self, model: DraftModel, names: list[str], weights: dict[str, lazy.Tensor]) -> None:
        quantization = model.drafter.quantization
        for name in names:
            weight = weights[f"{name}.weight"]
            packed: nn.Module = self._pack(name, weight, weights.get(f"{name}.bias"))
            if rounding := input_rounding(name, weight, quantization):
                packed = nn.Sequential(rounding, packed)
            model.set_submodule(name, packed)

    def load(self, drafter: Drafter) -> DraftModel:
        spec = proposer_spec(drafter, self.target)
        drafter = drafter.with_embedding_for(self.target).with_mask_in_embedding(self.target)
        drafter = drafter.with_own_rows_for(self.target)
        if drafter.has_token_list:
            drafter = drafter.with_listed_head(self.target)
        model = MODELS[drafter.method.name](drafter, self.target)
        model.spec = spec
        model.dtype = self.placement.dtype
        weights = _with_every_weight(drafter, self.target)
        linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        to_pack = [] if self.trainable else linears

        state = {}
        for name, tensor in weights.items():
            if name.removesuffix(".weight") in to_pack:
                state[name] = torch.empty(tensor.shape, device="meta")  # holds its place until `_pack` fills it
            else:
                state[name] = self._tensor(name, tensor, drafter)
        model.requires_grad_(self.trainable)
        model.load_state_dict(state, strict=True, assign=True)
        self._replace_linears(model, to_pack, weights)
        return model.to(self.placement.device)


def _load(drafter: Drafter, target: Target, dtype: str | None, placement: Placement) -> DraftModel:
    model = ModelLoader(target, placement).load(drafter)
    if dtype == "float16":
        model.float16 = Float16(each for each in model.modules() if isinstance(each, PackedLinear | nn.RMSNorm))
    return model


def proposer_spec(drafter: Drafter, target: Target, dtype: str | None = None) -> ProposerSpec:
    is_causal = not any(pattern.bidirectional for pattern in drafter.attention.patterns)
    return ProposerSpec(
        load=partial(_load, drafter, target, dtype),
        dtype=dtype,
        layer_ids=drafter.needed_layer_ids(target),
        cost=drafter_cost(drafter),
        footprint=drafter_footprint(drafter, target),
        one_replay_gives_every_k=is_causal and drafter.method.one_replay_gives_every_k,
        trained_k=drafter.method.trained_k,
    )
