"""A converted drafter and its target's overlay: written beside their places, checked, and only then put there."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from eaglekit.conversion.plan import Plan, read_back
from eaglekit.conversion.write import write_drafter, write_overlay
from eaglekit.findings import Finding
from eaglekit.io.access import Access, Kind, Output, drafter_kind, output_access, refuse_loss
from eaglekit.io.atomic import Stage, real_path, remove, staged
from eaglekit.io.formats.checkpoint import MANIFEST
from eaglekit.io.manifest import has_same_manifest, make_way, write_manifest
from eaglekit.io.text import Json


def conversion_outputs(out: Path, overlay: Path | None, *, overwrite: bool, renews: bool) -> Access:
    # A killed run may have left its overlay. Whether that is this very one shows once it is written again.
    is_ours = overlay is not None and os.path.isfile(Path(overlay, MANIFEST))
    access = output_access(out, drafter_kind(out), overwrite=overwrite, renews=renews)
    return access + output_access(overlay, Kind.FOLDER, overwrite=overwrite, renews=renews or is_ours)


def _keep_only_gguf(stage: Stage) -> None:
    single = (stage.path / "model.gguf").rename(stage.work / "single")
    remove(stage.path)
    single.rename(stage.path)


@dataclass(frozen=True, slots=True)
class _Way:
    """What lies where a stage is to go."""

    replaced: set[str]
    kept: list[str]  # the user's files, which stay in place of ours


def _make_way(stage: Stage, *, overwrite: bool, renews: bool, extended: frozenset[str] = frozenset()) -> _Way:
    """Asked again, since another run or the user may have been there meanwhile."""
    if not stage.path.is_dir():
        refuse_loss(Output(stage.destination, Kind.GGUF, overwrite))
        return _Way(set(), [])
    if not (overwrite or renews):
        refuse_loss(Output(stage.destination, Kind.FOLDER))
    replaced, kept = make_way(stage.path, stage.destination, extended)
    return _Way(replaced, [str(stage.destination / name) for name in kept])


@dataclass(frozen=True, slots=True)
class StagedOutput:
    drafter: Stage
    overlay: Stage | None
    extended: frozenset[str] = frozenset()  # the user's files, which the drafter's stage holds with something added

    def write(self, plan: Plan, manifest: Json) -> list[Finding]:
        """Gives whatever error reading the files back shows."""
        checkpoint, target = plan.trained.checkpoint, plan.deployment.target
        shard_bytes = plan.options.convert.max_shard_bytes
        checksums = write_drafter(self.drafter.path, plan.output, source=checkpoint.source, max_shard_bytes=shard_bytes)
        write_manifest(self.drafter.path, manifest, checksums)
        if self.overlay and target.source:
            write_overlay(self.overlay.path, target.source, target=target, changes=plan.target_changes)
            write_manifest(self.overlay.path, manifest, {})
        failures = read_back(plan, self.drafter.path, self.overlay.path if self.overlay else None)
        if drafter_kind(self.drafter.destination) is Kind.GGUF:
            _keep_only_gguf(self.drafter)
        return failures

    def put_in_place(self, *, overwrite: bool, renews: bool = False) -> list[str]:
        """Gives a note on each of the user's files that stays in place of ours."""
        way = _make_way(self.drafter, overwrite=overwrite, renews=renews, extended=self.extended)
        kept = list(way.kept)
        if self.overlay:  # it goes first: once the drafter is there, so is its overlay
            was_left_by_a_kill = has_same_manifest(self.overlay.path, self.overlay.destination)
            overlay_way = _make_way(self.overlay, overwrite=overwrite, renews=renews or was_left_by_a_kill)
            kept += overlay_way.kept
            self.overlay.commit(overlay_way.replaced)
        self.drafter.commit(way.replaced)
        return [f"{file} is kept as it is: it is not as eaglekit wrote it." for file in kept]


@contextmanager
def staged_output(out: Path, overlay: Path | None) -> Iterator[StagedOutput]:
    """The two are locked in the order of their paths, so that no two runs wait for each other."""
    with ExitStack() as stack:
        places = sorted(filter(None, (out, overlay)), key=real_path)
        stages = {place: stack.enter_context(staged(place)) for place in places}
        yield StagedOutput(stages[out], stages[overlay] if overlay else None)
