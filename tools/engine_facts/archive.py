"""A release's Python files, read from its source archive or wheel. Nothing in it is ever run."""

import email
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version
from pypi_simple import PyPISimple


@dataclass(frozen=True)
class Archive:
    files: dict[str, str]  # by their paths in an installed package, as in vllm/envs.py
    version: Version
    requirements: list[Requirement]

    @property
    def transformers(self) -> int:
        """The newest major version that its requirement names, other than as a limit."""
        (requirement,) = (each for each in self.requirements if each.name == "transformers" and not each.marker)
        named = [each.version for each in requirement.specifier if not each.operator.startswith("<")]
        return max(int(version.partition(".")[0]) for version in named)


def _is_wanted(name: str) -> bool:
    return name.endswith((".py", ".dist-info/METADATA", "/PKG-INFO"))


def _members(path: Path) -> dict[str, bytes]:
    if path.suffix == ".whl":
        with zipfile.ZipFile(path) as wheel:
            return {name: wheel.read(name) for name in wheel.namelist() if _is_wanted(name)}
    members = {}
    with tarfile.open(path) as tar:
        for member in tar:
            if _is_wanted(member.name) and (file := tar.extractfile(member)):
                members[member.name.partition("/")[2]] = file.read()
    return members


def read_archive(path: Path) -> Archive:
    files = {name: content.decode("utf-8-sig") for name, content in _members(path).items()}
    metadata_file = min((name for name in files if not name.endswith(".py")), key=len)
    metadata = email.message_from_string(files[metadata_file])
    requirements = [Requirement(line) for line in metadata.get_all("Requires-Dist", [])]
    return Archive(files, Version(metadata["Version"]), requirements)


def download(project: str, version: str, folder: Path) -> Path:
    """The smallest of that version's files on the package index, checked against its digest."""
    with PyPISimple() as index:
        packages = index.get_project_page(project).packages
        fitting = [each for each in packages if each.version and Version(each.version) == Version(version)]
        fitting = [each for each in fitting if "aarch64" not in each.filename]
        if not fitting:
            raise SystemExit(f"The package index has no {project} {version}.")
        package = min(fitting, key=lambda each: each.size or 0)
        path = folder / package.filename
        if not path.exists():
            index.download_package(package, path)
    return path
