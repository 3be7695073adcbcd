"""JSON over HTTP, to the one address that the user gave."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx

from eaglekit.files import limits
from eaglekit.files.fields import Fields
from eaglekit.files.text import Json, parse_json
from eaglekit.findings import Code, EaglekitError
from eaglekit.progress import Progress

KEY_VARIABLE = "EAGLEKIT_SERVER_KEY"
_REQUESTS_AT_ONCE = 16
_ANSWER_SECONDS = 1800
_PROBE_SECONDS = 30

TokenIds = Sequence[int]


@dataclass(frozen=True, slots=True)
class Served:
    """What a server answered and counted."""

    drafts: int
    accepted: int
    k: int | None
    outputs: list[tuple[int, ...]]
    other_traffic: bool = False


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

    def text(self, path: str, body: Json | None = None, *, optional: bool = False) -> str:
        """GET, or with a body POST. An `optional` page that is absent is empty."""
        method, timeout = ("POST", _ANSWER_SECONDS) if body else ("GET", _PROBE_SECONDS)
        try:
            with self._client.stream(method, self.url + path, json=body, timeout=timeout) as response:
                if optional and response.status_code == 404:
                    return ""
                return self._read(path, response).decode(errors="replace")
        except httpx.HTTPError as error:
            message = f"Cannot reach the server at {self.url} ({type(error).__name__})."
            raise EaglekitError(Code.RUN_FAILED, message, "Check that it is running.") from error

    def json(self, path: str, body: Json | None = None, *, optional: bool = False) -> Fields:
        name = f"The answer of {self.url}{path}"
        text = self.text(path, body, optional=optional)
        return Fields({"answer": parse_json(text or "{}", name)}, name).section("answer")


def ask_each(ask: Callable[[TokenIds], Fields], prompts: Sequence[TokenIds], progress: Progress) -> list[Fields]:
    """Several at a time. The answers come in the order of the prompts."""
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    answers = []
    try:
        for answer in pool.map(ask, prompts):
            answers.append(answer)
            progress("Asking the server", len(answers), len(prompts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return answers
