"""A loaded target, and the loop that takes conversations through it turn by turn and batch by batch."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from eaglekit.decode.batching import halving, plan_batches
from eaglekit.decode.device import Place
from eaglekit.decode.loading import load_config, load_model
from eaglekit.decode.requests import Encoder, Request
from eaglekit.decode.settings import Settings
from eaglekit.decode.target_files import target_files
from eaglekit.decode.target_model import TargetModel
from eaglekit.decode.trace import Recording
from eaglekit.files import libc
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.recipe.options import Runtime
from eaglekit.target import Target

Advanced = Callable[[float], None]
Work = Callable[[Sequence[Request], Advanced], Iterable[Recording]]


def output_tokens(recording: Recording) -> list[int]:
    start = recording.answer.prompt_tokens
    tokens: list[int] = recording.tokens.read(start, start + recording.answer.output_tokens).tolist()
    return tokens


@dataclass(frozen=True, slots=True)
class Session:
    model: TargetModel
    encoder: Encoder
    runtime: Runtime
    links: tempfile.TemporaryDirectory[str]  # to the target's files; removed with the session

    def run(
        self,
        conversations: Sequence[Conversation],
        work: Work,
        *,
        room: int,
        boundaries: int,
        label: str,
        progress: Progress,
        done: Iterable[Recording] = (),
    ) -> None:
        """Hand every request that is not `done` to `work`. A later turn is built on the earlier turns' answers."""
        place, total = self.model.place, sum(len(conversation.asked) for conversation in conversations)
        answers = {recording.answer.key: output_tokens(recording) for recording in done}
        # Features are held twice while a batch is being written out.
        cell_bytes = self.model.cell_bytes + 2 * boundaries * self.model.target.width * place.dtype.itemsize

        def run(batch: Sequence[Request]) -> None:
            recordings = work(batch, lambda finished: progress(label, len(answers) + finished, total))
            answers.update((recording.answer.key, output_tokens(recording)) for recording in recordings)
            del recordings
            libc.trim_heap()

        for turn in range(max((len(conversation.asked) for conversation in conversations), default=0)):
            requests = [
                self.encoder.request(c, turn, [answers[c.index, earlier] for earlier in range(turn)])
                for c in conversations
                if turn < len(c.asked)
            ]
            # Planned with the finished requests too, so that a resumed run forms the batches of an unbroken one.
            planned = plan_batches(requests, lambda r: len(r.tokens) + room, cell_bytes, place, self.runtime.batch_size)
            halving(([request for request in batch if request.key not in answers] for batch in planned), run, place)


def open_session(target: Target, settings: Settings, place: Place, runtime: Runtime) -> Session:
    links = tempfile.TemporaryDirectory(prefix="eaglekit-target-")
    folder = target_files(target).link_into(Path(links.name))
    config = load_config(target, folder, runtime)
    encoder = Encoder(target, folder, config, settings, trusted=runtime.trust_remote_code)
    model = TargetModel(load_model(target, folder, config, place, runtime), target, place)
    return Session(model, encoder, runtime, links)
