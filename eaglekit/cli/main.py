"""The `eaglekit` program."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from eaglekit.cli import action, commands, reference
from eaglekit.cli.command import Command, Group, fail
from eaglekit.findings import EaglekitError, explained_failures
from eaglekit.io import libc
from eaglekit.version import __version__

_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLES: dict[Callable[..., None], tuple[str, ...]] = {
    commands.inspect: ("inspect examples/smollm2-eagle3",),
    commands.check: (f"check examples/smollm2-eagle3 --target {_TARGET} --engine sglang",),
    commands.convert: (f"convert examples/smollm2-eagle3 out/vllm --target {_TARGET}",),
    commands.validate: (
        f"validate examples/smollm2-eagle3 --target {_TARGET}",
        "validate out/vllm --trace trace.safetensors --min-acceptance-length 1.3",
        f"validate examples/smollm2-eagle3 ngram --target {_TARGET}",
        "validate checkpoints --report checkpoints.html",
    ),
    commands.estimate: ("estimate ngram --target HuggingFaceTB/SmolLM2-1.7B-Instruct --acceptance-length 1.8 -k 3",),
    commands.record: (f"record --target {_TARGET} --out trace.safetensors",),
    commands.diagnose: (f"diagnose examples/smollm2-eagle3 --target {_TARGET}",),
    commands.run: ("run recipes/smollm2-eagle3.yaml",),
    reference.explain: ("explain EK404",),
    reference.schema: ("schema recipe",),
}


def _examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"eaglekit {line}" for line in lines)])


app = typer.Typer(
    cls=Group,
    help="Convert and validate speculative drafters. Exit 0: passed. 1: failed. 2: could not run or decide.",
    epilog=_examples(*_EXAMPLES[commands.convert], _EXAMPLES[commands.validate][0]),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command, _lines in _EXAMPLES.items():
    app.command(cls=Command, epilog=_examples(*_lines))(_command)
app.command(cls=Command, hidden=True)(action.action)
app.add_typer(reference.cache, name="cache", epilog=_examples("cache list"))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"eaglekit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _hide_leak_report() -> None:
    """triton's bindings list on stderr, at the very end, the objects that were never collected."""
    if "triton" in sys.modules:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _tune_process() -> None:
    """Settings that only a program may make for itself. Each spares work that is a large share of a short run."""
    gc.set_threshold(200_000, 50, 100)  # importing torch makes millions of objects that never become garbage
    libc.keep_freed_memory()
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
    atexit.register(_hide_leak_report)  # it runs after the exit handlers of all that is imported later


def main() -> None:
    os.environ.setdefault("TQDM_DISABLE", "" if sys.stderr.isatty() else "1")  # other libraries' bars, in a log
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, so that staging is cleared
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    _tune_process()
    try:
        with explained_failures():
            app(prog_name="eaglekit")
    except EaglekitError as error:
        fail(error)
        sys.exit(2)
    finally:
        gc.freeze()  # spares the last collection
