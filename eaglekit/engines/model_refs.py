"""How a launch command names the target and the drafter."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from eaglekit.drafters.alternatives import Alternative, Lookup
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.spec.target import Target
from eaglekit.io.formats.checkpoint import TOKEN_LIST_FILE
from eaglekit.io.privacy import in_hub_cache, last_part, public_name
from eaglekit.io.source import ModelName, Source


@dataclass(frozen=True, slots=True)
class ModelRef:
    """A model as an engine is given it."""

    name: str
    revision: str | None = None
    download: str | None = None  # the command that fetches it first


@dataclass(frozen=True, slots=True)
class Launch:
    """The files that a launch command names."""

    target: ModelRef
    draft: ModelRef
    adapter: ModelRef | None = None  # on the target
    token_list: str | None = None  # a file of the ids that the drafter may draft

    @property
    def downloads(self) -> list[str]:
        return [each.download for each in (self.target, self.adapter, self.draft) if each and each.download]


def local(path: ModelName) -> ModelRef:
    """A path that a command will not take for an option."""
    text = os.fspath(path)
    return ModelRef(os.path.join(".", text) if text.startswith("-") else text)


def _downloaded(name: str, revision: str) -> ModelRef:
    """To a local folder of the same name."""
    repository, folder = "/".join(name.split("/")[:2]), "/".join(name.split("/")[2:])
    words = ["hf", "download", repository, "--revision", revision]
    if folder:
        words += ["--include", f"{folder}/*"]
    return ModelRef(f"./{name}", download=shlex.join([*words, "--local-dir", repository]))


def _on_the_hub(name: str, revision: str) -> ModelRef:
    """No engine takes a subfolder there."""
    return _downloaded(name, revision) if name.count("/") > 1 else ModelRef(name, revision)


def _model_ref(name: ModelName, source: Source | None) -> ModelRef:
    return _on_the_hub(source.name, source.revision) if source and source.revision else local(name)


def _adapter(target: Target) -> ModelRef | None:
    """Engines take no revision for it, so one on the Hub is downloaded."""
    if not target.adapter:
        return None
    return _downloaded(target.name, target.revision) if target.revision else local(target.name)


def target_ref(target: Target) -> ModelRef:
    """For an adapter, its base model."""
    if target.adapter:
        return _model_ref(target.adapter.base, target.source)
    return _on_the_hub(target.name, target.revision) if target.revision else local(target.name)


def launch_of(target: Target, model: ModelRef, draft: ModelRef) -> Launch:
    """`model` names the target's own weights, or an overlay of them."""
    return Launch(model, draft, _adapter(target), token_list=os.path.join(draft.name, TOKEN_LIST_FILE))


def launch_as_given(target: Target, trained: Trained, draft: ModelName) -> Launch:
    """For serving the drafter's own files."""
    launch = launch_of(target, target_ref(target), _model_ref(draft, trained.checkpoint.source))
    token_list = trained.checkpoint.token_list
    return replace(launch, token_list=token_list and local(token_list).name)


def launch_of_alternative(target: Target, alternative: Alternative) -> Launch:
    draft = ModelRef("") if isinstance(alternative, Lookup) else target_ref(alternative.model)
    return Launch(target_ref(target), draft, _adapter(target))


def public_launch(target: Target, draft: ModelRef, *, overlay: Path | None) -> Launch:
    """For other machines. A folder of this one goes by its last part, for the reader to put their own path to."""
    model = target_ref(target)
    if overlay:
        model = local(os.path.join(os.pardir, last_part(overlay)))
    elif not (model.revision or model.download):
        cached = in_hub_cache(model.name)
        model = ModelRef(*cached) if cached else local(last_part(model.name))
    return launch_of(replace(target, name=public_name(target.name)), model, draft)
