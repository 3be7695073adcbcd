"""From a target's files to its encoder and its model."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eaglekit.models.device import Placement
from eaglekit.recipe.options import Options
from eaglekit.runner.adapter import apply_adapter
from eaglekit.runner.config import load_config
from eaglekit.runner.loading import load_model
from eaglekit.runner.requests import Encoder
from eaglekit.runner.settings import Settings
from eaglekit.runner.target_files import ADAPTER_FOLDER, target_files
from eaglekit.runner.target_model import TargetModel
from eaglekit.runner.tokenizer import load_tokenizer, loaded_fingerprint
from eaglekit.spec.target import Target


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenFiles:
    """A target's config and tokenizer, from a folder of links that is removed with this."""

    links: tempfile.TemporaryDirectory[str]
    folder: Path
    config: Any
    encoder: Encoder


def open_files(target: Target, settings: Settings, options: Options, *, with_weights: bool) -> OpenFiles:
    trusted = options.runtime.trust_remote_code
    links = tempfile.TemporaryDirectory(prefix="eaglekit-target-")
    folder = target_files(target).link_into(Path(links.name), with_weights=with_weights)
    config = load_config(target, folder, trusted=trusted)
    encoder = Encoder(target, folder, config=config, settings=settings, prompts=options.prompts, trusted=trusted)
    return OpenFiles(links=links, folder=folder, config=config, encoder=encoder)


@contextmanager
def _linked_tokenizer(target: Target, *, trusted: bool) -> Iterator[tuple[Any, Path]]:
    with tempfile.TemporaryDirectory(prefix="eaglekit-target-") as links:
        folder = target_files(target).link_into(Path(links), with_weights=False)
        config = load_config(target, folder, trusted=trusted)
        yield load_tokenizer(target, folder, config=config, trusted=trusted), folder


def tokenizer_fingerprint(target: Target, *, trusted: bool) -> str | None:
    with _linked_tokenizer(target, trusted=trusted) as (tokenizer, folder):
        return loaded_fingerprint(tokenizer, folder)


def open_tokenizer(target: Target, *, trusted: bool) -> Any:
    with _linked_tokenizer(target, trusted=trusted) as (tokenizer, _):
        return tokenizer


def load_target(
    target: Target, files: OpenFiles, placement: Placement, *, trusted: bool, is_read_once: bool
) -> TargetModel:
    model = load_model(target, files.folder, config=files.config, placement=placement, trusted=trusted)
    if target.adapter:
        apply_adapter(model, target, files.folder.with_name(ADAPTER_FOLDER))
    return TargetModel(model, target, placement, is_read_once=is_read_once)
