"""A checkpoint while it is being read as trained. Methods and blocks take their values from it, and it notes where
each value came from."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, Finding
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.tensors import Tensor
from eaglekit.nn.rope import DEFAULT_THETA

T = TypeVar("T")

# Where a value can come from, besides a field of the config.
FROM_DEFAULT = "the format's default"
FROM_TENSORS = "tensor shapes"
FROM_USER = "the user"


@dataclass(frozen=True, slots=True)
class Conventions:
    """Where one trainer means something else by the same fields and tensors."""

    method: str | None = None  # the method that its files hold, where the tensors cannot show it
    interleaves_rotation: bool = False  # its files pair neighbouring rows of q and k, whatever the method
    target_depth_field: str = "num_target_layers"
    anchor_is_in_doubt: bool = False  # when unstated, since it has meant both
    windows_start_at_anchor: bool = False  # for all of a block's rows
    rope_theta: float = DEFAULT_THETA  # when the config states none
    vocab_size: int | None = None  # when the config states none, and no target is given
    default_theta_under: tuple[str, ...] = ()  # scalings for which its code forgets the stated base
    applies_windows: bool = True
    fc_bias_field: str = "bias"
    nested_ids_first: bool = False  # which of two disagreeing lists of auxiliary layers was trained
    may_repeat_input_ids: bool = False  # its nested layer ids may be those of the top level again
    later_input_norm: str = "input_layernorm"  # what precedes attention in an EAGLE-3 layer after the first
    norm_output_is_final_norm: bool = False  # `norm_output` switches the norm before the head, not the fed-back state
    varies_norm_before_residual: bool = False  # so that leaving it unstated is a guess
    extra_norms: bool = False  # EAGLE-1 may hold norms that the original lacks
    feeds_back_final_norm: bool = False  # and its next step takes the state after the last of them
    skippable_norms: bool = False  # EAGLE-1 holds such norms, and skips them unless told otherwise


@dataclass
class Stored:
    config: Fields
    conventions: Conventions
    target: Target | None
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by canonical name
    stored_names: dict[str, str] = field(default_factory=dict)  # the name in the files, by canonical name
    dropped: dict[str, str] = field(default_factory=dict)  # the reason, by the name in the files
    sources: dict[str, str] = field(default_factory=dict)  # by the value's name in reports
    doubts: set[str] = field(default_factory=set)  # values that had to be guessed
    findings: list[Finding] = field(default_factory=list)

    def drop(self, name: str, reason: str) -> None:
        if self.tensors.pop(name, None):
            self.dropped[self.stored_names.pop(name, name)] = reason

    def rename(self, name: str, canonical: str) -> None:
        self.tensors[canonical] = self.tensors.pop(name)
        self.stored_names[canonical] = self.stored_names.pop(name)

    def axis(self, name: str, axis: int) -> int | None:
        """The length of one axis of a tensor, if it has one."""
        tensor = self.tensors.get(name)
        if tensor is None or len(tensor.shape) <= axis:
            return None
        return tensor.shape[axis] or None

    def choose(self, name: str, *, key: str, stated: T | None, seen: T | None = None, default: T | None = None) -> T:
        """What the config states under `key`, else what the tensors show, else the format's default."""
        for value, source in ((stated, f"config field {key}"), (seen, FROM_TENSORS), (default, FROM_DEFAULT)):
            if value is not None:
                self.sources[name] = source
                return value
        raise self.config.missing(key)

    def size(self, name: str, key: str, *, seen: int | None = None, default: int | None = None) -> int:
        return self.choose(name, key=key, stated=self.config.size(key), seen=seen, default=default)

    def flag(self, name: str) -> bool:
        """One that is off unless the config's field of the same name is on."""
        return self.choose(name, key=name, stated=self.config.flag(name), default=False)

    def switch(self, name: str, *, key: str, stated: bool | None, tensor: str) -> bool:
        """A flag that adds a tensor. A trainer saves none that it does not use, so the tensor outweighs the flag."""
        present = tensor in self.tensors
        if present and stated is False:
            message = f"{key} is false, but the checkpoint holds {self.stored_names[tensor]}, so it is read as true."
            self.findings.append(Finding(Code.CONFIG_CONTRADICTED, message, "warning", expected="true", found="false"))
        self.sources[name] = f"config field {key}" if stated or stated == present else FROM_TENSORS
        return present or bool(stated)

    def settle_aux_layers(self) -> None:
        """Something outweighs the config's lists of them, so it does not matter that those disagree."""
        self.doubts.discard("taps")
        self.findings = [
            each for each in self.findings if not (each.code is Code.CONFIG_CONTRADICTED and each.undecided)
        ]

    def has_bias(self, *modules: str) -> bool:
        return any(f"layers.0.{module}.bias" in self.tensors for module in modules)

    @cached_property
    def hidden_size(self) -> int:
        return self.size("width", "hidden_size", seen=self.axis("layers.0.post_attention_layernorm.weight", 0))

    @cached_property
    def num_layers(self) -> int:
        """Counted from the tensors, up to the first gap: configs often hold the target's count."""
        matches = (re.match(r"layers\.(\d{1,4})\.", name, re.ASCII) for name in self.tensors)
        indices = {int(match[1]) for match in matches if match}
        count = 0
        while count in indices and count < limits.LAYERS:
            count += 1
        return max(1, count)
