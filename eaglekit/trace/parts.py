"""Record answers into part files, a batch each, so that memory stays flat and an interrupted run resumes."""

from collections.abc import Callable, Sequence
from pathlib import Path

from eaglekit.files.atomic import remove
from eaglekit.findings import EaglekitError
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.runner.answers import Recording
from eaglekit.runner.generate import Advanced
from eaglekit.runner.requests import Request
from eaglekit.runner.session import Session
from eaglekit.trace.format import read_part, write_part


def parts_folder(kept: Path, name: str) -> Path:
    """Where one recording's parts go. Those of any other are removed."""
    for other in kept.glob("*"):
        if other.name != name:
            remove(other)
    return kept / name


def part_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.part"))


def read_parts(folder: Path) -> list[Recording]:
    return [recording for path in part_files(folder) for recording in read_part(path)]


def _remove_damaged_parts(folder: Path) -> None:
    """A power failure can leave one. Its requests are then recorded again."""
    for path in part_files(folder):
        try:
            for recording in read_part(path):
                recording.verify(range(recording.features.rows))
        except EaglekitError:
            path.unlink()


def _add_part(folder: Path, recordings: Sequence[Recording]) -> None:
    unfinished = folder / "unfinished"
    folder.mkdir(parents=True, exist_ok=True)
    remove(unfinished)
    write_part(unfinished, recordings)
    conversation, turn = recordings[0].answer.key
    unfinished.rename(folder / f"{conversation}-{turn}.part")


def record_parts(
    folder: Path,
    conversations: Sequence[Conversation],
    *,
    load_target: Callable[[], Session],
    boundaries: tuple[int, ...],
    max_k: int,
    progress: Progress,
) -> list[Recording]:
    """The target is loaded only if something is left to record."""
    _remove_damaged_parts(folder)
    done = read_parts(folder)
    if len(done) == sum(len(conversation.asked) for conversation in conversations):
        return done
    session = load_target()
    generator = session.generator(boundaries, max_k)

    def answer_batch(requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        recordings = generator.generate(requests, advanced)
        _add_part(folder, recordings)
        return recordings

    session.run(
        conversations,
        answer_batch,
        room=generator.steps,
        boundary_count=len(boundaries),
        label="Recording",
        progress=progress,
        done=done,
    )
    return read_parts(folder)
