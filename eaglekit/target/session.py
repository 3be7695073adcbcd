"""A loaded target, and the loop that takes conversations through it turn by turn and wave by wave."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io import libc
from eaglekit.nn.device import Placement
from eaglekit.options import Options
from eaglekit.progress import Advanced, Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.target.check.sample import SelfCheck
from eaglekit.target.encode.encoder import Encoder, Request
from eaglekit.target.encode.tokenizer import load_tokenizer, loaded_fingerprint
from eaglekit.target.generate.batching import BatchLimits, batch_limits, run_halving
from eaglekit.target.generate.generator import Generator
from eaglekit.target.generate.saving import Saver
from eaglekit.target.load.build import apply_adapter, load_config, load_model, refuse_unless_causal
from eaglekit.target.load.files import ADAPTER_FOLDER, target_files
from eaglekit.target.logged.reader import LoggedReader
from eaglekit.target.model import TargetModel
from eaglekit.trace.identity import Settings
from eaglekit.trace.records import Answer, Recording, RequestKey

AnswerBatch = Callable[[Sequence[Request], Advanced], Iterable[Recording]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Assignment:
    conversations: Sequence[Conversation]
    layer_ids: tuple[int, ...]
    max_k: int
    done: Sequence[Recording]  # by a run that was interrupted
    keep: Callable[[Sequence[Recording]], None]  # stores new recordings
    begun_file: Path  # for the tokens of answers that are under way
    progress: Progress


def unanswered(conversations: Iterable[Conversation], answers: Iterable[Answer]) -> tuple[RequestKey, ...]:
    """After a whole run, these are the requests that were skipped."""
    keys = {(each.index, turn) for each in conversations for turn in range(len(each.asked))}
    return tuple(sorted(keys - {answer.key for answer in answers}))


def require_answers(count: int) -> None:
    if not count:
        fix = "Lower --max-new-tokens, or extend the context with --rope-scaling."
        raise EaglekitError(Code.BAD_OPTION, "Every prompt is too long for the target's context.", fix)


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenFiles:
    """A target's config and tokenizer, from a folder of links that is removed with this."""

    links: tempfile.TemporaryDirectory[str]
    folder: Path
    config: Any
    encoder: Encoder


def open_files(target: Target, settings: Settings, options: Options) -> OpenFiles:
    trusted = options.runtime.trust_remote_code
    links = tempfile.TemporaryDirectory(prefix="eaglekit-target-")
    folder = target_files(target, needs_weights=False).link_into(Path(links.name), with_weights=False)
    config = load_config(target, folder, trusted=trusted)
    encoder = Encoder(target, folder, config=config, settings=settings, prompts=options.prompts, trusted=trusted)
    return OpenFiles(links=links, folder=folder, config=config, encoder=encoder)


@contextmanager
def _linked_tokenizer(target: Target, *, trusted: bool) -> Iterator[tuple[Any, Path]]:
    with tempfile.TemporaryDirectory(prefix="eaglekit-target-") as links:
        folder = target_files(target).link_into(Path(links), with_weights=False)
        config = load_config(target, folder, trusted=trusted)
        yield load_tokenizer(target, folder, config=config, trusted=trusted), folder


def tokenizer_fingerprint(target: Target, *, trusted: bool) -> str | None:
    with _linked_tokenizer(target, trusted=trusted) as (tokenizer, folder):
        return loaded_fingerprint(tokenizer, folder)


def open_tokenizer(target: Target, *, trusted: bool) -> Any:
    with _linked_tokenizer(target, trusted=trusted) as (tokenizer, _):
        return tokenizer


def load_target(
    target: Target, files: OpenFiles, placement: Placement, *, trusted: bool, is_read_once: bool, is_plain: bool
) -> TargetModel:
    refuse_unless_causal(target, files.config)
    target_files(target).link_weights(files.folder)
    model = load_model(target, files.folder, config=files.config, placement=placement, trusted=trusted)
    if target.adapter:
        apply_adapter(model, target, files.folder.with_name(ADAPTER_FOLDER))
    cache_dtype = files.encoder.settings.kv_cache_dtype
    return TargetModel(model, target, placement, is_read_once=is_read_once, is_plain=is_plain, cache_dtype=cache_dtype)


@dataclass(frozen=True, slots=True, kw_only=True)
class Session:
    model: TargetModel
    encoder: Encoder
    batch_size: int | None
    files: OpenFiles
    checks: dict[tuple[int, ...], SelfCheck] = field(default_factory=dict)  # by layers; a later stage continues one

    def _limits(self, layer_ids: Sequence[int], room: int) -> BatchLimits:
        """`room` is the most KV slots that a request takes beyond its prompt."""
        most_rows = 1 if self.model.is_plain else self.batch_size
        return batch_limits(self.model, layer_count=len(layer_ids), room=room, most_rows=most_rows)

    def generator(
        self, layer_ids: tuple[int, ...], lookahead: int, new_tokens: int, *, least_room: int = 0
    ) -> Generator:
        """For answers of at most `new_tokens`."""
        steps = new_tokens + lookahead - 1
        return Generator(
            model=self.model,
            encoder=self.encoder,
            layer_ids=layer_ids,
            lookahead=lookahead,
            steps=steps,
            limits=self._limits(layer_ids, max(least_room, steps)),
        )

    def run(
        self,
        conversations: Sequence[Conversation],
        answer_batch: AnswerBatch,
        *,
        limits: BatchLimits,
        check: SelfCheck,
        label: str,
        progress: Progress,
        done: Iterable[Recording] = (),
    ) -> None:
        """Answer every request that is not `done`. A later turn is built on the earlier turns' answers.

        `check` is told what is to come. `answer_batch` calls it, before it keeps anything."""
        turn_counts = [len(conversation.asked) for conversation in conversations]
        answers = {recording.answer.key: recording.output_ids() for recording in done}

        def advanced(finished: float) -> None:
            progress(label, len(answers) + finished, sum(turn_counts))

        def run_batch(batch: Sequence[Request]) -> None:
            answers.update({each.answer.key: each.output_ids() for each in answer_batch(batch, advanced)})
            libc.trim_heap()

        def request_for(conversation: Conversation, turn: int) -> Request | None:
            earlier = [answers.get((conversation.index, before)) for before in range(turn)]
            if turn >= len(conversation.asked) or None in earlier:
                return None
            return self.encoder.request(conversation, turn, list(filter(None, earlier)))

        advanced(0)
        for turn in range(max(turn_counts, default=0)):
            # Planned with the finished requests too, so that a resumed run forms the batches of an unbroken one.
            requests = list(filter(None, (request_for(conversation, turn) for conversation in conversations)))
            check.expect(request for request in requests if request.key not in answers)
            unanswered = ([each for each in wave if each.key not in answers] for wave in limits.waves(requests))
            run_halving(unanswered, run_batch, self.model.placement)

    def _read_logged(self, assignment: Assignment, check: SelfCheck) -> None:
        reader = LoggedReader(
            model=self.model, encoder=self.encoder, layer_ids=assignment.layer_ids, lookahead=assignment.max_k
        )
        keys = [(each, turn) for each in assignment.conversations for turn in range(len(each.asked))]
        requests = list(filter(None, (self.encoder.request(each, turn, ()) for each, turn in keys)))
        done = {recording.answer.key for recording in assignment.done}

        def advanced(finished: float) -> None:
            assignment.progress("Reading the answers", len(done) + finished, len(requests))

        def read_sweep(sweep: Sequence[Request]) -> None:
            references = check.logged_references(sweep)
            recordings = reader.read(sweep, advanced, references)
            check.check(references, recordings)
            assignment.keep(recordings)
            done.update(request.key for request in sweep)
            libc.trim_heap()

        unread = [request for request in requests if request.key not in done]
        check.expect(unread)
        advanced(0)
        run_halving(reader.sweeps(unread, self.batch_size), read_sweep, self.model.placement)

    def _generate(self, assignment: Assignment, check: SelfCheck) -> None:
        new_tokens = self.encoder.most_new_tokens(assignment.conversations)
        generator = self.generator(assignment.layer_ids, assignment.max_k, new_tokens)

        self.run(
            assignment.conversations,
            Saver(generator, check, assignment.keep, assignment.begun_file).answer,
            limits=generator.limits,
            check=check,
            label="Recording",
            progress=assignment.progress,
            done=assignment.done,
        )

    def record(self, assignment: Assignment) -> list[Finding]:
        """Raises `Differs` if the self-check fails. What was kept until then is not to be trusted."""
        check = self.checks.setdefault(assignment.layer_ids, SelfCheck(self.model, assignment.layer_ids))
        (self._read_logged if self.encoder.settings.is_logged else self._generate)(assignment, check)
        return check.findings


def open_session(
    target: Target,
    settings: Settings,
    *,
    placement: Placement,
    options: Options,
    is_plain: bool = False,
    files: OpenFiles | None = None,
) -> Session:
    files = files or open_files(target, settings, options)
    trusted = options.runtime.trust_remote_code
    return Session(
        model=load_target(
            target, files, placement, trusted=trusted, is_read_once=settings.is_logged, is_plain=is_plain
        ),
        encoder=files.encoder,
        batch_size=options.runtime.batch_size,
        files=files,
    )
