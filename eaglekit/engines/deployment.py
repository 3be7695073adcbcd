"""One deployment: what is measured, what is judged, and what the launch command starts.

A command resolves it once, from its options and from whatever a trace, a baseline or the drafters have settled.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.catalogue import DEFAULT_ENGINE, Selection, releases_of, select_releases
from eaglekit.engines.model_refs import local
from eaglekit.engines.releases.faults import has_fault
from eaglekit.engines.releases.release import Fault, Release
from eaglekit.io.text import Json
from eaglekit.options import DEFAULT_K, DEFAULT_MAX_K, MOST_K, Options, Serving, Tree
from eaglekit.sampling import NEUTRAL, Sampling
from eaglekit.trace.identity import Settings, settings_for
from eaglekit.trace.records import Trace

ANY_TEMPLATE = "TEMPLATE.jinja"  # for the reader to put their own path to


@dataclass(frozen=True, slots=True)
class EngineChoice:
    """The releases and model runners that are asked."""

    named: Selection = field(default_factory=Selection)  # each must be fine; with none, one of the gating releases must
    measured: Collection[Release] = ()  # the worst of these readings is run; with none, the drafter as trained
    is_asking: bool = True


AS_TRAINED = EngineChoice(is_asking=False)


def choose_engines(names: Sequence[str], *, both_runners: bool = True) -> EngineChoice:
    """Of a release's two model runners the GPU's is measured, unless the name says otherwise."""
    named = select_releases(names)
    on_cpu = select_releases(name for name in names if "+" in name).releases
    measured = tuple(release for release in named.releases if release.runner != "cpu" or release in on_cpu)
    return EngineChoice(named if both_runners else replace(named, releases=measured), measured)


Schedule = tuple[tuple[int, int, int], ...]  # the first and last number of requests of each range, and its k; 0 is off


class Counting(Enum):
    """What an engine's counters make of drafts that a grammar rules out, or that a lookup did not find."""

    ALL = auto()  # every round counts k drafts
    VALID = auto()  # every round counts, with only the drafts that are checked
    NONEMPTY = auto()  # the same, but a round without any is left out


@dataclass(frozen=True, slots=True, kw_only=True)
class Inherited:
    """What a stored baseline settles, unless a flag says otherwise."""

    settings: Settings
    k: int | None = None
    sample_drafts: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Deployment:
    target: Target  # at its revision, with its adapter and its config's overrides
    engines: EngineChoice
    release: Release  # whose way of drawing and counting drafts is measured
    settings: Settings  # all that the answers depend on, such as the sampling
    samplings: frozenset[Sampling]  # of its requests, as far as they are known
    target_defaults: Json | None  # of its generation config; None if they are unknown, or are to be ignored
    is_measured: bool  # then the launch command starts the sampling that was measured
    k: int  # the most drafts that a round can accept, also in a tree
    tree: Tree | None
    max_k: int  # the longest chain to record for and to report
    schedule: Schedule = ()  # for an engine that can change k with the load
    sample_drafts: bool | None  # None leaves it to the release
    draft_cost: float | None
    dtype: str | None  # None leaves the choice to whoever runs the target
    chat_template: str | None  # a file, in place of the target's own
    serving: Serving  # as the user stated it, with a trace's overrides
    trust_remote_code: bool

    @property
    def pipeline_parallel(self) -> bool:
        return self.serving.pipeline_parallel

    @property
    def counting(self) -> Counting:
        """vLLM never schedules ahead on a CPU."""
        if self.release.runner == "cpu" or has_fault(Fault.WAITS_FOR_EACH_STEP, self.release, "*"):
            return Counting.NONEMPTY
        return Counting.VALID if has_fault(Fault.COUNTS_ONLY_VALID_DRAFTS, self.release, "*") else Counting.ALL

    @property
    def is_sampled(self) -> bool:
        return not all(each.greedy for each in self.samplings)

    @property
    def is_drawing(self) -> bool:
        """Whether any request's drafts are sampled."""
        return bool(self.sample_drafts) and self.is_sampled

    @property
    def has_latent_cache(self) -> bool:
        """Whether vLLM gives the target a cache that only sparse latent attention can read."""
        dtype = self.settings.kv_cache_dtype
        return dtype == "fp8_ds_mla" or (dtype == "fp8" and "index_topk" in self.target.text)

    @property
    def draft_cache_dtype(self) -> str | None:
        return None if self.has_latent_cache else self.settings.kv_cache_dtype

    @property
    def launch_cache_dtype(self) -> str | None:
        """None where the engines would choose it by themselves."""
        dtype = self.settings.kv_cache_dtype
        if dtype == self.target.cache_dtype:
            return None
        return dtype or ("float16" if (self.dtype or self.target.dtype) == "float16" else "bfloat16")

    def launch_sampling(self, *, takes_targets: bool = True) -> Json:
        """The defaults for requests that the launch command must state. Left alone, an engine samples at temperature 1,
        unless it takes the target's own defaults."""
        if not self.is_measured:
            return {}
        sampling, own = self.settings.sampling, self.target_defaults if takes_targets else None
        wanted = {name: getattr(sampling, name) for name in NEUTRAL}
        assumed = NEUTRAL | {"temperature": 1.0} | (own or {})
        differing = [name for name in NEUTRAL if wanted[name] != assumed[name]]
        basics = ["temperature", "top_p", "top_k"] if differing and not sampling.greedy else []
        return {name: wanted[name] for name in (*basics, *differing)}

    def schedule_for(self, release: Release, method: str) -> Schedule:
        return () if self.tree or has_fault(Fault.ONE_K_FOR_EVERY_LOAD, release, method) else self.schedule

    def drafting(self, method: str, release: Release | None = None) -> "Deployment":
        """With the way in which a release draws this method's drafts."""
        release = release or self.release
        by_default = self.is_sampled and has_fault(Fault.ALWAYS_SAMPLES_DRAFTS, release, method)
        sample_drafts = by_default if self.sample_drafts is None else self.sample_drafts
        return replace(self, release=release, sample_drafts=sample_drafts)

    @property
    def overrides(self) -> Json:
        """Those of the target's config that the launch command must carry."""
        given = self.settings.hf_overrides
        return {key: value for key, value in given.items() if key not in self.target.idle_overrides}

    @property
    def launch_dtype(self) -> str | None:
        """float32 is for measuring exactly. Engines' fast kernels do not take it."""
        return None if self.dtype == "float32" else self.dtype

    def with_tree(self, tree: Tree) -> "Deployment":
        return replace(self, tree=tree, k=tree.steps)


def trained_k(drafter: Drafter | Head) -> int | None:
    """vLLM takes no k between one multiple of a head's modules and the next."""
    if isinstance(drafter, Head):
        return drafter.layer_count if 1 < drafter.layer_count < DEFAULT_K else None
    return drafter.method.trained_k


def _default_k(drafters: Iterable[Drafter | Head], trace: Trace | None) -> int:
    """The one that all these drafters were trained for, as far as the trace was recorded."""
    trained = set(map(trained_k, drafters))
    shared = trained.pop() if len(trained) == 1 else None
    if not shared:
        return DEFAULT_K
    return min(shared, trace.max_k if trace else MOST_K, MOST_K)


def _leading_release(engines: EngineChoice) -> Release:
    """Of those that are named, vLLM comes first."""
    named = sorted(engines.measured or engines.named.releases, key=lambda release: release.engine != DEFAULT_ENGINE)
    return named[0] if named else releases_of(DEFAULT_ENGINE)[-1]


def resolve_deployment(
    options: Options,
    target: Target,
    drafters: Iterable[Drafter | Head] = (),
    *,
    engines: EngineChoice = AS_TRAINED,
    trace: Trace | None = None,
    baseline: Inherited | None = None,
    is_measured: bool = True,
) -> Deployment:
    """A `trace` has been checked against the options, so it supplies the settings that they leave out."""
    decoding, runtime = options.decoding, options.runtime
    stored_k = baseline.k if baseline else None
    k = decoding.tree.steps if decoding.tree else decoding.k or stored_k or _default_k(drafters, trace)
    release = _leading_release(engines)
    if not is_measured:
        options = replace(options, decoding=replace(decoding, generation_config="none"))
    if trace:
        settings = trace.identity.settings
    else:
        stored = baseline.settings if baseline else None
        settings = settings_for(options, target, as_sglang=release.engine == "sglang", stored=stored)
    takes_defaults = options.decoding.generation_config == "auto"
    template = options.prompts.chat_template or ANY_TEMPLATE  # a trace knows only that one was given
    return Deployment(
        target=target,
        engines=engines,
        release=release,
        settings=settings,
        samplings=trace.identity.samplings if trace else frozenset([settings.sampling]),
        target_defaults=target.sampling_defaults() if takes_defaults else None,
        is_measured=is_measured,
        k=k,
        tree=decoding.tree,
        max_k=max(k, decoding.max_k or (trace.max_k if trace else DEFAULT_MAX_K)),
        sample_drafts=decoding.sample_drafts or (baseline.sample_drafts if baseline and not decoding.tree else None),
        draft_cost=decoding.draft_cost,
        dtype=None if runtime.dtype == "auto" else runtime.dtype,
        chat_template=local(template).name if settings.chat_template else None,
        serving=replace(options.serving, hf_overrides=settings.hf_overrides),
        trust_remote_code=runtime.trust_remote_code or bool(trace and trace.identity.code),
    )
