"""The options of every command. The command line, the Python API and recipes all build these same records."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.text import Json
from eaglekit.sampling import RANGES

T = TypeVar("T")

DEFAULT_K = 3
DEFAULT_MAX_K = 5
MOST_K = 64
PROMPT_TOKENS, ANSWER_TOKENS = 150, 500  # the lengths that `estimate` assumes
BUILT_IN = "built-in"  # the name of the default prompts, in reports and traces
DATASET_PREFIX = "hf:"
MAP_CONVENTIONS = ("offsets", "absolute", "t2d")
CACHE_DTYPES = ("bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")  # those that can be measured
_OTHER_CACHES = re.compile(r"(nvfp4|mxfp8|fp4|int[48]|fp8_inc|fp8_per_token|turboquant|octave|ultraquant)\w*", re.ASCII)


def require(holds: object, message: str) -> None:
    if not holds:
        raise EaglekitError(Code.BAD_OPTION, message, "See `eaglekit COMMAND --help`.")


def _within(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    require(value is None or (low <= value <= high and value != math.inf), f"{name} must be {span}, not {value}.")


def parse_size(text: str) -> int:
    """Bytes from text such as 5GB or 512MiB."""
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower(), re.ASCII)
    if not size:
        raise EaglekitError(Code.BAD_OPTION, f"{text!r} is not a size.", "Write it as 500MB or 4GiB.")
    power = " kmgt".index(size[2] or " ")
    return round(float(size[1]) * math.pow(1024 if size[3] else 1000, power))


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and "--" not in name


class Strict:
    """Tells pydantic, which reads recipes, to refuse unknown keys."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "use_attribute_docstrings": True}


@dataclass(frozen=True, kw_only=True)
class Overrides(Strict):
    """How the drafter was trained, where its files do not say or say it wrongly."""

    layout: str | None = None
    """The layout to read it as."""
    config: Path | None = None
    """A config file to use in place of its own."""
    taps: tuple[int, ...] | None = None
    """The auxiliary layers that it reads; id n is the input of the target's layer n."""
    fc_order: tuple[int, ...] | None = None
    """For each of fc's inputs in the usual order, the block of columns that takes it."""
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    """As transformers spells it; `{rope_type: default}` for none."""
    norm_before_residual: bool | None = None
    norm_before_fc: bool | None = None
    fc_norm: bool | None = None
    norm_output: bool | None = None
    token_map: Literal["offsets", "absolute", "t2d"] | Path | None = None
    """What d2t holds; `t2d` to rebuild it from that; or a file that lists the target ids that it may draft."""
    embedding: Literal["own", "target"] | None = None
    head: Literal["own", "target"] | None = None
    sample_from_anchor: bool | None = None
    """Whether the first row of a block, the anchor's, drafts a token."""
    causal: bool | Literal["sliding"] | None = None
    """Whether a block's rows see only earlier ones; `sliding` if that holds just in layers with a window."""
    mask_token_id: int | None = None
    adjacent_pairs: bool | None = None
    """Whether RoPE turns neighbouring rows of q and k together, not each head's two halves."""

    def __post_init__(self) -> None:
        _within("mask_token_id", self.mask_token_id, 0)
        _within("rope_theta", self.rope_theta, 1, 1e30)
        require(self.taps is None or self.taps, "taps must name at least one layer.")

    @property
    def token_list(self) -> Path | None:
        if self.token_map is None or self.token_map in MAP_CONVENTIONS:
            return None
        return Path(self.token_map).expanduser()

    @property
    def files(self) -> tuple[Path | None, ...]:
        """Those that are read for these overrides."""
        return self.config, self.token_list


@dataclass(frozen=True, kw_only=True)
class Serving(Strict):
    """How the target is served."""

    hf_overrides: dict[str, Any] = field(default_factory=dict)
    """Changes to the target's config, as vLLM's --hf-overrides takes them."""
    pipeline_parallel: bool = False
    kv_cache_dtype: str | None = None
    """As vLLM spells it, such as fp8. By default, what the target's quantization config declares."""
    gpu: str | None = None
    """The server's, for the speed-up, such as h200. By default an H100."""
    tensor_parallel: int | None = None
    """The GPUs that share the target. By default, the fewest that hold it."""
    concurrency: int | None = None
    """The requests that run at once, for the speed-up that is ranked and gated. By default 1."""

    def __post_init__(self) -> None:
        _within("tensor_parallel", self.tensor_parallel, 1, 1024)
        _within("concurrency", self.concurrency, 1, 1 << 16)
        known = ", ".join(CACHE_DTYPES)
        is_known = self.kv_cache_dtype in (None, "auto", *CACHE_DTYPES) or _OTHER_CACHES.fullmatch(self.kv_cache_dtype)
        require(is_known, f"kv_cache_dtype must be an engine's, such as auto, {known}; not {self.kv_cache_dtype!r}.")


@dataclass(frozen=True, kw_only=True)
class Conversion(Strict):
    """What to write."""

    engines: tuple[str, ...] = ()
    """Every engine that must read the output; vllm when neither this nor a layout is given."""
    layout: Literal["speculators", "original"] | None = None
    kv_heads: int | Literal["target"] | None = None
    average_kv_heads: bool = False
    """Allow fewer kv heads by averaging, which is lossy."""
    ignore_list: bool = False
    embeddings: Literal["tie", "copy"] | None = None
    target_out: Path | None = None
    """Where to write an overlay of the target, when the target must change."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    max_shard_bytes: int | None = None

    def __post_init__(self) -> None:
        require(not isinstance(self.engines, str), "engines must be a list, such as ('vllm',).")
        _within("kv_heads", None if self.kv_heads == "target" else self.kv_heads, 1)
        _within("max_shard_bytes", self.max_shard_bytes, 1)
        require(self.kv_heads or not self.average_kv_heads, "Averaging kv heads needs --kv-heads.")


@dataclass(frozen=True, kw_only=True)
class Prompts(Strict):
    """What the target is asked."""

    file: str | Path | None = None
    """A text, JSON, CSV or Parquet file, or hf:DATASET[:CONFIG][:SPLIT]. By default, the built-in set."""
    limit: int | None = None
    system: str | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    """Passed to the chat template, such as `enable_thinking: false`."""
    all_turns: bool = False
    """Answer every user turn of a conversation."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the target's own template."""
    answers: Literal["generated", "logged"] | None = None
    """`logged` measures on the answers that the file holds. By default the target generates them."""
    skip_long_prompts: bool = False
    """Leave out and count the prompts that do not fit the target's context, instead of stopping."""

    def __post_init__(self) -> None:
        _within("limit", self.limit, 1)
        require(self.answers in (None, "generated", "logged"), "answers must be generated or logged.")

    @property
    def is_logged(self) -> bool:
        return self.answers == "logged"

    @property
    def local_file(self) -> Path | None:
        if self.file is None or str(self.file).startswith(DATASET_PREFIX):
            return None
        return Path(self.file)

    @property
    def is_piped(self) -> bool:
        return bool(self.local_file and not self.local_file.is_file())

    @property
    def files(self) -> tuple[Path | None, ...]:
        """Those that are read for these prompts."""
        return self.local_file, self.chat_template


@dataclass(frozen=True)
class Tree(Strict):
    """SGLang's settings. `tokens` includes the root, so a chain of k is (k, 1, k + 1)."""

    steps: int
    top_k: int
    tokens: int

    def __post_init__(self) -> None:
        _within("A tree's steps", self.steps, 1, 64)
        _within("A tree's top-k", self.top_k, 1, 64)
        _within("This tree's draft tokens", self.tokens, 2, 1 + self.top_k + (self.steps - 1) * self.top_k**2)


@dataclass(frozen=True, kw_only=True)
class Decoding(Strict):
    """How tokens are drafted and chosen. A sampling setting that is left unset is a given trace's or baseline's; or
    else the request's own, the target's generation config's, or its default."""

    k: int | None = None
    """Drafts in a round. By default a baseline's; or else a block drafter's own, or 3."""
    max_k: int | None = None
    """The longest chain to report and to record for; by default 5, or k if that is more."""
    tree: Tree | None = None
    max_new_tokens: int | None = None
    """The most for any request. By default its own length, or 128; logged answers are taken whole."""
    temperature: float | None = None
    """Default 0: greedy."""
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    generation_config: Literal["auto", "none"] = "auto"
    """`none` ignores the sampling defaults in the target's generation_config.json."""
    seed: int | None = None
    sample_drafts: bool = False
    """Sample drafts from the drafter's distribution instead of taking its argmax."""
    draft_cost: float | None = None
    """One draft step's cost as a share of a target pass, for the speed-up. By default it is estimated."""
    prompt_lookup_min: int | None = None
    """The fewest tokens that n-gram lookup must match; by default `prompt_lookup_max`, or 5."""
    prompt_lookup_max: int | None = None

    def __post_init__(self) -> None:
        _within("k", self.k, 1, MOST_K)
        _within("max_k", self.max_k, 1, MOST_K)
        for name, (low, high) in RANGES.items():
            _within(name, getattr(self, name), low, high)
        require(self.generation_config in ("auto", "none"), "generation_config must be auto or none.")
        _within("prompt_lookup_min", self.prompt_lookup_min, 1, MOST_K)
        _within("prompt_lookup_max", self.prompt_lookup_max, self.prompt_lookup_min or 1, MOST_K)
        _within("seed", self.seed, 0)
        _within("draft_cost", self.draft_cost, 0)
        require(not (self.tree and self.sample_drafts), "Trees are drafted by top-k, so their drafts are not sampled.")


@dataclass(frozen=True, kw_only=True)
class Runtime(Strict):
    """Where and how to compute."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    batch_size: int | None = None
    """The most requests at once; by default as many as free memory allows."""
    max_memory: dict[str, str] = field(default_factory=dict)
    """Limits by device, such as `{"0": 70GiB, cpu: 200GiB}`. What does not fit is read from its files as needed."""
    features: Literal["exact", "int8"] = "exact"
    """How a trace stores the hidden states. `int8` takes under a third of float32's room."""
    cache: bool = True
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        _within("batch_size", self.batch_size, 1)
        require(self.features in ("exact", "int8"), "features must be exact or int8.")


@dataclass(frozen=True, kw_only=True)
class Gates(Strict):
    """What a measurement must reach."""

    min_acceptance_length: float | None = None
    min_position_rates: tuple[float, ...] = ()
    """Floors on the share of rounds that accept the first draft, the second, and so on."""
    min_category_lengths: dict[str, float] = field(default_factory=dict)
    min_speedup: float | None = None
    """A floor on the estimated speed-up. It also lets `run` publish a drafter that pays at no load: 0 takes any."""
    baseline: Path | None = None
    """A stored JSON report to compare with, prompt by prompt."""
    tolerance: float = 0.03
    """The drop from the baseline's acceptance length that is allowed, as a share of it."""
    require_engine: bool = False
    """Both model runners of the chosen engine must serve the files, and a training run's best checkpoint too."""
    stop_early: bool = False
    """Draw the prompts in a shuffled order, and end once the floors and the baseline are decided."""
    precision: float | None = None
    """Draw them so, and end once the interval is within this share of the acceptance length."""

    def __post_init__(self) -> None:
        require(self.baseline is None or str(self.baseline).strip() not in ("", "."), "baseline is blank.")
        for floor in (self.min_acceptance_length, *self.min_category_lengths.values()):
            _within("A floor on acceptance length", floor, 0)
        for rate in self.min_position_rates:
            _within("A floor on a position's rate", rate, 0, 1)
        _within("min_speedup", self.min_speedup, 0)
        _within("tolerance", self.tolerance, 0, 1)
        _within("precision", self.precision, 0.0001, 0.5)

    @property
    def may_stop(self) -> bool:
        return self.stop_early or self.precision is not None


@dataclass(frozen=True, kw_only=True)
class Publishing(Strict):
    """What the model card says of the Hub. eaglekit itself uploads nothing."""

    repository: str | None = None
    """The Hub id that the output is to be uploaded to."""
    base_model: str | None = None
    """The target's Hub id, where the target is given as a folder."""

    def __post_init__(self) -> None:
        for name, value in (("repository", self.repository), ("base_model", self.base_model)):
            require(value is None or is_hub_id(value), f"{name} must be a Hub id such as owner/name, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Options(Strict):
    """All of a user's options. This one form carries them from a command or a recipe to wherever they are used."""

    overrides: Overrides = field(default_factory=Overrides)
    serving: Serving = field(default_factory=Serving)
    convert: Conversion = field(default_factory=Conversion)
    prompts: Prompts = field(default_factory=Prompts)
    decoding: Decoding = field(default_factory=Decoding)
    runtime: Runtime = field(default_factory=Runtime)
    gates: Gates = field(default_factory=Gates)
    as_trained: bool = False
    """Measure the drafter without asking whether an engine serves its files."""
    samples: bool = False
    """Put the text of some prompts and answers in the reports, also in those of the folder for the Hub."""

    def __post_init__(self) -> None:
        require(not (self.as_trained and self.gates.require_engine), "--as-trained and --require-engine disagree.")


def unused(message: str) -> Finding:
    return Finding(Code.OPTION_UNUSED, message, "warning")


def unused_in_measuring(options: Options) -> Iterator[Finding]:
    decoding, gates = options.decoding, options.gates
    if decoding.tree:
        if decoding.k not in (None, decoding.tree.steps):
            yield unused(f"k={decoding.k} is not used: the tree's steps set the depth.")
        if decoding.max_k:
            yield unused("max_k is not reported: a tree has no chains to compare.")
    if decoding.draft_cost is not None and (options.serving.gpu or options.serving.concurrency):
        yield unused("The GPU and the concurrency are not used: draft_cost takes the estimate's place.")
    if gates.tolerance != Gates.tolerance and not gates.baseline:
        yield unused("tolerance is not used: there is no baseline.")


def unused_in_converting(options: Options, *, only_gguf: bool, is_measured: bool) -> Iterator[Finding]:
    if only_gguf and options.convert.max_shard_bytes:
        yield unused("The shard size is not used: a GGUF drafter is one file.")
    if options.prompts != Prompts() and not (is_measured or options.convert.average_kv_heads):
        yield unused("The prompts are not used: convert measures only around --average-kv-heads.")


def changed_values(options: Any) -> Json:
    """An option record's values that are not its defaults."""
    defaults = asdict(type(options)())
    return {key: value for key, value in asdict(options).items() if value != defaults[key]}


def overlaid(base: T, top: T) -> T:
    """`base` with whatever `top` sets."""
    return replace(base, **{name: getattr(top, name) for name in changed_values(top)})  # type: ignore[type-var]
