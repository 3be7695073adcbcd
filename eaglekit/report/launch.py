"""How a launch command names the target and the drafter."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from eaglekit.engines.reading import Launch
from eaglekit.files.checkpoint import TOKEN_LIST_FILE
from eaglekit.files.public_names import in_hub_cache, last_part, public_name
from eaglekit.files.source import ModelName, Source
from eaglekit.layouts.read import Trained
from eaglekit.recipe.options import Tree
from eaglekit.spec.target import Target


@dataclass(frozen=True, slots=True)
class Served:
    """A model as an engine is given it."""

    name: str
    revision: str | None = None
    download: str | None = None  # the command that fetches it first


def local(path: ModelName) -> Served:
    """A path that a command will not take for an option."""
    text = os.fspath(path)
    return Served(os.path.join(".", text) if text.startswith("-") else text)


def _downloaded(source: Source) -> Served:
    """To a local folder of the same name."""
    repository = source.name.removesuffix(f"/{source.folder}") if source.folder else source.name
    words = ["hf", "download", repository, "--revision", str(source.revision)]
    if source.folder:
        words += ["--include", f"{source.folder}/*"]
    return Served(f"./{source.name}", download=shlex.join([*words, "--local-dir", repository]))


def served(name: ModelName, source: Source | None) -> Served:
    """No engine takes a subfolder on the Hub."""
    if not source or not source.revision:
        return local(name)
    return _downloaded(source) if source.folder else Served(source.name, source.revision)


def _adapter(target: Target) -> Served | None:
    """Engines take no revision for it, so one on the Hub is downloaded."""
    if not target.adapter:
        return None
    source = target.adapter.source
    return _downloaded(source) if source and source.revision else local(target.name)


def served_model(target: Target) -> Served:
    """For an adapter, its base model."""
    return served(target.adapter.base if target.adapter else target.name, target.source)


def launch_of(target: Target, model: Served, draft: Served, k: int) -> Launch:
    """`model` names the target's own weights, or an overlay of them."""
    adapter = _adapter(target)
    return Launch(
        target=model.name,
        draft=draft.name,
        k=k,
        target_revision=model.revision,
        draft_revision=draft.revision,
        adapter=adapter.name if adapter else None,
        token_list=os.path.join(draft.name, TOKEN_LIST_FILE),
        before=tuple(each.download for each in (model, adapter, draft) if each and each.download),
    )


def launch_as_given(
    target: Target, trained: Trained, draft: ModelName, *, k: int = Launch.k, tree: Tree | None = None
) -> Launch:
    """For serving the drafter's own files."""
    launch = launch_of(target, served_model(target), served(draft, trained.checkpoint.source), k)
    token_list = trained.checkpoint.token_list
    return replace(launch, tree=tree, token_list=token_list and local(token_list).name)


def public_launch(target: Target, draft: Served, *, overlay: Path | None, k: int) -> Launch:
    """For other machines. A folder of this one goes by its last part, for the reader to put their own path to."""
    model = served_model(target)
    if overlay:
        model = local(os.path.join(os.pardir, last_part(overlay)))
    elif not (model.revision or model.download):
        cached = in_hub_cache(model.name)
        model = Served(*cached) if cached else local(last_part(model.name))
    return launch_of(replace(target, name=public_name(target.name)), model, draft, k)
