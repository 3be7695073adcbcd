"""A trace recorded through a running vLLM, which answers and supplies the hidden states."""

import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.vllm.launch import extraction_command
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.torch import from_torch, read_torch
from eaglekit.io.tensors import from_array
from eaglekit.options import Options, require
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.recording.recorder import Recorder
from eaglekit.recording.server.bodies import vllm_body
from eaglekit.recording.server.confirmation import Confirmer, is_named_like
from eaglekit.recording.server.connection import Connection, ask_each
from eaglekit.recording.server.hidden_states import HiddenStateServer, Reply
from eaglekit.recording.server.lm_head import load_lm_head, with_local_vocab_weights
from eaglekit.recording.server.vllm import listed_models
from eaglekit.recording.sizing import served_sizer
from eaglekit.target.encode.encoder import Request
from eaglekit.target.logged.likelihood import Scored, logged_recording, logged_recordings, scored_positions
from eaglekit.target.session import Assignment, open_files, unanswered
from eaglekit.trace.records import Recording, RequestKey

_REQUESTS_AT_ONCE = 64


def _layers_to_save(layer_ids: Sequence[int], target: Target) -> list[int]:
    """The final state is the last layer's output after the final norm, which is applied here."""
    if "hc_mult" in target.text:  # it saves their mean, from which no final state follows
        message = f"A server does not give the several residual streams of a {target.model_type} target."
        raise EaglekitError(Code.UNSUPPORTED, message, "Record without --server.")
    return sorted({target.num_layers if layer_id == FINAL else layer_id for layer_id in layer_ids})


def _connect(connection: Connection, target: Target, start_fix: str) -> tuple[HiddenStateServer, list[Fields]]:
    try:
        models = listed_models(connection)
    except EaglekitError as error:
        if error.__cause__ is None:
            raise
        raise EaglekitError(Code.RUN_FAILED, error.finding.message, start_fix) from error
    chosen = next((model for model in models if is_named_like(model, target)), models[0])
    return HiddenStateServer(
        connection=connection, model=chosen.text("id") or "", vocab_size=target.vocab_size, start_fix=start_fix
    ), models


class ServedTarget(Recorder):
    """Making one asks the server, and raises unless that would do."""

    def __init__(
        self,
        deployment: Deployment,
        options: Options,
        progress: Progress,
        *,
        connection: Connection,
        layer_ids: Sequence[int],
    ) -> None:
        super().__init__(deployment, options, progress)
        target, settings = deployment.target, deployment.settings
        needed = _layers_to_save(layer_ids, target)
        images = (message.images for each in self.conversations for message in each.messages)
        require(not settings.as_sglang, "--server records through vLLM, whose sampling is not SGLang's.")
        require(not any(images), "--server sends token ids, so it takes no images.")
        self._server, models = _connect(connection, target, f"Start it with: {extraction_command(deployment, needed)}")
        self._scratch = tempfile.TemporaryDirectory(prefix="eaglekit-tables-")
        self.target = with_local_vocab_weights(target, Path(self._scratch.name))
        self._turn = threading.Lock()
        self._has_ended = False

        trusted = options.runtime.trust_remote_code
        lengths = [target.context_length, *(model.size("max_model_len") for model in models)]
        room = min(filter(None, lengths), default=1 << 20) - deployment.max_k
        self._files = open_files(replace(target, context_length=room), settings, options)
        self._lm_head = load_lm_head(self.target, self._files.config, trusted=trusted)
        confirmer = Confirmer(
            server=self._server,
            models=models,
            target=target,
            encoder=self._files.encoder,
            lm_head=self._lm_head,
        )
        self._confirmed = confirmer.confirm(needed)
        if options.runtime.dtype not in ("auto", self._confirmed.dtype):
            raise self._server.refusal(f"computes in {self._confirmed.dtype}, not {options.runtime.dtype}")
        self.sizer = served_sizer(self.target, options, self.dtype_name, lambda: self._files.encoder, self.budget)

    @property
    def dtype_name(self) -> str:
        return self._confirmed.dtype

    @cached_property
    def _version(self) -> str | None:
        return self._server.connection.json("/version", optional=True).text("version")

    @property
    def details(self) -> Mapping[str, object]:
        return {**super().details, "device": "server", "server": self._version}

    def _state(self, states: Tensor, layer_id: int) -> Tensor:
        saved = self._confirmed.layer_ids
        if layer_id == FINAL:
            return self._lm_head.final_states(states[:, saved.index(self.target.num_layers)]).to(states.dtype)
        return states[:, saved.index(layer_id)]

    def _read(self, reply: Reply) -> Tensor:
        if reply.states.shape[1:] != (len(self._confirmed.layer_ids), self.target.hidden_size):
            raise self._server.refusal("has changed since the recording began")
        return read_torch(reply.states)

    def _hidden_states(self, states: Tensor, assignment: Assignment) -> Tensor:
        return torch.stack([self._state(states, layer_id) for layer_id in assignment.layer_ids])

    def _generate(self, request: Request, assignment: Assignment) -> Recording:
        """Engines count drafts past a stop token, so an answer that stops is continued by a second request. That one
        has the answer for its prompt, and so no presence or frequency penalty on it. A grammar ends with its answer."""
        encoder, sampling, past_the_end = self._files.encoder, request.sampling, assignment.max_k - 1
        longer = replace(sampling, max_new_tokens=sampling.max_new_tokens + past_the_end, stop=())
        with self._server.ask(request.tokens, vllm_body(longer)) as reply:
            output = reply.output
            with self._in_turn():
                length = encoder.answer_length(request, output) or len(output)
            if lacking := max(0, length + past_the_end - len(output)):
                further = replace(
                    longer, max_new_tokens=lacking, min_tokens=0, ignore_eos=True, stop_token_ids=(), grammar=None
                )
                with self._server.ask([*request.tokens, *output], vllm_body(further)) as continued:
                    output += continued.output
            with self._in_turn():
                hidden_states = self._hidden_states(self._read(reply)[: len(request.tokens) + length - 2], assignment)
                tokens = np.array([*request.tokens, *output[: length + past_the_end]], np.int32)
                answer = encoder.answer(request, output[:length], output[length : length + past_the_end])
                recording = Recording(answer, from_array(tokens), from_torch(hidden_states))
                assignment.keep([recording])
        return recording

    def _read_logged(self, request: Request, assignment: Assignment) -> Recording:
        encoder, lookahead = self._files.encoder, assignment.max_k
        sampling = vllm_body(replace(request.sampling, max_new_tokens=1, min_tokens=0, grammar=None))
        with self._server.ask([*request.tokens, *request.logged], sampling) as reply, self._in_turn():
            states = self._read(reply)
            hidden_states = self._hidden_states(states, assignment)
            if self.target.num_layers in self._confirmed.layer_ids:
                scored = Scored(request, hidden_states, self._state(states[scored_positions(request)], FINAL).float())
                (recording,) = logged_recordings(encoder, [scored], self._lm_head.logits, lookahead)
            else:
                recording = logged_recording(
                    encoder,
                    request,
                    hidden_states=hidden_states,
                    following=reply.output[0],
                    lookahead=lookahead,
                    fit=None,
                )
            assignment.keep([recording])
        return recording

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """One request's hidden states at a time are in memory, and a tokenizer serves one thread at a time."""
        with self._turn:
            if self._has_ended:
                raise CancelledError
            yield

    def _record_conversation(
        self, conversation: Conversation, done: Mapping[RequestKey, Recording], assignment: Assignment
    ) -> None:
        answers: list[list[int]] = []
        record = self._read_logged if conversation.is_logged else self._generate
        for turn in range(len(conversation.asked)):
            recording = done.get((conversation.index, turn))
            if not recording:
                with self._in_turn():
                    request = self._files.encoder.request(conversation, turn, answers)
                if request is None and not conversation.is_logged:
                    return
                recording = record(request, assignment) if request else None
            answers += [recording.output_ids()] if recording else []

    def answer(self, assignment: Assignment) -> None:
        done = {recording.answer.key: recording for recording in assignment.done}
        record = partial(self._record_conversation, done=done, assignment=assignment)
        at_once = self.options.runtime.batch_size or _REQUESTS_AT_ONCE
        unfinished = {
            conversation
            for conversation, _ in unanswered(assignment.conversations, (each.answer for each in assignment.done))
        }
        left = [each for each in assignment.conversations if each.index in unfinished]

        def progress(label: str, count: float, _: float) -> None:
            assignment.progress(label, len(assignment.conversations) - len(left) + count, len(assignment.conversations))

        try:
            ask_each(record, left, progress, at_once)
        finally:
            with self._turn:  # after a signal, a late answer must not be stored
                self._has_ended = True
