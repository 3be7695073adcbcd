"""What a conversion must change in the target. The changes go into an overlay, never into the target's own files."""

import copy
from dataclasses import dataclass, field, replace

from eaglekit.files.fields import Fields
from eaglekit.files.quantized import Quantization
from eaglekit.files.tensors import Tensor
from eaglekit.files.text import Json
from eaglekit.spec.target import Target, describe_target, overridden


@dataclass(slots=True)
class TargetChanges:
    fields: Json = field(default_factory=dict)  # of config.json's top level
    text_fields: Json = field(default_factory=dict)  # of the language model's config
    overrides: Json = field(default_factory=dict)  # as --hf-overrides gives them
    quantization: Quantization | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.fields or self.text_fields or self.overrides or self.quantization or self.tensors)

    def changed_config(self, config: Json) -> Json:
        config = copy.deepcopy(overridden(config, self.overrides)) | self.fields
        text = config.get("text_config") or config
        text |= self.text_fields
        if self.quantization and self.quantization.config:
            home = config if "quantization_config" in config else text
            home["quantization_config"] = self.quantization.config
        return config

    def changed_target(self, target: Target) -> Target:
        quantization = self.quantization or target.quantization
        config = Fields(self.changed_config(dict(target.config.values)), target.config.name)
        modelopt = quantization.modelopt if quantization else None
        changed = describe_target(target.name, config, target.tensors, modelopt=modelopt, source=target.source)
        return replace(
            changed,
            adapter=target.adapter,
            bare=target.bare,
            idle_overrides=target.idle_overrides.union(self.overrides),
        )
