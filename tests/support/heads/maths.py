"""The ways in which the oracle can run a head. The names are the package's, so a stored case fits both."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Maths:
    normed_input: bool = True
    state_first: bool = False
    zero_first: bool = False
    last_norm: bool = True
    normed_feedback: bool = True
    per_step: bool = False
    rereads_target: bool = False
    own_output: bool = False
    rotates_halves: bool = False
    shares_indices: bool = False
    attends_as_first_layer: bool = False
