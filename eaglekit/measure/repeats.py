"""Equal greedy requests get equal answers. They weigh more in a figure, as in a server's, but are one sample."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from eaglekit.files.text import digest
from eaglekit.runner.answers import Recording, RequestKey
from eaglekit.runner.settings import Settings


def request_digests(recordings: Iterable[Recording], settings: Settings) -> dict[RequestKey, str]:
    """Empty where answers are sampled here. A logged answer, or one about an image, is not settled by the prompt's
    tokens, so it counts too."""
    if not (settings.greedy or settings.is_logged):
        return {}
    digests = {}
    for recording in recordings:
        output = recording.output_ids() if settings.is_logged or recording.answer.images else None
        digests[recording.answer.key] = digest([recording.prompt_ids(), output])
    return digests


def repeated_conversations(digests: Mapping[RequestKey, str]) -> dict[int, int]:
    """For each conversation whose every turn equals an earlier one's, that earlier one."""
    turns = defaultdict(list)
    for (conversation, _), each in sorted(digests.items()):
        turns[conversation].append(each)
    firsts: dict[tuple[str, ...], int] = {}
    found = {conversation: firsts.setdefault(tuple(its), conversation) for conversation, its in turns.items()}
    return {conversation: first for conversation, first in found.items() if first != conversation}
