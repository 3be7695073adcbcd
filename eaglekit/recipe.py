"""Recipe files: YAML that names what to convert, how to measure it and what it must reach."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.access import Access, Kind, drafter_kind, input_access, output_access
from eaglekit.io.checksums import blank_seal, sealed
from eaglekit.io.text import Json, check_structure, read_text, too_deep
from eaglekit.options import (
    Conversion,
    Decoding,
    Gates,
    Options,
    Overrides,
    Prompts,
    Publishing,
    Runtime,
    Serving,
    Tree,
    changed_values,
)

T = TypeVar("T")

VERSION = 1
_MOST_NODES = 100_000  # aliases let a small file stand for a huge one
_SECTIONS = {
    "overrides": Overrides,
    "serving": Serving,
    "convert": Conversion,
    "prompts": Prompts,
    "decoding": Decoding,
    "tree": Tree,
    "runtime": Runtime,
    "gates": Gates,
    "publish": Publishing,
}


@dataclass(frozen=True, kw_only=True)
class Job(Options):
    """One drafter's way to a release. Paths are relative to the recipe."""

    name: str | None = None
    draft: str | None = None
    """A folder, or a Hub id with @revision."""
    target: str | None = None
    """By default, the one that the drafter names."""
    output: Path | None = None
    """Where the converted drafter goes if everything passes."""
    trace: str | None = None
    """A recorded trace to measure on, instead of running the target: a file, or hf://OWNER/NAME[@REVISION]/FILE."""
    overwrite: bool = False
    """Replace a GGUF file at `output` that would otherwise be kept."""
    publish: Publishing = field(default_factory=Publishing)

    def unpinned(self) -> list[str]:
        """Its models on the Hub that may change."""
        remote = [name for name in (self.draft, self.target) if name and not os.path.exists(name)]
        return [name for name in remote if not re.search("@[0-9a-f]{40}$", name)]


@dataclass(frozen=True, kw_only=True)
class Recipe(Job):
    """An eaglekit recipe."""

    version: Literal[1] = 1
    status: str | None = None
    """A note for readers, such as whether it has been run."""
    drafters: tuple[Job, ...] = ()
    """A fleet. Each entry inherits the keys above, section by section."""


class _Blank:
    """A key with nothing after it. YAML reads that as null, but nobody means it to switch a gate off."""


def _refuse_blank_gates(document: Any, path: Path) -> None:
    if not isinstance(document, dict):
        return
    fleet = document.get("drafters")
    jobs = {"": document} | {f"drafters.{i}.": job for i, job in enumerate(fleet if isinstance(fleet, list) else ())}
    for prefix, job in jobs.items():
        gates = job.get("gates") if isinstance(job, dict) else None
        for key, value in gates.items() if isinstance(gates, dict) else ():
            if value is _Blank or (isinstance(value, str) and not value.strip()):
                message = f"In {path}: {prefix}gates.{key} is blank."
                raise EaglekitError(Code.BAD_OPTION, message, "Give it a value, or write null to switch that gate off.")


def _plain(value: object) -> str | None:
    return None if value is _Blank else str(value)


def _parse(path: Path) -> Json:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
            if len(set(keys)) < len(keys):
                twice = next(key for key in keys if keys.count(key) > 1)
                raise yaml.MarkedYAMLError(problem=f"the key {twice!r} appears twice", problem_mark=node.start_mark)
            return super().construct_mapping(node, deep)

    Loader.add_constructor("tag:yaml.org,2002:null", lambda _, node: None if node.value else _Blank)

    def children(node: yaml.Node) -> list[yaml.Node]:
        pairs = isinstance(node, yaml.MappingNode)
        return [] if isinstance(node, yaml.ScalarNode) else [n for i in node.value for n in (i if pairs else [i])]

    try:
        loader = Loader(read_text(path, limits.RECIPE_BYTES))
        root = loader.get_single_node()
        pending, count = [root] if root else [], 0
        while pending:
            pending += children(pending.pop())
            if (count := count + 1) + len(pending) > _MOST_NODES:
                raise yaml.YAMLError(f"it expands beyond the limit of {_MOST_NODES} values")
        document = loader.construct_document(root) if root else None
        values = json.loads(json.dumps(document, default=_plain))
    except RecursionError as error:
        raise too_deep(path) from error
    except (yaml.YAMLError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError):  # it would quote the line, which may be a system prompt
            reason = f"{error.problem}, at line {error.problem_mark.line + 1}" if error.problem_mark else "unreadable"
        raise EaglekitError(Code.BAD_FILE, f"{path} is not valid YAML: {reason:.300}", "Correct it.") from error
    if not isinstance(values, dict):
        raise EaglekitError(Code.BAD_FILE, f"{path} does not hold a recipe.", "See docs/recipes.md.")
    check_structure(values, path)
    _refuse_blank_gates(document, path)
    return values


def _problems(error: Any) -> Iterator[str]:
    for problem in error.errors():
        where = [str(part) for part in problem["loc"]]
        if problem["type"] != "unexpected_keyword_argument":
            yield f"{'.'.join(where)}: {problem['msg']}."
            continue
        homes = {name: [known.name for known in fields(kind)] for name, kind in {**_SECTIONS, "": Recipe}.items()}
        close = difflib.get_close_matches(where[-1], homes.get(where[-2] if len(where) > 1 else "", homes[""]), 1)
        moved = [f"{name}.{where[-1]}".lstrip(".") for name, keys in homes.items() if where[-1] in keys]
        hint = f" Did you mean {(moved + close)[0]}?" if close or moved else ""
        yield f"unknown key {'.'.join(where)}.{hint}"


@cache
def _validator(kind: type) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


def _validated(kind: type[T], values: Json, path: Path) -> T:
    import pydantic

    try:
        record: T = _validator(kind).validate_python(values)  # type: ignore[arg-type]
        return record
    except EaglekitError as error:  # a record's own check
        raise EaglekitError(Code.BAD_OPTION, f"In {path}: {error.finding.message}", "See docs/recipes.md.") from error
    except pydantic.ValidationError as error:
        message = f"In {path}: {' '.join(list(_problems(error))[:5])}"
        raise EaglekitError(Code.BAD_OPTION, message, "`eaglekit schema recipe` lists every key.") from error


def _located(job: Job, recipe: Path) -> Job:
    folder = recipe.parent

    def path(value: str | Path | None) -> Any:
        if value is not None and "\0" in str(value):
            raise EaglekitError(
                Code.BAD_OPTION, f"In {recipe}: the path {value!r} holds a null character.", "Correct it."
            )
        return None if value is None else folder / os.path.expanduser(value)

    def model(value: str | None) -> str | None:
        local = value and (value.startswith((".", "/", "~")) or os.path.exists(path(value)))
        return os.path.abspath(path(value)) if local else value

    return replace(
        job,
        draft=model(job.draft),
        target=model(job.target),
        output=path(job.output),
        trace=job.trace if job.trace is None or job.trace.startswith("hf://") else str(path(job.trace)),
        overrides=replace(
            job.overrides,
            config=path(job.overrides.config),
            token_map=path(job.overrides.token_list) or job.overrides.token_map,
        ),
        convert=replace(job.convert, target_out=path(job.convert.target_out)),
        prompts=replace(
            job.prompts,
            file=path(job.prompts.local_file) or job.prompts.file,
            chat_template=path(job.prompts.chat_template),
        ),
        gates=replace(job.gates, baseline=path(job.gates.baseline)),
    )


def _pruned(values: Json) -> Json:
    """A section left empty in YAML reads as null."""
    return {key: value for key, value in values.items() if value is not None or key not in (*_SECTIONS, "drafters")}


def _with_gates_off(job: Any) -> Any:
    """An explicit null switches any gate off, also one that a fleet's entry inherits."""
    gates = job.get("gates") if isinstance(job, dict) else None
    if not isinstance(gates, dict):
        return job
    off = asdict(Gates())
    return job | {"gates": {key: off.get(key) if value is None else value for key, value in gates.items()}}


def read_recipe(path: Path) -> list[Job]:
    """One job, or a fleet's."""
    values = _pruned(_parse(path))
    if isinstance(values.get("version"), int) and values["version"] > VERSION:
        raise EaglekitError(Code.UNSUPPORTED, f"{path} is a recipe of a newer version.", "Upgrade eaglekit.")
    if isinstance(values.get("drafters"), list):
        values["drafters"] = list(map(_with_gates_off, values["drafters"]))
    values = _with_gates_off(values)
    recipe = _validated(Recipe, values, path)
    if any(job.runtime.trust_remote_code for job in (recipe, *recipe.drafters)):
        raise EaglekitError(Code.BAD_OPTION, f"{path} may not grant trust_remote_code.", "Pass --trust-remote-code.")
    shared = {key: value for key, value in values.items() if key not in ("version", "status", "drafters")}
    merged = [
        shared | {key: {**shared.get(key, {}), **value} if key in _SECTIONS else value for key, value in entry.items()}
        for entry in values.get("drafters") or [{}]
    ]
    return [_located(_validated(Job, entry, path), path) for entry in merged]


def _dumped(values: Json) -> str:
    import yaml

    return yaml.safe_dump(json.loads(json.dumps(values)), sort_keys=False, allow_unicode=True, width=120)


def repair_text(path: Path, repair: Job, status: str) -> str:
    """A recipe to be stored at `path`, with the job's models, overrides and serving."""

    def relative(name: str | Path) -> str:
        return os.path.join(".", os.path.relpath(name, path.parent)) if os.path.exists(name) else str(name)

    values: Json = {"version": VERSION, "status": status}
    if repair.draft:
        values["draft"] = relative(repair.draft)
    if repair.target:
        values["target"] = relative(repair.target)
    values["overrides"] = changed_values(repair.overrides)
    if repair.overrides.config:
        values["overrides"]["config"] = relative(repair.overrides.config)
    if repair.overrides.token_list:
        values["overrides"]["token_map"] = relative(repair.overrides.token_list)
    if serving := changed_values(repair.serving):
        values["serving"] = serving
    return sealed(f"{_dumped(values)}# {blank_seal('repair')}\n")


def job_inputs(job: Job) -> Access:
    files = (job.trace, job.gates.baseline, *job.overrides.files, *job.prompts.files)
    return input_access(models=(job.draft, job.target), files=files)


def recipe_access(recipe: Path, jobs: Iterable[Job]) -> Access:
    access = input_access(files=[recipe])
    for job in jobs:
        access += job_inputs(job)
        # A model that is absent now would be read from here, if another job wrote it.
        access += input_access(
            models=[recipe.parent / name for name in (job.draft, job.target) if name], absent_too=True
        )
        if job.output:
            access += output_access(job.output, drafter_kind(job.output), holds_reports=True)
        access += output_access(job.convert.target_out, Kind.FOLDER)
    return access
