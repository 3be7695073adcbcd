"""How a launch command names the target and the drafter."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.reading import Launch
from eaglekit.io.formats.checkpoint import TOKEN_LIST_FILE
from eaglekit.io.privacy import in_hub_cache, last_part, public_name
from eaglekit.io.source import ModelName, Source
from eaglekit.options import Options, Tree

if TYPE_CHECKING:
    from eaglekit.trace.records import Trace

ANY_TEMPLATE = "TEMPLATE.jinja"  # for the reader to put their own path to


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


def _downloaded(name: str, revision: str) -> Served:
    """To a local folder of the same name."""
    repository, folder = "/".join(name.split("/")[:2]), "/".join(name.split("/")[2:])
    words = ["hf", "download", repository, "--revision", revision]
    if folder:
        words += ["--include", f"{folder}/*"]
    return Served(f"./{name}", download=shlex.join([*words, "--local-dir", repository]))


def _on_the_hub(name: str, revision: str) -> Served:
    """No engine takes a subfolder there."""
    return _downloaded(name, revision) if name.count("/") > 1 else Served(name, revision)


def served(name: ModelName, source: Source | None) -> Served:
    return _on_the_hub(source.name, source.revision) if source and source.revision else local(name)


def _adapter(target: Target) -> Served | None:
    """Engines take no revision for it, so one on the Hub is downloaded."""
    if not target.adapter:
        return None
    return _downloaded(target.name, target.revision) if target.revision else local(target.name)


def served_model(target: Target) -> Served:
    """For an adapter, its base model."""
    if target.adapter:
        return served(target.adapter.base, target.source)
    return _on_the_hub(target.name, target.revision) if target.revision else local(target.name)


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


def with_inputs(launch: Launch, options: Options, recorded: "Trace | None" = None) -> Launch:
    """With what the server needs to build the same prompts. A trace knows only that a template was given."""
    template = options.prompts.chat_template
    if not template and recorded and recorded.identity.settings.chat_template:
        template = Path(ANY_TEMPLATE)
    return replace(
        launch,
        chat_template=local(template).name if template else None,
        trust_remote_code=options.runtime.trust_remote_code or bool(recorded and recorded.identity.code),
    )


def public_launch(target: Target, draft: Served, *, overlay: Path | None, k: int) -> Launch:
    """For other machines. A folder of this one goes by its last part, for the reader to put their own path to."""
    model = served_model(target)
    if overlay:
        model = local(os.path.join(os.pardir, last_part(overlay)))
    elif not (model.revision or model.download):
        cached = in_hub_cache(model.name)
        model = Served(*cached) if cached else local(last_part(model.name))
    return launch_of(replace(target, name=public_name(target.name)), model, draft, k)
