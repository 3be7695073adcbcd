"""An SGLang server. Its counts come with each answer, so other traffic cannot disturb them."""

from collections.abc import Sequence

from eaglekit.io.fields import Fields
from eaglekit.io.text import Json
from eaglekit.progress import Progress
from eaglekit.recording.server.connection import Connection, ServerCounts, TokenIds, Transient, ask_each, retried

INFO_PAGES = ("/server_info", "/get_server_info")


def _rounds(counts: Fields) -> int:
    return counts.integer("spec_verify_ct") or 0


def _accepted(counts: Fields) -> int:
    for key in ("spec_num_correct_drafts", "spec_accept_token_num"):
        if (stated := counts.integer(key)) is not None:
            return stated
    # The prefill and each round give one token of the target's own.
    return max(0, (counts.integer("completion_tokens") or 0) - 1 - _rounds(counts))


def ask(
    connection: Connection, info: Fields, prompts: Sequence[TokenIds], sampling: Json, progress: Progress
) -> ServerCounts:
    parameters = dict(sampling)
    parameters["max_new_tokens"] = parameters.pop("max_tokens")

    def generate(ids: TokenIds) -> Fields:
        answer = connection.json("/generate", {"input_ids": ids, "sampling_params": parameters})
        if answer.section("meta_info").section("finish_reason").text("type") == "abort":
            raise Transient(f"{connection.url} aborted an answer.")
        return answer

    answers = ask_each(lambda ids: retried(lambda: generate(ids)), prompts, progress)
    counts = [answer.section("meta_info") for answer in answers]
    return ServerCounts(
        drafts=sum(map(_rounds, counts)),
        accepted=sum(map(_accepted, counts)),
        k=info.integer("speculative_num_steps"),
        outputs=[answer.integers("output_ids") for answer in answers],
        model=info.text("model_path"),
    )
