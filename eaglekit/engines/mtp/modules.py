"""A head's linear modules, under the names that one release gives them at run time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from eaglekit.drafters.mtp.gaps import module_of, weighted_modules
from eaglekit.drafters.mtp.head import Head
from eaglekit.engines.mtp.facts import ClassFacts, Scope, class_facts
from eaglekit.engines.releases.release import Fault, Release, matches
from eaglekit.engines.shared.quantization import Module

UNNAMED = "(unnamed)"  # the config is asked about it without a name, so no list can exempt it
STACKED_EXPERTS = re.compile(r"\.experts\.(gate_up|up|down)_proj$")
_NO_MATRIX = re.compile(r"norm|embed|\.emb\.|conv")
_FIRST = re.compile(r"\b(layers|mtp|mtp_layers|mtp_block|mtp_linear_proj)\.0\b")


def renumbered(name: str, module: int) -> str:
    """A name in the first of a head's modules, as it is in another."""
    return _FIRST.sub(rf"\1.{module}", name)


@dataclass(frozen=True)
class ServedHead:
    """One head before one release, whose class for it is known."""

    head: Head
    release: Release
    facts: tuple[ClassFacts, ...]  # for each of its modules

    def has(self, name: Fault) -> bool:
        quantization = self.head.model.quantization
        return any(
            matches(self.head.method, fault.methods)
            and matches(quantization.method if quantization else "", fault.quantizations)
            for fault in self.release.faults
            if fault.name is name
        )

    @property
    def kind(self) -> str:
        """Of the model's quantization, as the facts name it. Empty if there is none, or its form is not known."""
        quantization = self.head.model.quantization
        if not quantization or (quantization.unknown_format and quantization.method != "quark"):
            return ""
        return "nvfp4" if "NVFP4" in quantization.algorithm else quantization.method

    @property
    def scope(self) -> Scope | None:
        return self.facts[0].scopes.get(self.kind)

    def prefixes(self, module: int) -> list[str]:
        """Those under which it loads that module's tensors."""
        return [renumbered(prefix, module) for prefix in self.facts[module].prefixes]

    @property
    def overlooked_homes(self) -> list[str]:
        return [home for index in range(len(self.facts)) if (home := self.head.home(index)) not in self.prefixes(index)]

    @property
    def loads_stacked_experts(self) -> bool:
        return any(map(STACKED_EXPERTS.search, self.facts[0].names))

    def _matrices(self) -> Iterator[tuple[str, str, ClassFacts]]:
        """Each stored module that it could load, and its name at run time."""
        for index, facts in enumerate(self.facts):
            home = self.head.home(index)
            for matrix, name in facts.names.items():
                yield module_of(f"{home}{renumbered(matrix, index)}.weight"), renumbered(name, index), facts

    @property
    def unknown_matrices(self) -> list[str]:
        """Stored ones that its class was not seen to load."""
        known, parts = {stored for stored, _, _ in self._matrices()}, map(self.head.parts, range(len(self.facts)))
        starts = tuple(start for each in parts for start in (*each.layers, *each.projections))
        outputs = (".shared_head.head", ".head")  # it takes the target's
        held = (name for name in weighted_modules(self.head.tensors) if f"{name}.".startswith(starts))
        return [name for name in held if not (name in known or _NO_MATRIX.search(f"{name}.") or name.endswith(outputs))]

    @cached_property
    def linear_modules(self) -> list[Module]:
        """One for each stored module, which is its `weight`. It has no name if no config is asked about it."""
        modules = {}
        for stored, name, facts in self._matrices():
            leaf = name.rpartition(".")[2]
            shards = [name.removesuffix(leaf) + shard for shard in facts.shards.get(leaf, ())]
            if name and stored.endswith(".experts"):
                shards = [f"{name}.{shard}" for shard in facts.shards["experts"]]
            if stored in self.head.modules:
                modules[stored] = Module(name, stored, tuple(shards))
        return list(modules.values())


def served_head(release: Release, head: Head) -> ServedHead | None:
    """None if that release's class for it has not been built."""
    numbers = range(head.model.num_layers, head.model.num_layers + head.layer_count)
    facts = tuple(filter(None, (class_facts(release.engine, release.version, head.family_name, n) for n in numbers)))
    return ServedHead(head, release, facts) if facts else None
