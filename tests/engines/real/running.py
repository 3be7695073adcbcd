"""Real engines, each in an environment of its own that the tester provides. See docs/evidence.md."""

import contextlib
import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

import eaglekit
from eaglekit.prompts.read import BUILT_IN

LIMIT, NEW_TOKENS = 16, 64


def interpreter(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to the Python of an environment that has it")
    return os.environ[variable]


def ours(target, draft, prompts=BUILT_IN, limit=LIMIT, k=3, **options):
    chosen, decoding = eaglekit.Prompts(file=prompts, limit=limit), eaglekit.Decoding(k=k, max_new_tokens=NEW_TOKENS)
    return eaglekit.validate(target, draft, prompts=chosen, decoding=decoding, **options).acceptance


@contextlib.contextmanager
def serving(command, environment=None):
    """Start a server on a free loopback port, and give its address once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(words, env=os.environ | (environment or {}), start_new_session=True)
    try:
        for _ in range(600):
            assert process.poll() is None, "the server stopped"
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def started(engine, command, scratch):
    """Serve a printed command, in float32."""
    program, *arguments = engine.words(command, dtype="float32")
    if program == "vllm":  # more room than tiny cases need
        arguments += [
            "--max-num-seqs",
            "64",
            "--max-num-batched-tokens",
            "2048",
            "--kv-cache-memory-bytes",
            "4000000000",
        ]
    return serving(
        [Path(interpreter(engine.variable)).with_name(program), *arguments], engine.server_environment(scratch)
    )


def for_a_cpu(extraction_command, folder):
    """With the stand-in for the connector's CUDA streams, and saving into this folder."""
    command = extraction_command.replace("/dev/shm/eaglekit-features", str(folder))
    return command.replace('"kv_role"', '"kv_connector_module_path": "cpu_connector", "kv_role"')
