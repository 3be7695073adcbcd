"""A stand-in for a vLLM that saves hidden states, computed by transformers. It replies, then writes the file."""

import contextlib
import fcntl
import json
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from threading import Event, Lock

import torch
from safetensors.torch import save_file

from tests.support import oracle
from tests.support.servers import listening


@dataclass
class Features:
    model: object
    folder: Path
    root: str
    layer_ids: tuple = (2, 4, 5, 8)
    name: str = "features-at-2-4-5-8"
    answers_left: float = float("inf")
    stated_path: Path | None = None
    faults: dict = field(default_factory=dict)  # by a request's number: a status, dropped, hang, abort or bad id
    asked: int = 0
    is_hanging: Event = field(default_factory=Event)
    released: Event = field(default_factory=Event)
    prompts: list = field(default_factory=list)
    most_at_once: int = 0
    running: int = 0
    computing: Lock = field(default_factory=Lock)

    def complete(self, request):
        tokens = list(request["prompt"])
        for _ in range(request["max_tokens"]):
            logits, hidden = oracle.target_pass(self.model, torch.tensor([tokens]))
            tokens.append(int(logits[0, -1].argmax()))
            if tokens[-1] == 1 and not request.get("ignore_eos"):
                break
        states = torch.stack([hidden[layer_id][0] for layer_id in self.layer_ids], dim=1)
        return tokens[len(request["prompt"]) :], {"hidden_states": states, "token_ids": torch.tensor(tokens[:-1])}


class Handler(BaseHTTPRequestHandler):
    state = None

    def reply(self, status, body):
        raw = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(raw)))
        self.end_headers()
        self.wfile.write(raw)

    def do_GET(self):
        pages = {"/v1/models": {"data": [{"id": self.state.name, "root": self.state.root, "max_model_len": 200}]}}
        self.reply(200 if self.path in pages else 404, pages.get(self.path))

    def do_POST(self):
        state, request = self.state, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions":
            return self.reply(404, None)
        state.running += 1
        with state.computing:
            state.most_at_once, state.running = max(state.most_at_once, state.running), state.running - 1
            state.asked += 1
            fault = state.faults.get(state.asked)
            if isinstance(fault, int):
                return self.reply(fault, None)
            if fault == "hang":
                state.is_hanging.set()
                state.released.wait(120)
            if fault in ("hang", "dropped"):
                return None
            state.answers_left -= 1
            if state.answers_left < 0:
                return self.reply(500, None)
            state.prompts.append(request["prompt"])
            output, tensors = state.complete(request | ({"max_tokens": 2} if fault == "abort" else {}))
        choice = {"token_ids": output, "finish_reason": "abort" if fault == "abort" else "length"}
        if fault == "bad id":
            output[-1] = 10**6
        path = state.folder / f"{uuid.uuid4()}.safetensors"
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            saved = {"hidden_states_path": str(state.stated_path or path)}
            self.reply(200, {"choices": [choice], "kv_transfer_params": saved})
            time.sleep(0.02)
            return save_file(tensors, path)


@contextlib.contextmanager
def serving_features(state):
    state.folder.mkdir(exist_ok=True)
    with listening(type("Bound", (Handler,), {"state": state})) as url:
        yield url
