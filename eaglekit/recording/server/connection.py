"""JSON over HTTP, to the one address that the user gave."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

import httpx

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.privacy import in_hub_cache, is_local
from eaglekit.io.text import Json, parse_json
from eaglekit.progress import Progress
from eaglekit.sampling import Sampling

KEY_VARIABLE = "EAGLEKIT_SERVER_KEY"
_REQUESTS_AT_ONCE = 16
_ANSWER_SECONDS = 1800
_PROBE_SECONDS = 30
_RETRY_PAUSES = (0.25, 1, 2, 4, 8, 16)  # seconds
_BUSY = (408, 429, 502, 503, 504)

Asked = tuple[Sequence[int], Sampling]  # a prompt's token ids, and its settings
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class ServerCounts:
    """What a server answered and counted."""

    drafts: int
    accepted: int
    k: int | None
    outputs: list[tuple[int, ...]]
    model: str | None  # the folder or Hub id that it was started on
    other_traffic: bool = False


class Transient(EaglekitError):
    """A server that is busy, drops a connection or aborts an answer may do better the next time."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.RUN_FAILED, message, "See the server's log. If it is busy, lower --batch-size.")


def retried(ask: Callable[[], Result]) -> Result:
    for pause in _RETRY_PAUSES:
        with suppress(Transient):
            return ask()
        time.sleep(pause)
    try:
        return ask()
    except Transient as error:  # so that no caller tries it all again
        raise EaglekitError(Code.RUN_FAILED, error.finding.message, error.finding.fix) from None


def names_target(stated: str, target: Target) -> bool:
    """A last part alone says nothing: every training run has a `model`, and a fine-tune keeps its base's name."""
    if is_local(stated) and is_local(target.name) and os.path.samefile(stated, os.path.expanduser(target.name)):
        return True
    theirs, ours = ((in_hub_cache(name) or [os.path.normpath(name)])[0].lower() for name in (stated, target.name))
    return theirs == ours or (target.revision is not None and theirs.endswith(f"/{ours}"))


def _root_address(url: str) -> str:
    fix = f"Write it as http://HOST:PORT, and put any key in {KEY_VARIABLE}."
    refusal = EaglekitError(Code.BAD_OPTION, "--server needs a plain http or https address.", fix)
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise refusal from error
    is_web = parts.scheme in ("http", "https") and parts.host and parts.port != 0
    if not is_web or parts.userinfo or parts.query:
        raise refusal
    return str(parts.copy_with(fragment=None)).rstrip("/").removesuffix("/v1")


class Connection:
    """It follows no redirect, which would carry the key to another address."""

    def __init__(self, url: str) -> None:
        self.url = _root_address(url)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._client = httpx.Client(headers=headers, follow_redirects=False)

    def close(self) -> None:
        self._client.close()

    def _read(self, path: str, response: httpx.Response) -> bytes:
        if response.status_code in _BUSY:
            raise Transient(f"{self.url}{path} answered {response.status_code}.")
        if not response.is_success:
            fix = "See the server's log."
            if response.status_code in (401, 403):
                fix = f"Put its key in {KEY_VARIABLE}."
            raise EaglekitError(Code.RUN_FAILED, f"{self.url}{path} answered {response.status_code}.", fix)
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > limits.CONFIG_BYTES:
                message = f"The answer of {self.url}{path} is beyond the limit of {limits.CONFIG_BYTES >> 20} MiB."
                raise EaglekitError(Code.RUN_FAILED, message, "Check the address.")
        return bytes(content)

    def _text_once(self, path: str, body: Json | None, *, optional: bool) -> str:
        method, timeout = ("POST", _ANSWER_SECONDS) if body else ("GET", _PROBE_SECONDS)
        try:
            with self._client.stream(method, self.url + path, json=body, timeout=timeout) as response:
                if optional and response.status_code == 404:
                    return ""
                return self._read(path, response).decode(errors="replace")
        except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError) as error:
            raise Transient(f"The server at {self.url} dropped the connection.") from error
        except httpx.HTTPError as error:
            message = f"Cannot reach the server at {self.url} ({type(error).__name__})."
            raise EaglekitError(Code.RUN_FAILED, message, "Check that it is running.") from error

    def text(self, path: str, body: Json | None = None, *, optional: bool = False) -> str:
        """GET, or with a body POST. An `optional` page that is absent is empty."""
        return retried(lambda: self._text_once(path, body, optional=optional))

    def json(self, path: str, body: Json | None = None, *, optional: bool = False) -> Fields:
        name = f"The answer of {self.url}{path}"
        text = self.text(path, body, optional=optional)
        return Fields({"answer": parse_json(text or "{}", name)}, name).section("answer")


def ask_each(
    ask: Callable[[Item], Result], items: Sequence[Item], progress: Progress, at_once: int = _REQUESTS_AT_ONCE
) -> list[Result]:
    """The answers come in the order of the items. After a failure, the requests under way still finish. After a
    signal they do not: unlike an executor's, these threads are not waited for when the program exits."""
    pending, answers = deque(enumerate(items)), {}
    outcomes: SimpleQueue[Exception | None] = SimpleQueue()

    def work() -> None:
        with suppress(IndexError):  # none is left
            while True:
                index, item = pending.popleft()
                try:
                    answers[index] = ask(item)
                    outcomes.put(None)
                except Exception as error:
                    pending.clear()
                    outcomes.put(error)

    threads = [Thread(target=work, daemon=True) for _ in range(min(at_once, len(items)))]
    try:
        for thread in threads:
            thread.start()
        progress("Asking the server", 0, len(items))
        for count in range(1, len(items) + 1):
            if error := outcomes.get():
                for thread in threads:
                    thread.join()
                raise error
            progress("Asking the server", count, len(items))
    finally:
        pending.clear()
    return [answers[index] for index in range(len(items))]
