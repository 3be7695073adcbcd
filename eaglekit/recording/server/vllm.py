"""A vLLM server. Its counters are shared by all its clients, so ours are the rise during the run."""

import math
import time
from collections import Counter
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.progress import Progress
from eaglekit.recording.server.bodies import vllm_body
from eaglekit.recording.server.connection import Asked, Connection, ServerCounts, ask_each

INFO_PAGES = ("/version",)
_POSITIONS = "positions"  # that it has a counter for, which is its k; under a grammar, rounds count fewer drafts
_PAUSES = (0.0, 0.2, 0.5, 1.0, 2.0, 5.0)  # vLLM publishes a request's counts a moment after answering it


def first_item(answer: Fields, key: str) -> Fields:
    items = answer.values.get(key)
    first = items[0] if isinstance(items, list) and items else None
    return Fields({key: first}, answer.name).section(key)


def is_aborted(answer: Fields) -> bool:
    return first_item(answer, "choices").text("finish_reason") in ("abort", "error")


def listed_models(connection: Connection) -> list[Fields]:
    answer = connection.json("/v1/models")
    items = answer.values.get("data")
    if not isinstance(items, list) or not items:
        raise EaglekitError(Code.RUN_FAILED, f"{connection.url} lists no model.", "Give the server's root address.")
    return [Fields({"data": item}, answer.name).section("data") for item in items]


def _metrics(connection: Connection) -> Counter[str]:
    """By name, without the prefix and `_total`, and summed over labels."""
    try:
        families = list(text_string_to_metric_families(connection.text("/metrics")))
    except ValueError as error:
        message = f"{connection.url}/metrics is not in Prometheus' format."
        raise EaglekitError(Code.RUN_FAILED, message, "Give the server's root address.") from error
    sums: Counter[str] = Counter()
    for family in families:
        for sample in family.samples:
            if sample.name.startswith("vllm:") and math.isfinite(sample.value):
                sums[sample.name.removeprefix("vllm:").removesuffix("_total")] += int(sample.value)
            if sample.name.startswith("vllm:spec_decode_") and sample.labels.get("position", "").isdecimal():
                sums[_POSITIONS] = max(sums[_POSITIONS], int(sample.labels["position"]) + 1)
    return sums


def _metrics_after(connection: Connection, *, requests: int) -> Counter[str]:
    """Once the server has counted this many requests, or has had time enough to."""
    for pause in _PAUSES:
        time.sleep(pause)
        metrics = _metrics(connection)
        if metrics["request_success"] >= requests:
            break
    return metrics


def _is_busy(metrics: Counter[str]) -> bool:
    return bool(metrics["num_requests_running"] or metrics["num_requests_waiting"])


def ask(connection: Connection, _info: Fields, prompts: Sequence[Asked], progress: Progress) -> ServerCounts:
    model = first_item(connection.json("/v1/models"), "data")

    def complete(asked: Asked) -> Fields:
        ids, sampling = asked
        body = vllm_body(sampling) | {"model": model.text("id"), "return_token_ids": True, "prompt": ids}
        answer = connection.json("/v1/completions", body)
        if is_aborted(answer):  # asking again would not take its drafts out of the counters
            raise EaglekitError(Code.RUN_FAILED, f"{connection.url} aborted an answer.", "See its log, and run again.")
        return answer

    before = _metrics(connection)
    answers = ask_each(complete, prompts, progress)
    after = _metrics_after(connection, requests=before["request_success"] + len(prompts))

    rise = after - before
    drafts = rise["spec_decode_num_drafts"]
    k = after[_POSITIONS] or (round(rise["spec_decode_num_draft_tokens"] / drafts) if drafts else None)
    our_tokens = sum(answer.section("usage").integer("completion_tokens") or 0 for answer in answers)
    cut_off_tokens = len(prompts) * (k or 0)  # the last round's accepted tokens may be counted before they are cut off
    others_finished = rise["request_success"] != len(prompts)
    others_generated = rise["generation_tokens"] > our_tokens + cut_off_tokens
    return ServerCounts(
        drafts=drafts,
        accepted=rise["spec_decode_num_accepted_tokens"],
        k=k,
        outputs=[first_item(answer, "choices").integers("token_ids") for answer in answers],
        model=model.text("root"),
        other_traffic=others_finished or others_generated or _is_busy(before) or _is_busy(after),
    )
