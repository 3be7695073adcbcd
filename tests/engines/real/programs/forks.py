"""Serve launch commands from standard input, each in a fresh fork of a process that has imported its engine once.

A request is a JSON line with `words`, `prompts` (token ids), `new_tokens`, `log`, and `requests` with each prompt's own
settings, or null for greedy ones. The answer is a JSON line whose
`outcome` is `refused` if the engine did not start, `crashed`, `hung` or `ran`. After a failure, `error` is the first
exception in the log, and `at` the engine's function that raised it.
"""

import faulthandler
import gc
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

MOST_SECONDS = 600
# pydantic gives the reason on an indented line below.
_ERROR = re.compile(
    r"^(?:Fatal Python error.*|pydantic.*\n(?:\w.*\n)?  .*|[\w.]*(?:Error|Exception)(?::.*|$))", re.MULTILINE
)
_FRAME = re.compile(r'File ".*/site-packages/(?:vllm|sglang)/.*?(\w+)\.py", line \d+, in (\S+)')


def _in_child(start, decode, request, result):
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    faulthandler.enable()  # a kernel may end the process without an exception
    try:
        engine = start(request["words"])
        result.write_text(json.dumps({"outcome": "crashed"}))
        counters = decode(engine, request["prompts"], request["new_tokens"], request["requests"])
        result.write_text(json.dumps({"outcome": "ran", **counters}))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os.killpg(0, signal.SIGKILL)  # its own session


def _ends_in_time(child):
    deadline = time.monotonic() + MOST_SECONDS
    while not os.waitpid(child, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            os.killpg(child, signal.SIGKILL)
            os.waitpid(child, 0)
            return False
        time.sleep(0.05)
    return True


def _first_exception(log):
    if not (error := _ERROR.search(log)):
        return {}
    frames = _FRAME.findall(log[: error.start()])
    return {"error": " ".join(error[0].split()), "at": ".".join(frames[-1]) if frames else ""}


def _run(start, decode, request):
    log = Path(request["log"])
    log.write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        result.write_text(json.dumps({"outcome": "refused"}))
        child = os.fork()
        if not child:
            tempfile.tempdir = scratch
            _in_child(start, decode, request, result)
        if not _ends_in_time(child):
            return {"outcome": "hung"}
        answer = json.loads(result.read_text())
    return answer if answer["outcome"] == "ran" else answer | _first_exception(log.read_text(errors="replace"))


def serve(start, decode):
    """`start` takes a command's words and gives the engine. `decode` gives its counters."""
    answers = os.fdopen(int(sys.argv[1]), "w")  # engines print to standard output
    gc.freeze()  # engines collect many times as they start, which would be half of a run
    for line in sys.stdin:
        print(json.dumps(_run(start, decode, json.loads(line))), file=answers, flush=True)
