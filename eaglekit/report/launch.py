"""How a launch command names the target and the drafter."""

import os
import shlex
from dataclasses import dataclass, replace

from eaglekit.engines.reading import Launch
from eaglekit.files.checkpoint import TOKEN_LIST_FILE
from eaglekit.files.source import ModelName, Source
from eaglekit.layouts.read import Trained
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


def served(name: ModelName, source: Source | None) -> Served:
    """No engine takes a subfolder on the Hub, so that is downloaded to a local folder of the same name."""
    if not source or not source.revision:
        return local(name)
    if not source.folder:
        return Served(source.name, source.revision)
    repository = source.name.removesuffix(f"/{source.folder}")
    words = ["hf", "download", repository, "--revision", source.revision]
    words += ["--include", f"{source.folder}/*", "--local-dir", repository]
    return Served(f"./{source.name}", download=shlex.join(words))


def launch_of(target: Served, draft: Served, k: int) -> Launch:
    return Launch(
        target=target.name,
        draft=draft.name,
        k=k,
        target_revision=target.revision,
        draft_revision=draft.revision,
        token_list=os.path.join(draft.name, TOKEN_LIST_FILE),
        before=tuple(filter(None, (target.download, draft.download))),
    )


def launch_as_given(target: Target, trained: Trained, draft: ModelName, *, k: int = Launch.k) -> Launch:
    """For serving the drafter's own files."""
    launch = launch_of(served(target.name, target.source), served(draft, trained.checkpoint.source), k)
    token_list = trained.checkpoint.token_list
    return replace(launch, token_list=token_list and local(token_list).name)
