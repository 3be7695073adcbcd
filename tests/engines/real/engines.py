"""The real engines on a CPU. Each takes a launch command as eaglekit prints it, and adds only what a CPU needs."""

import json
import os
import shlex
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
# On loopback, reporting to nobody.
_QUIET = {"GLOO_SOCKET_IFNAME": "lo", "DO_NOT_TRACK": "1", "TOKENIZERS_PARALLELISM": "false"}
_VLLM = _QUIET | {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONPATH": str(PROGRAMS / "vllm_connector"),
}
_VLLM_FLAGS = "--enforce-eager --max-num-seqs 4 --max-num-batched-tokens 128 --kv-cache-memory-bytes 500000000"
_SGLANG = _QUIET | {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONPATH": str(PROGRAMS / "sglang_standin"),
}
# Named for each phase, the backend stays even where the processor has no AMX. Its kernels are the stand-ins.
_SGLANG_FLAGS = (
    "--device cpu --host 127.0.0.1 --max-total-tokens 8192 --grammar-backend none "
    "--prefill-attention-backend intel_amx --decode-attention-backend intel_amx"
)


@dataclass(frozen=True)
class Engine:
    name: str  # as eaglekit names its release
    variable: str  # holds the Python of its environment
    program: str
    environment: dict
    flags: str

    def words(self, command, *, dtype=None):
        """Engines take a float32 target to half precision unless told a `dtype`. Only float32 gives exact counters."""
        *before, command = command.split(" && ")
        for step in before:  # it writes a file that the command names
            subprocess.run(step, shell=True, check=True)
        return [*shlex.split(command), *self.flags.split(), *(["--dtype", dtype] if dtype else [])]

    def server_environment(self, scratch):
        """SGLang meets through a file, because torch's TCP store would listen on every interface."""
        store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store"}
        return self.environment | store | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}

    @contextmanager
    def imported(self, python, logs):
        """Gives a function that runs one command, greedily, and answers as programs/forks.py describes."""
        reading, writing = os.pipe()
        environment = os.environ | self.environment | {"OMP_NUM_THREADS": "1"}
        arguments = [python, PROGRAMS / self.program, str(writing)]
        with (
            subprocess.Popen(
                arguments, stdin=subprocess.PIPE, env=environment, pass_fds=[writing], text=True
            ) as process,
            os.fdopen(reading) as answers,
        ):
            os.close(writing)

            def run(command, prompts, new_tokens, *, dtype=None, label="last", requests=None):
                words, log = self.words(command, dtype=dtype), str(Path(logs, f"{label}.log"))
                request = {
                    "words": words,
                    "prompts": prompts,
                    "new_tokens": new_tokens,
                    "log": log,
                    "requests": requests,
                }
                print(json.dumps(request), file=process.stdin, flush=True)
                return json.loads(answers.readline())

            yield run


def _vllm(runner):
    environment = _VLLM | {"VLLM_USE_V2_MODEL_RUNNER": str(int(runner == "gpu"))}
    return Engine(f"vllm@0.32+{runner}", "EAGLEKIT_VLLM_PYTHON", "serve_vllm.py", environment, _VLLM_FLAGS)


VLLM_CPU = _vllm("cpu")
VLLM_GPU = _vllm("gpu")
SGLANG = Engine("sglang@1.0", "EAGLEKIT_SGLANG_PYTHON", "serve_sglang.py", _SGLANG, _SGLANG_FLAGS)
ENGINES = {engine.name: engine for engine in (VLLM_CPU, VLLM_GPU, SGLANG)}
