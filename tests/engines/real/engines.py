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
        environment = os.environ | self.environment | {"OMP_NUM_THREADS": "1", "VLLM_CONFIGURE_LOGGING": "0"}
        arguments = [python, PROGRAMS / self.program, str(writing)]
        with (
            subprocess.Popen(
                arguments, stdin=subprocess.PIPE, env=environment, pass_fds=[writing], text=True
            ) as process,
            os.fdopen(reading) as answers,
        ):
            os.close(writing)

            def run(command, prompts, new_tokens, *, dtype=None, label="last", requests=None, flags=()):
                words, log = self.words(command, dtype=dtype), str(Path(logs, f"{label}.log"))
                request = {
                    "words": [*words, *flags],
                    "prompts": prompts,
                    "new_tokens": new_tokens,
                    "log": log,
                    "requests": requests,
                }
                print(json.dumps(request), file=process.stdin, flush=True)
                return json.loads(answers.readline())

            yield run


def _vllm(name, variable, **environment):
    if name.endswith("+gpu"):
        environment["TRITON_INTERPRET"] = "1"
    return Engine(name, variable, "serve_vllm.py", _VLLM | environment, _VLLM_FLAGS)


VLLM_CPU = _vllm("vllm@0.32+cpu", "EAGLEKIT_VLLM_PYTHON", VLLM_USE_V2_MODEL_RUNNER="0")
VLLM_GPU = _vllm("vllm@0.32+gpu", "EAGLEKIT_VLLM_PYTHON", VLLM_USE_V2_MODEL_RUNNER="1")
# Given Triton, 0.27 chooses its runner as on a GPU: the older one for a target with experts.
_OLDER_VLLM = [_vllm(f"vllm@0.27+{runner}", "EAGLEKIT_VLLM_027_PYTHON") for runner in ("cpu", "gpu")]
SGLANG = Engine("sglang@1.0", "EAGLEKIT_SGLANG_PYTHON", "serve_sglang.py", _SGLANG, _SGLANG_FLAGS)
HEAD_ENGINES = {engine.name: engine for engine in (VLLM_CPU, VLLM_GPU, SGLANG)}  # those that run MTP heads
ENGINES = HEAD_ENGINES | {engine.name: engine for engine in _OLDER_VLLM}
