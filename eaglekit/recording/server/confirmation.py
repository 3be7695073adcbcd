"""Does a server run this target, and save the layers that are wanted? Its served name must say so."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eaglekit.drafters.spec.target import Target
from eaglekit.engines.vllm.launch import saved_layer_ids
from eaglekit.findings import Code, listing
from eaglekit.io.fields import Fields
from eaglekit.io.formats.torch import read_torch
from eaglekit.io.tensors import NAMES
from eaglekit.recording.server.bodies import vllm_body
from eaglekit.recording.server.connection import names_target
from eaglekit.recording.server.hidden_states import HiddenStateServer
from eaglekit.recording.server.lm_head import LmHead
from eaglekit.sampling import Sampling
from eaglekit.target.encode.encoder import Encoder

_PROBE = "the river rose 12 feet in 3 days, and why?"
_PROBE_TOKENS = 16
_LEAST_AGREEMENT = 0.7  # of the probe's tokens with the head's first choice; half precision decides some otherwise


@dataclass(frozen=True, slots=True)
class Confirmed:
    layer_ids: tuple[int, ...]  # that it saves
    dtype: str


def is_named_like(model: Fields, target: Target) -> bool:
    """Its id is only what requests call it."""
    return names_target(model.text("root") or model.text("id") or "", target)


@dataclass(frozen=True, slots=True, kw_only=True)
class Confirmer:
    server: HiddenStateServer
    models: Sequence[Fields]  # those that it lists
    target: Target
    encoder: Encoder
    lm_head: LmHead

    def _other_model(self, why: str) -> Exception:
        return self.server.refusal(f"runs another model than {self.target.name}: {why}")

    def _other_layers(self, found: object, wanted: Sequence[int]) -> Exception:
        return self.server.refusal(f"saves other layers: {found}, not {listing(wanted, 12)}")

    def _probe_tokens(self) -> list[int]:
        ours: list[int] = self.encoder.tokenizer(_PROBE, add_special_tokens=False)["input_ids"]
        body = {"model": self.server.model, "prompt": _PROBE, "add_special_tokens": False}
        theirs = self.server.connection.json("/tokenize", body, optional=True).integers("tokens")
        if theirs and list(theirs) != ours:
            raise self._other_model("its tokenizer differs")
        return ours

    def _check_head(self, last_layer_output: Tensor, output: Sequence[int]) -> None:
        choices = self.lm_head.logits(self.lm_head.final_states(last_layer_output[-len(output) :])).argmax(-1)
        if (choices == torch.tensor(output)).float().mean() < _LEAST_AGREEMENT:
            raise self.server.refusal(
                f"runs another model than {self.target.name}, or does not save its last layer's output: "
                "its tokens do not follow from its last hidden states"
            )

    def confirm(self, needed: Sequence[int]) -> Confirmed:
        """`needed` is ascending. The server is meant to save those and the last layer's output; it may save more."""
        prompt, depth = self._probe_tokens(), self.target.num_layers
        sampling = vllm_body(Sampling(max_new_tokens=_PROBE_TOKENS, ignore_eos=True))
        with self.server.ask(prompt, sampling) as reply:
            states, dtype = read_torch(reply.states), NAMES[reply.states.dtype]
        _, count, size = states.shape
        if size != self.target.hidden_size or dtype not in ("float32", "float16", "bfloat16"):
            raise self._other_model(f"its hidden states are {size} wide, in {dtype}")
        if not any(is_named_like(model, self.target) for model in self.models):
            names = listing(model.text("root") or model.text("id") for model in self.models)
            raise self._other_model(f"it serves {names}")

        saved = saved_layer_ids(model.text("id") or "" for model in self.models)
        if not saved:
            raise self.server.refusal("does not say which layers it saves", Code.SERVER_UNCONFIRMED)
        if len(saved) != count:
            raise self._other_layers(f"{count} of them", needed)
        if not set(needed) <= set(saved):
            raise self._other_layers(listing(saved, 12), needed)
        if saved[-1] == depth and not self.target.adapter:
            self._check_head(states[:, -1], reply.output)
        return Confirmed(saved, dtype)
