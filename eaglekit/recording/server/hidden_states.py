"""A vLLM server that saves the target's hidden states for each request, in a folder that this machine can read."""

import fcntl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.formats.safetensors import read_safetensors
from eaglekit.io.local import Folder
from eaglekit.io.tensors import FLOATS, Tensor
from eaglekit.io.text import Json
from eaglekit.recording.server.connection import Connection, Transient, retried
from eaglekit.recording.server.vllm import first_item, is_aborted


@dataclass(frozen=True, slots=True)
class Reply:
    output: tuple[int, ...]
    states: Tensor  # [all the tokens but the last, layers, size]; it can be read until its file is removed


@dataclass(frozen=True, slots=True, kw_only=True)
class HiddenStateServer:
    connection: Connection
    model: str  # as requests name it
    vocab_size: int
    start_fix: str  # how to start a server that would do

    def refusal(self, why: str, code: Code = Code.RUN_FAILED) -> EaglekitError:
        return EaglekitError(code, f"The server at {self.connection.url} {why}.", self.start_fix)

    def _wait_for(self, path: Path) -> None:
        """The server writes the file after it has replied, and holds the lock until then."""
        try:
            with open(f"{path}.lock", "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
        except (OSError, ValueError) as error:
            message = f"The server saves its hidden states as {path}, which cannot be read here."
            fix = "Give it a shared_storage_path that this machine has under the same name, or run eaglekit beside it."
            raise EaglekitError(Code.RUN_FAILED, message, fix) from error

    def _states(self, path: Path, tokens: Sequence[int]) -> Tensor:
        """Only a file that holds this very request is taken for the server's."""
        self._wait_for(path)
        if not path.is_file():
            raise self.refusal(f"did not write {path}; see its log")
        tensors, _ = read_safetensors(Folder(path.parent, (path.name,)), path.name)
        states, ids = tensors.get("hidden_states"), tensors.get("token_ids")
        if not (states and ids) or ids.array().tolist() != list(tokens):
            raise self.refusal(f"names {path}, which does not hold the hidden states of this request and its answer")
        if states.dtype not in FLOATS or len(states.shape) != 3 or states.rows != len(tokens):
            raise self.refusal(f"saves hidden states of the shape {list(states.shape)} for {len(tokens)} tokens")
        return states

    def _answer(self, prompt: Sequence[int], sampling: Json) -> tuple[Path, Reply]:
        body = sampling | {"model": self.model, "prompt": list(prompt), "return_token_ids": True}
        saving = {"kv_transfer_params": {"include_output_tokens": True}}
        answer = self.connection.json("/v1/completions", body | saving)
        output = first_item(answer, "choices").integers("token_ids")
        stated = answer.section("kv_transfer_params").text("hidden_states_path")
        tokens = [*prompt, *output[:-1]]
        if is_aborted(answer):
            with suppress(EaglekitError):  # it may have saved nothing
                self._states(Path(stated or ""), tokens)
                _remove(Path(stated or ""))
            raise Transient(f"The server at {self.connection.url} aborted an answer.")
        if not (stated and output):
            raise self.refusal("does not save hidden states")
        return Path(stated), Reply(output, self._states(Path(stated), tokens))

    @contextmanager
    def ask(self, prompt: Sequence[int], sampling: Json) -> Iterator[Reply]:
        """The server's files for this request are removed afterwards."""
        path, reply = retried(lambda: self._answer(prompt, sampling))
        try:
            if not all(0 <= token < self.vocab_size for token in reply.output):
                raise self.refusal(f"answered with a token id outside the target's {self.vocab_size}")
            yield reply
        finally:
            _remove(path)


def _remove(path: Path) -> None:
    try:
        path.unlink()
        Path(f"{path}.lock").unlink()
    except OSError as error:
        message = f"Cannot remove the server's {path}: {error.strerror}. Its folder would fill up."
        raise EaglekitError(Code.RUN_FAILED, message, "Let this user write in that folder.") from error
