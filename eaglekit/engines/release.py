"""One release of an engine, as its data file describes it. The fields here are the file's keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Literal

from eaglekit.methods import METHODS
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.target import Target


class Fault(StrEnum):
    """Behaviour that needs code in a reader. An engine's faults.toml says what each is, and which releases have it."""

    ALWAYS_SHARES_HEAD = "always-shares-head"
    ASSERTS_VOCAB_SIZE = "asserts-vocab-size"
    BUILDS_NARROW_EMBEDDING = "builds-narrow-embedding"
    COUNTS_STAGE_LAYERS = "counts-stage-layers"
    EQUAL_CACHE_PAGES = "equal-cache-pages"
    GUESSES_METHOD = "guesses-method"
    IGNORES_STORED_EMBEDDING = "ignores-stored-embedding"
    INDEXES_LAYER_TYPES = "indexes-layer-types"
    LOWERS_CONTEXT = "lowers-context"
    NEEDS_DENSE_LLAMA4 = "needs-dense-llama4"
    NEEDS_IMAGE_TOKEN_INDEX = "needs-image-token-index"
    NO_MAP_FOR_FULL_VOCABULARY = "no-map-for-full-vocabulary"
    PIPELINE_DEMANDS_EMBEDDING = "pipeline-demands-embedding"
    PIPELINE_SHARES_NO_EMBEDDING = "pipeline-shares-no-embedding"
    SHARES_TABLES_BY_SHAPE = "shares-tables-by-shape"
    STOPS_DRAFTING_AT_CONTEXT = "stops-drafting-at-context"
    UNSHIFTED_TAPS_AT_DEPTH = "unshifted-taps-at-depth"
    UNSHIFTED_TAPS_UNLESS_FROM_ONE = "unshifted-taps-unless-from-one"


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Lists in a data file may hold shell patterns, such as `*` for every name."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True, slots=True, kw_only=True)
class KnownFault:
    name: Fault
    what: str
    since: tuple[int, ...] = ()
    until: tuple[int, ...] | None = None  # the first release without it
    runner: str | None = None
    methods: tuple[str, ...] = ("*",)
    families: tuple[str, ...] = ("*",)
    except_families: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantizable:
    """A drafter's linear modules, under their names at run time."""

    owner: Literal["drafter", "target"] = "drafter"  # whose quantization config applies to them
    layer_prefix: str  # may hold {layer}, or {after_target} to count on from the target's layers
    bare: tuple[str, ...] = ()  # modules that are named without their parent
    mlp: str = "mlp"
    others: Mapping[str, str] = field(default_factory=dict)  # the weight of each module outside the layers

    @property
    def follows_target_layers(self) -> bool:
        """Whether a list in the target's config can tell them from the target's own."""
        return "{after_target}" in self.layer_prefix


@dataclass(frozen=True, slots=True, kw_only=True)
class DrafterClass:
    """One of the engine's model classes. A field of the config is named by its path, as in `eagle_config.layer_ids`."""

    method: str
    architectures: tuple[str, ...] = ()  # the names that it is registered under
    stands_for: str | None = None  # the method's own name, which `convert` replaces with the first of those
    chosen_when: Mapping[str, bool] = field(default_factory=dict)  # among several classes for one method
    required_fields: tuple[str, ...] = ()
    always: Mapping[str, bool] = field(default_factory=dict)  # options that it builds whatever the config says
    # For each other option, where it looks. The first entry that the config states decides; `a | b` is on if either is.
    reads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    reads_patterns: bool = False  # windows, or the method's own patterns of attention
    max_layers: int | None = None  # it builds no more, whatever the config says
    taps: Mapping[str, int] = field(default_factory=dict)  # fields in order, each with what it adds to their ids
    tap_count: tuple[str, ...] = ()  # fields that size fc, by their value or their length
    untapped_by: str | None = None  # the field that, when false, makes it read the final state
    renames: Mapping[str, str] = field(default_factory=dict)  # regular expressions on the tensors' names, in order
    skips: tuple[str, ...] = ()  # regular expressions for tensors that it ignores; any other unknown one stops it
    later_norm: str = "input_layernorm"  # the name of the norm before attention, after the first layer
    quantizable: Quantizable | None = None

    @property
    def kind(self) -> str:
        return METHODS[self.method].kind

    def can_build(self, option: str) -> bool:
        return option in self.reads or self.always.get(option, False)

    @property
    def forced_biases(self) -> set[str]:
        return {option for option, is_on in self.always.items() if is_on and option.endswith("_bias")}

    def _fields_of(self, option: str) -> set[str]:
        return {path.strip() for entry in self.reads.get(option, ()) for path in entry.split("|")}

    def switched_with(self, option: str) -> set[str]:
        """The other options that it reads from the same field."""
        return {other for other in self.reads if other != option and self._fields_of(other) & self._fields_of(option)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Release:
    engine: str
    version: tuple[int, ...] = ()
    runner: str | None = None  # where one release has two model runners that read differently
    container: Literal["safetensors", "gguf"] = "safetensors"
    transformers: int = 5  # the major version that parses configs for it
    multimodal_rope: bool = True
    loads_quantized: tuple[str, ...] = ()  # the methods of quantization that a drafter's weights may use
    image_token_field: str | None = None  # what it calls the image token in a target's config
    speculators_layers: Mapping[str, str] = field(default_factory=dict)  # the class for each inner `model_type`
    # Target families, by `model_type`. Of one in neither list nothing is known.
    tappable: tuple[str, ...] = ("*",)
    untappable: tuple[str, ...] = ()
    taps_last_layer: tuple[str, ...] = ("*",)  # those whose last boundary it can take too
    classes: tuple[DrafterClass, ...]
    faults: tuple[KnownFault, ...] = ()  # its engine's, whether or not this release has them

    @property
    def number(self) -> str:
        """Its name without the runner."""
        if not self.version:
            return self.engine
        return f"{self.engine}@{'.'.join(map(str, self.version))}"

    @property
    def name(self) -> str:
        return f"{self.number}+{self.runner}" if self.runner else self.number

    def _covers(self, fault: KnownFault) -> bool:
        is_mended = fault.until is not None and self.version >= fault.until
        return fault.since <= self.version and not is_mended and fault.runner in (None, self.runner)

    def has(self, name: Fault, drafter: Drafter, target: Target) -> bool:
        """Whether the fault strikes this drafter and target."""
        families = {target.family, target.model_type}
        return any(
            fault.name is name
            and self._covers(fault)
            and matches(drafter.method.name, fault.methods)
            and any(matches(family, fault.families) for family in families)
            and not matches(target.family, fault.except_families)
            for fault in self.faults
        )

    def classes_of(self, kind: str) -> list[DrafterClass]:
        return [each for each in self.classes if each.kind == kind]

    def class_for(self, drafter: Drafter) -> DrafterClass | None:
        """The one that would serve the drafter once it is converted."""
        options = drafter.options.items()
        fitting = [c for c in self.classes if c.method == drafter.method.name and c.chosen_when.items() <= options]
        return max(fitting, key=lambda each: len(each.chosen_when), default=None)

    def last_boundary(self, target: Target) -> int:
        return target.num_layers if matches(target.model_type, self.taps_last_layer) else target.num_layers - 1
