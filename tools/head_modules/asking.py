"""Run the probe in an engine's Python."""

import json
import os
import re
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from eaglekit.io.text import Json

_ENVIRONMENT = {
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "OMP_NUM_THREADS"), "1"),
    **dict.fromkeys(("SGLANG_USE_CPU_ENGINE", "TORCHDYNAMO_DISABLE", "PYTHONDONTWRITEBYTECODE"), "1"),
    "SGLANG_OPT_FP8_WO_A_GEMM": "0",  # or DeepSeek-V4 could not be built plain
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "GLOO_SOCKET_IFNAME": "lo",
    "TRANSFORMERS_VERBOSITY": "error",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


def _unpack(engine: str, archive: Path, folder: Path) -> Path:
    """Gives the folder to import from. It holds only the package, without compiled kernels."""
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if re.match(rf"{engine}/(?!.*\.so$)", name)])
        return folder
    with tarfile.open(archive) as tar:
        tar.extractall(folder, [each for each in tar if re.match(rf"[^/]+/{engine}/", each.name)], filter="data")
    return next(folder.iterdir())


def ask(
    engine: str,
    python: str,
    archive: Path | None = None,
    *,
    families: Iterable[str] = (),
    lists: Mapping[str, object] | None = None,
) -> Json:
    """For each family, the facts of the installed release or of the archive's. With `lists`, what those leave plain."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        words: list[str | Path] = [python, "-m", f"{__package__}.probe", engine, scratch / "out.json"]
        words += [f"--family={family}" for family in families]
        if archive:
            words += ["--source", _unpack(engine, archive, scratch / "source")]
        if lists:
            (scratch / "lists.json").write_text(json.dumps(lists))
            words += ["--lists", scratch / "lists.json"]
        if subprocess.run(words, env=os.environ | _ENVIRONMENT | {"VLLM_CACHE_ROOT": name}, check=False).returncode:
            raise SystemExit(f"{python} could not import {engine}.")
        return dict(json.loads((scratch / "out.json").read_text()))
