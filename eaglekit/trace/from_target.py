"""A trace recorded from the target on this machine, which generates its answers or reads logged ones."""

from collections.abc import Iterator
from functools import cached_property

from eaglekit.findings import Code, Finding
from eaglekit.models.device import Placement, choose_dtype, device_for, memory_limits, parameter_count
from eaglekit.progress import Progress
from eaglekit.recipe.options import Options
from eaglekit.runner.assignment import Assignment
from eaglekit.runner.residency import streaming_bytes
from eaglekit.runner.session import Session, open_session
from eaglekit.spec.target import Target
from eaglekit.trace.recorder import Recorder

_PROGRAM_BYTES = 700 << 20  # Python, torch and transformers


class LocalTarget(Recorder):
    def __init__(self, target: Target, options: Options, progress: Progress) -> None:
        super().__init__(target, options, progress)
        self.findings = list(self._limit_findings()) if options.runtime.max_memory else []

    def _limit_findings(self) -> Iterator[Finding]:
        target, placement = self.target, self.placement
        tables = {target.table("head"), target.table("embedding")} - {None}
        in_tables = len(tables) * target.vocab_size * target.hidden_size
        layer_bytes = (parameter_count(target) - in_tables) * placement.dtype.itemsize // target.num_layers
        least = streaming_bytes(layer_bytes) + _PROGRAM_BYTES * placement.on_cpu
        if placement.limits.get(placement.device, least) < least:
            message = (
                f"--max-memory cannot be kept: this target needs about {least / 1e9:.1f} GB on {placement.device}."
            )
            yield Finding(Code.MEMORY_LIMIT, message, "warning")

    @cached_property
    def placement(self) -> Placement:
        runtime = self.options.runtime
        device = device_for(runtime)
        dtype = choose_dtype(runtime.dtype, device, self.target, must_fit=not self.options.prompts.is_logged)
        return Placement(device, dtype, memory_limits(runtime.max_memory))

    @property
    def dtype_name(self) -> str:
        return self.placement.dtype_name

    def runnable(self) -> "LocalTarget":
        return self

    def load(self) -> Session:
        settings = self.identity.settings
        self.progress("Loading the target", 0, 1)
        session = open_session(self.target, settings, placement=self.placement, options=self.options)
        self.progress("Loading the target", 1, 1)
        return session

    def answer(self, assignment: Assignment) -> None:
        self.load().record(assignment)
