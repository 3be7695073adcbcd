"""One deployment: what is measured, what is judged, and what the launch command starts.

A command resolves it once, from its options and from whatever a trace, a baseline or the drafters have settled.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.catalogue import Selection, select_releases
from eaglekit.engines.model_refs import local
from eaglekit.engines.releases.release import Release
from eaglekit.io.text import Json
from eaglekit.options import DEFAULT_K, DEFAULT_MAX_K, MOST_K, Options, Serving, Tree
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Deployment:
    target: Target  # at its revision, with its adapter and its config's overrides
    engines: EngineChoice
    settings: Settings  # all that the answers depend on, such as the sampling
    k: int  # the most drafts that a round can accept, also in a tree
    tree: Tree | None
    max_k: int  # the longest chain to record for and to report
    sample_drafts: bool
    draft_cost: float | None
    dtype: str | None  # None leaves the choice to whoever runs the target
    chat_template: str | None  # a file, in place of the target's own
    pipeline_parallel: bool
    trust_remote_code: bool

    @property
    def serving(self) -> Serving:
        return Serving(hf_overrides=self.settings.hf_overrides, pipeline_parallel=self.pipeline_parallel)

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


def _default_k(drafters: Iterable[Drafter], trace: Trace | None) -> int:
    """The one that all these drafters were trained for, as far as the trace was recorded."""
    trained = {drafter.method.trained_k for drafter in drafters}
    shared = trained.pop() if len(trained) == 1 else None
    if not shared:
        return DEFAULT_K
    return min(shared, trace.max_k if trace else MOST_K, MOST_K)


def resolve_deployment(
    options: Options,
    target: Target,
    drafters: Iterable[Drafter] = (),
    *,
    engines: EngineChoice = AS_TRAINED,
    trace: Trace | None = None,
    baseline_k: int | None = None,
) -> Deployment:
    """A `trace` has been checked against the options, so it supplies the settings that they leave out."""
    decoding, runtime = options.decoding, options.runtime
    k = decoding.tree.steps if decoding.tree else decoding.k or baseline_k or _default_k(drafters, trace)
    settings = trace.identity.settings if trace else settings_for(options)
    template = options.prompts.chat_template or ANY_TEMPLATE  # a trace knows only that one was given
    return Deployment(
        target=target,
        engines=engines,
        settings=settings,
        k=k,
        tree=decoding.tree,
        max_k=max(k, decoding.max_k or (trace.max_k if trace else DEFAULT_MAX_K)),
        sample_drafts=decoding.sample_drafts,
        draft_cost=decoding.draft_cost,
        dtype=None if runtime.dtype == "auto" else runtime.dtype,
        chat_template=local(template).name if settings.chat_template else None,
        pipeline_parallel=options.serving.pipeline_parallel,
        trust_remote_code=runtime.trust_remote_code or bool(trace and trace.identity.code),
    )
