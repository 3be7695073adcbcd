"""One release of an engine, as its data files describe it. The fields here are those files' keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any, Literal

from eaglekit.drafters.methods import METHODS
from eaglekit.drafters.spec.drafter import Drafter

Version = tuple[int, ...]  # without trailing zeros: 0.11.0 is (0, 11)


class Fact(StrEnum):
    # One set for each of the engine's modules, as in `drafters.llama_eagle3`.
    DRAFTERS = "drafters"  # the architectures that it registers as drafters
    FIELDS = "fields"  # the config fields that it reads

    # Targets, by the architectures that they are registered under.
    TARGETS = "targets"  # every one; of any other, nothing is known
    WRAPPERS = "wrappers"  # those whose language model is chosen by its own config
    CAPTURABLE = "capturable"
    CAPTURABLE_FOR_BLOCKS = "capturable-for-blocks"  # where block drafters take their hidden states by other means
    CAPTURED_AFTER_LAST_LAYER = "captured-after-last-layer"
    SHARING = "sharing"  # a drafter can be given their embedding and head
    HEADLESS = "headless"  # they have no module `lm_head`, which is where vLLM looks for the head to share
    PIPELINED = "pipelined"
    CAPTURED_ACROSS_STAGES = "captured-across-stages"  # of a pipeline
    EMBEDDING_ON_LAST_STAGE = "embedding-on-last-stage"  # kept there for the drafter
    UNSHIFTED_AT_DEPTH = "unshifted-at-depth"  # ids are taken to count inputs if the last is the target's depth
    SHIFTED_ONLY_FROM_ONE = "shifted-only-from-one"  # or unless the first is 1
    NEWER_RUNNER = "newer-runner"  # chosen for them by name
    OWN_IMAGE_TOKEN = "own-image-token"  # the older runner knows what they call their image token

    CAPTURABLE_MODEL_TYPES = "capturable-model-types"  # if there are any, a target's type must contain one
    MODEL_TYPES = "model-types"  # configs that it reads beside those of transformers
    AUX_LAYER_FIELDS = "aux-layer-fields"
    OLDER_AUX_LAYER_FIELDS = "older-aux-layer-fields"  # of the older runner
    SPECULATORS_FIELDS = "speculators-fields"  # what it takes from the top level of that layout
    YARN_FIELDS = "yarn-fields"


class Fault(StrEnum):
    """Behaviour that needs code in a reader. An engine's faults.toml says what each is, and which releases have it."""

    ALWAYS_CAPTURES = "always-captures"
    ALWAYS_SAMPLES_DRAFTS = "always-samples-drafts"
    ALWAYS_SHARES_HEAD = "always-shares-head"
    ASSERTS_VOCAB_SIZE = "asserts-vocab-size"
    BUILDS_NARROW_EMBEDDING = "builds-narrow-embedding"
    COUNTS_ONLY_VALID_DRAFTS = "counts-only-valid-drafts"
    DRAFTS_AT_START = "drafts-at-start"
    DROPS_MIN_P_AND_BIAS = "drops-min-p-and-bias"
    EARLIEST_MATCH = "earliest-match"
    EQUAL_CACHE_PAGES = "equal-cache-pages"
    FORCES_CAUSAL_BLOCKS = "forces-causal-blocks"
    GUESSES_METHOD = "guesses-method"
    GUESSES_MISTRAL_FORMAT = "guesses-mistral-format"
    IGNORES_SPECULATORS_ANCHOR = "ignores-speculators-anchor"
    IGNORES_STORED_EMBEDDING = "ignores-stored-embedding"
    IGNORES_TOKENIZERS = "ignores-tokenizers"
    INDEXES_LAYER_TYPES = "indexes-layer-types"
    KEEPS_BFLOAT16 = "keeps-bfloat16"
    LONG_FACTORS_THROUGHOUT = "long-factors-throughout"
    LOOSE_PENALTIES = "loose-penalties"
    LOWERS_CONTEXT = "lowers-context"
    MAPS_EXCLUSIONS = "maps-exclusions"
    MERGES_ROPE_FIELDS = "merges-rope-fields"
    MISSES_LAST_LAYER = "misses-last-layer"
    MTP_ADDS_ITS_FILE = "mtp-adds-its-file"
    MTP_FORWARDS_ROPE = "mtp-forwards-rope"
    MTP_MATCHES_SUBSTRINGS = "mtp-matches-substrings"
    MTP_MISSES_MATRICES = "mtp-misses-matrices"
    MTP_NEEDS_COUNT = "mtp-needs-count"
    MTP_PLAIN_IF_EXCLUDED = "mtp-plain-if-excluded"
    MTP_READS_ONE_LIST = "mtp-reads-one-list"
    NEEDS_DENSE_LLAMA4 = "needs-dense-llama4"
    NEEDS_IMAGE_TOKEN_INDEX = "needs-image-token-index"
    NEEDS_MISTRAL_IN_PATH = "needs-mistral-in-path"
    NEEDS_NEWER_RUNNER = "needs-newer-runner"
    NEWER_RUNNER_FOR_MIXED_WINDOWS = "newer-runner-for-mixed-windows"
    NO_ADAPTER = "no-adapter"
    NO_DRAFTS_UNDER_PENALTIES = "no-drafts-under-penalties"
    NO_DRAFT_MODELS = "no-draft-models"
    NO_DRAFT_QUANTIZATION_OPTION = "no-draft-quantization-option"
    NO_MAP_FOR_FULL_VOCABULARY = "no-map-for-full-vocabulary"
    NO_PIPELINE = "no-pipeline"
    NO_WINDOW = "no-window"
    OLDER_RUNNER_ALWAYS = "older-runner-always"
    OLDER_RUNNER_FOR_EXPERTS = "older-runner-for-experts"
    OLDER_RUNNER_IF_QUANTIZED = "older-runner-if-quantized"
    OLDER_RUNNER_UNLESS_LISTED = "older-runner-unless-listed"
    ONE_CACHE_DTYPE = "one-cache-dtype"
    ONE_CACHE_GROUP = "one-cache-group"
    ONE_K_FOR_EVERY_LOAD = "one-k-for-every-load"
    ONE_LAYER = "one-layer"
    ONLY_LIKELIEST_DRAFTS = "only-likeliest-drafts"
    OVERRIDES_REACH_DRAFTER = "overrides-reach-drafter"
    OVERRUNS_CONTEXT = "overruns-context"
    READS_MUSE_AS_QWEN3 = "reads-muse-as-qwen3"
    PLANS_WITH_TARGETS_HEADS = "plans-with-targets-heads"
    RAISES_CONTEXT = "raises-context"
    REFUSES_ANCHOR_ROW = "refuses-anchor-row"
    REFUSES_MIN_P_AND_BIAS = "refuses-min-p-and-bias"
    SCALES_GEMMA_EMBEDDING = "scales-gemma-embedding"
    SHARES_BY_SHAPE = "shares-by-shape"
    SHARES_FIRST_KEY_NORM = "shares-first-key-norm"
    SHARES_LATENT_SCALE = "shares-latent-scale"
    SHIFTS_MUSE_IDS = "shifts-muse-ids"
    SKIPS_FIRST_TOKEN = "skips-first-token"
    SLICES_QKV_WEIGHT = "slices-qkv-weight"
    STOPS_DRAFTING_AT_CONTEXT = "stops-drafting-at-context"
    STRETCHES_DYNAMIC_ROPE = "stretches-dynamic-rope"
    TAKES_BLOCK_INPUTS = "takes-block-inputs"
    TAKES_MUSE_INPUTS = "takes-muse-inputs"
    WAITS_FOR_EACH_STEP = "waits-for-each-step"
    ZEROES_BIASES = "zeroes-biases"


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Lists in a data file may hold shell patterns, such as `*` for every name."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True, slots=True, kw_only=True)
class KnownFault:
    what: str
    link: str
    since: Version = ()
    until: Version | None = None  # the first release without it

    # One that needs code has a name. It may strike only some methods, or one of vLLM's two model runners.
    name: Fault | None = None
    methods: tuple[str, ...] = ("*",)  # an MTP head's is `mtp-` and its family
    quantizations: tuple[str, ...] = ("*",)  # of the model that holds an MTP head
    runner: Literal["older", "newer"] | None = None

    # Any other changes keys of the release, or of its classes.
    release: Mapping[str, Any] = field(default_factory=dict)
    classes: Mapping[str, Any] = field(default_factory=dict)

    # A `file` and a `text` that it holds in just the releases with the fault, or just those without.
    # `tools.engine_facts` holds the range to that.
    sign: Mapping[str, str] | None = None
    mended_by: Mapping[str, str] | None = None

    def covers(self, version: Version) -> bool:
        return self.since <= version and (self.until is None or version < self.until)


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantizable:
    """A drafter's linear modules, under their names at run time."""

    owner: Literal["drafter", "target"] = "drafter"  # whose quantization config applies to them
    layer_prefix: str  # may hold {layer}, or {after_target} to count on from the target's layers
    has_layers: bool = True  # if not, it builds them plain
    in_layers: tuple[str, ...] = ()  # those of each layer, beside attention and the MLP
    bare: tuple[str, ...] = ()  # modules that are named without their parent
    mlp: str = "mlp"
    others: Mapping[str, str] = field(default_factory=dict)  # the weight of each module outside the layers
    unless: tuple[str, ...] = ()  # with one of these fields on, it builds the drafter otherwise

    @property
    def follows_target_layers(self) -> bool:
        """Whether a list in the target's config can tell them from the target's own."""
        return "{after_target}" in self.layer_prefix


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockFields:
    """Where a class of block drafters looks for each option. The first field that the config states decides."""

    anchor: tuple[str, ...] = ()  # true if the anchor's row drafts
    bonus_anchor: tuple[str, ...] = ()  # true if it does not
    causal: tuple[str, ...] = ()  # without one, the sliding layers are
    half_split: tuple[str, ...] = ()  # false for RoPE on adjacent pairs
    mask_token: tuple[str, ...] = ()
    draft_top_k: tuple[str, ...] = ()
    takes_use_swa: bool = False  # a window for all layers, though none is marked as sliding
    open_windows_need_use_swa: bool = False  # any other window makes its layer causal
    keeps_embedding: bool = True
    takes_mask_file: bool = False
    is_strict_with_mask_file: bool = False  # it must lie in a local folder, and name its token
    markov_heads: tuple[str, ...] = ()  # the types that it has; with one, it builds that whatever the config says
    needs_markov_head: bool = False
    own_head_field: str = ""  # one that makes SGLang keep the drafter's head


@dataclass(frozen=True, slots=True, kw_only=True)
class DrafterClass:
    """One of the engine's model classes. A field of the config is named by its path, as in `eagle_config.layer_ids`."""

    method: str
    module: str | None = None  # the engine's file for it; that file's facts then settle the next three
    architectures: tuple[str, ...] = ()  # the names that it is registered under
    # Where it looks for each option. The first entry that the config states decides; `a | b` is on if either is.
    reads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    num_aux_layers: tuple[str, ...] = ()  # fields that size fc, by their value or their length
    layer_reads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the same, in a layer that it inherits
    is_written: bool = True  # whether `convert` may choose it
    stands_for: str | None = None  # the method's own name, which `convert` replaces with its first architecture
    chosen_when: Mapping[str, bool] = field(default_factory=dict)  # among several classes for one method
    required_fields: tuple[str, ...] = ()
    takes_null_width: bool = False  # or else `target_hidden_size: null` stops it
    always: Mapping[str, bool] = field(default_factory=dict)  # options that it builds whatever the config says
    reads_patterns: bool = False  # windows, or the method's own patterns of attention
    max_layers: int | None = None  # it builds no more, whatever the config says
    aux_layers: Mapping[str, int] = field(default_factory=dict)  # fields in order, each with what it adds to their ids
    older_aux_layers: Mapping[str, int] = field(default_factory=dict)  # the same, for vLLM's older model runner
    aux_switch: str | None = None  # the field that, when false, makes it read the final state
    renames: Mapping[str, str] = field(default_factory=dict)  # regular expressions on the tensors' names, in order
    skips: tuple[str, ...] = ()  # regular expressions for tensors that it ignores; any other unknown one stops it
    needs_every_weight: bool = False  # a missing tensor stops it
    later_norm: str = "input_layernorm"  # the name of the norm before attention, after the first layer
    quantizable: Quantizable | None = None
    is_quantization_known: bool = True  # if not, `check` says so of a quantized drafter, and `convert` dequantizes it
    only_names: tuple[str, ...] = ("*",)  # of those that its module registers, where that has several classes
    other_names: tuple[str, ...] = ()  # architectures that the engine rewrites to this class's
    model_types: tuple[str, ...] = ()  # that it loads beside transformers' own
    refused_model_types: tuple[str, ...] = ()
    block: BlockFields | None = None

    @property
    def kind(self) -> str:
        return METHODS[self.method].kind

    @property
    def all_reads(self) -> dict[str, tuple[str, ...]]:
        return {**self.layer_reads, **self.reads}

    def ignores(self, tensor: str) -> bool:
        return any(re.search(skip, tensor) for skip in self.skips)

    def can_build(self, option: str) -> bool:
        return option in self.all_reads or self.always.get(option, False)

    @property
    def forced_biases(self) -> set[str]:
        return {option for option, is_on in self.always.items() if is_on and option.endswith("_bias")}

    def _fields_of(self, option: str) -> set[str]:
        return {path.strip() for entry in self.all_reads.get(option, ()) for path in entry.split("|")}

    def switched_with(self, option: str) -> set[str]:
        """The other options that it reads from the same field."""
        others = self.all_reads.keys() - {option}
        return {other for other in others if self._fields_of(other) & self._fields_of(option)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Release:
    engine: str
    label: str = ""  # its version as its name spells it
    version: Version = ()
    runner: Literal["gpu", "cpu"] | None = None  # the device, where that decides between two model runners
    container: Literal["safetensors", "gguf"] = "safetensors"
    transformers: int = 5  # the major version that parses configs for it
    multimodal_rope: bool = True
    takes_adapter: bool = True  # whether its launch command can name one
    samples_drafts: bool = False  # whether its launch command can ask for that
    cache_dtypes: tuple[str, ...] = ()  # those that round, and that its launch command can name
    loads_quantized: tuple[str, ...] = ()  # the methods of quantization that a drafter's weights may use
    quantized_targets: tuple[str, ...] = ("*",)  # those, of the ones that eaglekit knows, that a target's may use
    lacks_methods: tuple[str, ...] = ()  # of any other that has no class here, nothing is known
    image_token_field: str | None = None  # what it calls the image token in a target's config
    speculators_types: tuple[str, ...] = ()  # those that it translates
    speculators_layers: Mapping[str, str] = field(default_factory=dict)  # the class for each inner `model_type`
    classes: tuple[DrafterClass, ...]
    facts: Mapping[str, frozenset[str]] = field(default_factory=dict)
    faults: tuple[KnownFault, ...] = ()  # those that it has

    @property
    def number(self) -> str:
        """Its name without the runner."""
        return f"{self.engine}@{self.label}" if self.label else self.engine

    @property
    def name(self) -> str:
        return f"{self.number}+{self.runner}" if self.runner else self.number

    def fact(self, name: Fact) -> frozenset[str]:
        return self.facts.get(name, frozenset())

    def classes_of(self, kind: str) -> list[DrafterClass]:
        return [each for each in self.classes if each.kind == kind]

    def class_for(self, drafter: Drafter) -> DrafterClass | None:
        """The one that would serve the drafter once it is converted."""
        options = drafter.options.items()
        written = [each for each in self.classes if each.is_written and each.method == drafter.method.name]
        fitting = [each for each in written if each.chosen_when.items() <= options]
        return max(fitting, key=lambda each: len(each.chosen_when), default=None)
