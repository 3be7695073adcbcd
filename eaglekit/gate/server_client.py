"""Send recorded prompts to a running vLLM or SGLang server, and read what it counted."""

import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from urllib.parse import urlsplit, urlunsplit

from eaglekit.decode.settings import Progress, Settings
from eaglekit.files import limits
from eaglekit.files.fields import Fields
from eaglekit.files.text import Json, parse_json
from eaglekit.findings import Code, EaglekitError

KEY_VARIABLE = "EAGLEKIT_SERVER_KEY"
_AT_ONCE = 16
_ANSWER_SECONDS, _PROBE_SECONDS = 1800, 30
_SETTLING = (0.0, 0.2, 0.5, 1.0, 2.0, 5.0)  # vLLM publishes a request's counts a moment after answering it
_SAMPLE = re.compile(r"^vllm:(\w+?)(?:_total)?(?:\{.*\})? ([\d.]+(?:e[+-]?\d+)?)(?: \d+)?$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Served:
    drafts: int
    accepted: int
    k: int | None
    outputs: list[tuple[int, ...]]
    other_traffic: bool = False


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to another address."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Server:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or parts.username or parts.query:
            fix = f"Write it as http://HOST:PORT, and put any key in {KEY_VARIABLE}."
            raise EaglekitError(Code.BAD_OPTION, "--server needs a plain http or https address.", fix)
        self.url = urlunsplit((parts.scheme, parts.netloc, parts.path.rstrip("/").removesuffix("/v1"), "", ""))
        self._info, self.engine = self._identify()
        self.version = self._info.text("version")

    def _call(self, path: str, body: Json | None = None, *, optional: bool = False) -> str:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key.strip()}"} if (key := os.environ.get(KEY_VARIABLE)) else {}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode() if body else None, headers)
        try:
            opener = urllib.request.build_opener(_NoRedirects)
            with opener.open(request, timeout=_ANSWER_SECONDS if body else _PROBE_SECONDS) as response:
                return str(response.read(limits.CONFIG_BYTES).decode(errors="replace"))
        except urllib.error.HTTPError as error:
            if optional and error.code == 404:
                return ""
            fix = f"Put its key in {KEY_VARIABLE}." if error.code in (401, 403) else "See the server's log."
            raise EaglekitError(Code.RUN_FAILED, f"{self.url}{path} answered {error.code}.", fix) from error
        except (HTTPException, OSError, ValueError) as error:
            message = f"Cannot reach the server at {self.url} ({type(getattr(error, 'reason', error)).__name__})."
            raise EaglekitError(Code.RUN_FAILED, message, "Check that it is running.") from error

    def _json(self, path: str, body: Json | None = None, *, optional: bool = False) -> Fields:
        name = f"The answer of {self.url}{path}"
        return Fields({"answer": parse_json(self._call(path, body, optional=optional) or "{}", name)}, name).section(
            "answer"
        )

    def _first(self, answer: Fields, key: str) -> Fields:
        items = answer.values.get(key)
        return Fields({key: items[0] if isinstance(items, list) and items else None}, answer.name).section(key)

    def _identify(self) -> tuple[Fields, str]:
        for path, engine in (("/version", "vllm"), ("/server_info", "sglang"), ("/get_server_info", "sglang")):
            if (info := self._json(path, optional=True)).values:
                return info, engine
        raise EaglekitError(
            Code.RUN_FAILED, f"{self.url} is neither vLLM nor SGLang.", "Give the server's root address."
        )

    def _each(
        self, ask: Callable[[Sequence[int]], Fields], prompts: Sequence[Sequence[int]], progress: Progress
    ) -> list[Fields]:
        pool, answers = ThreadPoolExecutor(_AT_ONCE), []
        try:
            for answer in pool.map(ask, prompts):
                answers.append(answer)
                progress("Asking the server", len(answers), len(prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return answers

    def _metrics(self) -> dict[str, int]:
        sums: dict[str, int] = {}
        for name, value in _SAMPLE.findall(self._call("/metrics")):
            sums[name] = sums.get(name, 0) + int(min(float(value), 1e18))
        return sums

    def _ask_vllm(self, prompts: Sequence[Sequence[int]], sampling: Json, progress: Progress) -> Served:
        model = self._first(self._json("/v1/models"), "data").text("id")
        body = sampling | {"model": model, "return_token_ids": True}
        before = self._metrics()
        answers = self._each(lambda ids: self._json("/v1/completions", body | {"prompt": ids}), prompts, progress)
        ours = sum(answer.section("usage").integer("completion_tokens") or 0 for answer in answers)
        for pause in _SETTLING:
            time.sleep(pause)
            after = self._metrics()
            rise = {name: count - before.get(name, 0) for name, count in after.items()}
            if rise.get("request_success", 0) >= len(prompts):
                break
        busy = any(seen.get(f"num_requests_{state}") for seen in (before, after) for state in ("running", "waiting"))
        # The last round's accepted tokens may be counted before they are cut off.
        drafts, drafted = rise.get("spec_decode_num_drafts", 0), rise.get("spec_decode_num_draft_tokens", 0)
        k = round(drafted / drafts) if drafts else None
        others = rise.get("request_success") != len(prompts) or rise.get("generation_tokens", 0) > ours + len(
            prompts
        ) * (k or 0)
        outputs = [self._first(answer, "choices").integers("token_ids") for answer in answers]
        return Served(drafts, rise.get("spec_decode_num_accepted_tokens", 0), k, outputs, busy or others)

    def _ask_sglang(self, prompts: Sequence[Sequence[int]], sampling: Json, progress: Progress) -> Served:
        """Its counts come with each answer, so other traffic cannot disturb them."""
        sampling = {key.replace("max_tokens", "max_new_tokens"): value for key, value in sampling.items()}
        answers = self._each(
            lambda ids: self._json("/generate", {"input_ids": ids, "sampling_params": sampling}), prompts, progress
        )
        drafts = accepted = 0
        for counts in (answer.section("meta_info") for answer in answers):
            rounds = counts.integer("spec_verify_ct") or 0
            stated = (counts.integer(key) for key in ("spec_num_correct_drafts", "spec_accept_token_num"))
            emitted = max(0, (counts.integer("completion_tokens") or 0) - 1 - rounds)
            drafts, accepted = drafts + rounds, accepted + next((n for n in stated if n is not None), emitted)
        return Served(
            drafts, accepted, self._info.integer("speculative_num_steps"), [a.integers("output_ids") for a in answers]
        )

    def ask(self, prompts: Sequence[Sequence[int]], settings: Settings, progress: Progress) -> Served:
        # Everything is stated, or the server would take defaults from the target's generation config. No seed is
        # sent: vLLM's CPU build crashes on one when a drafter is loaded.
        sampling = {
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        return (self._ask_vllm if self.engine == "vllm" else self._ask_sglang)(prompts, sampling, progress)
