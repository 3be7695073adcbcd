"""What is to be recorded, by the local target or by a server."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from eaglekit.findings import Code, EaglekitError
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.runner.answers import Answer, Recording, RequestKey


@dataclass(frozen=True, slots=True, kw_only=True)
class Assignment:
    conversations: Sequence[Conversation]
    boundaries: tuple[int, ...]
    max_k: int
    done: Sequence[Recording]  # by a run that was interrupted
    keep: Callable[[Sequence[Recording]], None]  # stores new recordings
    progress: Progress


def unanswered(conversations: Iterable[Conversation], answers: Iterable[Answer]) -> tuple[RequestKey, ...]:
    """After a whole run, these are the requests that were skipped."""
    keys = {(each.index, turn) for each in conversations for turn in range(len(each.asked))}
    return tuple(sorted(keys - {answer.key for answer in answers}))


def require_answers(count: int) -> None:
    if not count:
        fix = "Lower --max-new-tokens, or extend the context with --rope-scaling."
        raise EaglekitError(Code.BAD_OPTION, "Every prompt is too long for the target's context.", fix)
