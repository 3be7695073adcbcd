"""Conversion and start-up on a generated drafter of Llama-3-70B's size, against `cp` with `sync`, and torch's import.

usage: python -m benchmarks.convert
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.generated import llama_config, write_eagle3
from benchmarks.timing import Run, eaglekit, median, show, timed


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), llama_config(8192, 28672, 80)
        draft, target, out = (
            write_eagle3(folder / "draft", config, embedding=True),
            folder / "target.json",
            folder / "out",
        )
        target.write_text(json.dumps(config))
        print(f"The drafter has {(draft / 'model.safetensors').stat().st_size / 1e9:.1f} GB.")

        def fresh(*flags: object) -> Run:
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            if flags == ("cp",):
                return timed("sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', draft, out)
            return eaglekit("convert", draft, out, "--target", target, *flags)

        copy, renamed = map(median, map(list, zip(*((fresh("cp"), fresh()) for _ in range(3)), strict=True)))
        detail = f"{renamed.seconds:.1f} s against {copy.seconds:.1f} s"
        show("Rename only: time / (cp + sync)", renamed.seconds / copy.seconds, at_most=1.5, detail=detail)
        show("Rename only: MB", renamed.megabytes, at_most=300)
        for flags, largest in (
            (("--kv-heads", 16), 2048 * 16384 * 2),
            (("--dtype", "float16"), 128256 * 8192 * 2),
            (("--engine", "llamacpp"), 8192 * 16384 * 2),
        ):
            run = fresh(*flags)
            show(
                f"{flags[0]} {flags[1]}: MB",
                run.megabytes,
                at_most=round(300 + 2 * largest / 1e6),
                detail=f"{run.seconds:.1f} s",
            )
        for arguments in (["--help"], ["inspect", draft], ["check", draft, "--target", target]):
            pairs = [(timed(sys.executable, "-c", "import torch"), eaglekit(*arguments)) for _ in range(5)]
            torch, ours = map(median, map(list, zip(*pairs, strict=True)))
            detail = f"{ours.seconds:.2f} s against {torch.seconds:.2f} s"
            show(f"{arguments[0]}: time / import torch", ours.seconds / torch.seconds, at_most=0.5, detail=detail)


if __name__ == "__main__":
    main()
