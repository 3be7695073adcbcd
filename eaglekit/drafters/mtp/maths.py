"""The ways in which one MTP head can be run. Its files say nothing of them: its family and the engine settle them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Maths:
    """Slot t joins the target's state at t with the embedding of token t + 1. A decoder layer and a norm follow."""

    normed_input: bool = True  # the state comes after the target's final norm, not before
    state_first: bool = False  # in the concatenation
    zero_first: bool = False  # the embedding at position 0 is replaced by zeros
    last_norm: bool = True  # the head's last norm is applied
    normed_feedback: bool = True  # the next step is fed the state after that norm, not before
    per_step: bool = False  # step j runs module j over every slot; otherwise module 0 runs again on its own draft
    rereads_target: bool = False  # per step, each module reads the target's state, not the module before
    own_output: bool = False  # a module's own output layer is used, where it has one, not the target's
    rotates_halves: bool = False  # the layer is Llama's, so RoPE pairs halves though the family pairs neighbours
    shares_indices: bool = False  # with sparse attention, later steps attend to the keys that the first step chose
    attends_as_first_layer: bool = False  # with the window and RoPE of the target's first layer, not those of its own


@dataclass(frozen=True, slots=True, kw_only=True)
class AssistantMaths:
    """The same for Gemma 4's assistant."""

    suppresses_tokens: bool  # without clusters, it never drafts the `suppress_tokens` of its generation config
    lags: bool  # its queries lie one position before their slot
