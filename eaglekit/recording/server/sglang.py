"""An SGLang server. Its counts come with each answer, so other traffic cannot disturb them."""

from collections.abc import Sequence

from eaglekit.io.fields import Fields
from eaglekit.progress import Progress
from eaglekit.recording.server.bodies import sglang_body
from eaglekit.recording.server.connection import Asked, Connection, ServerCounts, Transient, ask_each, retried

INFO_PAGES = ("/server_info", "/get_server_info")


def _rounds(counts: Fields) -> int:
    return counts.integer("spec_verify_ct") or 0


def _accepted(counts: Fields) -> int:
    for key in ("spec_num_correct_drafts", "spec_accept_token_num"):
        if (stated := counts.integer(key)) is not None:
            return stated
    # The prefill and each round give one token of the target's own.
    return max(0, (counts.integer("completion_tokens") or 0) - 1 - _rounds(counts))


def _depth(info: Fields) -> int | None:
    """A block drafter takes one step, whatever its k."""
    steps, tokens = info.integer("speculative_num_steps"), info.integer("speculative_num_draft_tokens")
    is_chain = (info.integer("speculative_eagle_topk") or 1) == 1
    return tokens - 1 if tokens and is_chain else steps


def ask(connection: Connection, info: Fields, prompts: Sequence[Asked], progress: Progress) -> ServerCounts:
    def generate(asked: Asked) -> Fields:
        ids, sampling = asked
        answer = connection.json("/generate", {"input_ids": ids, "sampling_params": sglang_body(sampling)})
        if answer.section("meta_info").section("finish_reason").text("type") == "abort":
            raise Transient(f"{connection.url} aborted an answer.")
        return answer

    answers = ask_each(lambda asked: retried(lambda: generate(asked)), prompts, progress)
    counts = [answer.section("meta_info") for answer in answers]
    return ServerCounts(
        drafts=sum(map(_rounds, counts)),
        accepted=sum(map(_accepted, counts)),
        k=_depth(info),
        outputs=[answer.integers("output_ids") for answer in answers],
        model=info.text("model_path"),
    )
