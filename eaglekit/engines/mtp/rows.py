"""An engine's `heads.toml`. The fields of `Row` are its keys.

A `[[class]]` says that some releases have a class for a family's head, and gives its maths. Without one there is no
class. Every `[[rule]]` that fits then applies, in order.
"""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.releases.faults import family_of, has_fault
from eaglekit.engines.releases.files import ENGINES_FOLDER, parse_version
from eaglekit.engines.releases.release import Fact, Fault, Release, Version, matches
from eaglekit.io.text import Json

Kind = Literal["class", "rule"]

ASSISTANT_FAMILY = "gemma4"
CONDITIONS: dict[str, Callable[[Head, int], bool]] = {  # on a head and k
    "several-steps": lambda head, k: k > 1,
    "several-modules": lambda head, k: head.layer_count > 1,
    "several-nextn-layers": lambda head, k: (head.model.text.integer("num_nextn_predict_layers") or 1) > 1,
    "more-steps-than-modules": lambda head, k: k > head.layer_count,
    "uneven-steps": lambda head, k: k > head.layer_count and k % head.layer_count != 0,
    "index-sharing": lambda head, k: bool(head.model.text.flag("index_share_for_mtp_iteration")),
    "sliding-layers": lambda head, k: "sliding_attention" in head.model.layer_types,
    "stated-layer-types": lambda head, k: bool(head.model.text.texts("layer_types")),
    "own-embedding": lambda head, k: any(".embed_tokens." in name for name in head.tensors),
    "clustered-vocabulary": lambda head, k: bool(head.model.text.flag("use_ordered_embeddings")),
    "depth-is-not-45": lambda head, k: head.model.num_layers != 45,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    families: tuple[str, ...] = ("*",)
    spares: tuple[str, ...] = ()  # the families that it leaves out
    model_types: tuple[str, ...] = ("*",)  # of the outer model
    since: Version = ()
    until: Version | None = None  # the first release without it
    runner: Literal["older", "newer"] | None = None  # one of vLLM's two
    when: tuple[str, ...] = ()  # conditions that must all hold

    maths: Mapping[str, bool] = field(default_factory=dict)  # the flags of `Maths` that it sets
    refuses: str = ""  # why the release does not start, with the release as its subject
    unknown: str = ""  # the same for what it does that `Maths` cannot express
    is_near: bool = False  # though unknown, the flags come close enough to measure by
    words: tuple[str, ...] = ()  # that its launch command needs
    link: str

    def covers(self, release: Release, family: str) -> bool:
        is_in_range = self.since <= release.version and (self.until is None or release.version < self.until)
        return is_in_range and matches(family, self.families) and family not in self.spares


def _row(entry: Json) -> Row:
    values: Json = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
    values |= {key: parse_version(entry[key]) for key in ("since", "until") if key in entry}
    return Row(**values)


@cache
def rows_of(engine: str, kind: Kind) -> tuple[Row, ...]:
    path = ENGINES_FOLDER / engine / "heads.toml"
    return tuple(map(_row, tomllib.loads(path.read_text(encoding="utf-8"))[kind])) if path.exists() else ()


def _runner(release: Release, model: Target) -> str:
    needs_listing = has_fault(Fault.OLDER_RUNNER_UNLESS_LISTED, release, "mtp") or (
        model.has_experts and has_fault(Fault.OLDER_RUNNER_FOR_EXPERTS, release, "mtp")
    )
    is_unlisted = needs_listing and family_of(release, model) not in release.fact(Fact.NEWER_RUNNER)
    return "older" if release.runner == "cpu" or is_unlisted else "newer"


def fitting_rows(release: Release, head: Head, kind: Kind, k: int = 1) -> list[Row]:
    runner = _runner(release, head.model)
    return [
        row
        for row in rows_of(release.engine, kind)
        if row.covers(release, head.family_name)
        and matches(head.model.family, row.model_types)
        and row.runner in (None, runner)
        and all(CONDITIONS[name](head, k) for name in row.when)
    ]
