"""A loaded target, and the loop that takes conversations through it turn by turn and batch by batch."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from eaglekit.files import libc
from eaglekit.models.device import Placement
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.recipe.options import Runtime
from eaglekit.runner.answers import Recording
from eaglekit.runner.batching import plan_batches, run_halving
from eaglekit.runner.generate import Advanced, Generator
from eaglekit.runner.loading import load_config, load_model
from eaglekit.runner.requests import Encoder, Request
from eaglekit.runner.settings import Settings
from eaglekit.runner.target_files import target_files
from eaglekit.runner.target_model import TargetModel
from eaglekit.spec.target import Target

AnswerBatch = Callable[[Sequence[Request], Advanced], Iterable[Recording]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Session:
    model: TargetModel
    encoder: Encoder
    batch_size: int | None
    links: tempfile.TemporaryDirectory[str]  # to the target's files; removed with the session

    def generator(self, boundaries: tuple[int, ...], lookahead: int) -> Generator:
        return Generator(model=self.model, encoder=self.encoder, boundaries=boundaries, lookahead=lookahead)

    def _cell_bytes(self, boundary_count: int) -> int:
        """What one token takes. Its features are held twice while a batch is being written out."""
        feature_bytes = boundary_count * self.model.target.hidden_size * self.model.placement.dtype.itemsize
        return self.model.cell_bytes + 2 * feature_bytes

    def run(
        self,
        conversations: Sequence[Conversation],
        answer_batch: AnswerBatch,
        *,
        room: int,
        boundary_count: int,
        label: str,
        progress: Progress,
        done: Iterable[Recording] = (),
    ) -> None:
        """Answer every request that is not `done`. A later turn is built on the earlier turns' answers. `room` is the
        most cache cells that a request takes beyond its prompt."""
        turn_counts = [len(conversation.asked) for conversation in conversations]
        answers = {recording.answer.key: recording.output_ids() for recording in done}

        def advanced(finished: float) -> None:
            progress(label, len(answers) + finished, sum(turn_counts))

        def run_batch(batch: Sequence[Request]) -> None:
            answers.update({each.answer.key: each.output_ids() for each in answer_batch(batch, advanced)})
            libc.trim_heap()

        def request_for(conversation: Conversation, turn: int) -> Request:
            earlier = [answers[conversation.index, before] for before in range(turn)]
            return self.encoder.request(conversation, turn, earlier)

        for turn in range(max(turn_counts, default=0)):
            # Planned with the finished requests too, so that a resumed run forms the batches of an unbroken one.
            batches = plan_batches(
                [request_for(conversation, turn) for conversation in conversations if turn < len(conversation.asked)],
                lambda request: len(request.tokens) + room,
                cell_bytes=self._cell_bytes(boundary_count),
                placement=self.model.placement,
                most_rows=self.batch_size,
            )
            unanswered = ([request for request in batch if request.key not in answers] for batch in batches)
            run_halving(unanswered, run_batch, self.model.placement)


def open_session(target: Target, settings: Settings, *, placement: Placement, runtime: Runtime) -> Session:
    links = tempfile.TemporaryDirectory(prefix="eaglekit-target-")
    folder = target_files(target).link_into(Path(links.name))
    config = load_config(target, folder, runtime)
    encoder = Encoder(target, folder, config=config, settings=settings, trusted=runtime.trust_remote_code)
    model = load_model(target, folder, config=config, placement=placement, runtime=runtime)
    return Session(
        model=TargetModel(model, target, placement),
        encoder=encoder,
        batch_size=runtime.batch_size,
        links=links,
    )
