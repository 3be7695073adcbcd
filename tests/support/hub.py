"""Real models from the Hub."""

from pathlib import Path

import pytest

from eaglekit import EaglekitError
from eaglekit.io.hub import open_repository


def download(name):
    """The model's folder in the cache. `snapshot_download` needs a listing that some mirrors lack."""
    repository = open_repository(name, None)
    for file in repository.files:
        if Path(file).name == file and file.endswith((".json", ".txt", ".safetensors")):
            repository.fetch(file)
    return repository.fetch("config.json").parent


def download_or_skip(name):
    try:
        return download(name)
    except EaglekitError as error:
        pytest.skip(f"needs {name} from the Hub: {error}")
