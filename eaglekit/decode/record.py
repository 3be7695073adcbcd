"""Record answers into part files, a batch each, so that memory stays flat and an interrupted run resumes."""

from collections.abc import Callable, Sequence
from pathlib import Path

from eaglekit.decode.generate import Generator
from eaglekit.decode.requests import Request
from eaglekit.decode.session import Advanced, Session
from eaglekit.decode.settings import Identity
from eaglekit.decode.trace import Recording, read_recordings, write_recordings
from eaglekit.files.atomic import remove
from eaglekit.files.text import digest
from eaglekit.findings import EaglekitError
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation


def parts_folder(kept: Path, identity: Identity, boundaries: Sequence[int], max_k: int, share: object) -> Path:
    """Where this recording's parts go. Those of any other are removed."""
    folder = kept / digest([identity.key, boundaries, max_k, share])
    for other in kept.glob("*"):
        if other != folder:
            remove(other)
    return folder


def read_parts(folder: Path, *, verify: bool = False) -> list[Recording]:
    recordings: list[Recording] = []
    for path in sorted(folder.glob("*.part")):
        try:
            found, _, _ = read_recordings(path)
            for recording in found if verify else ():
                recording.verify(range(recording.features.rows))
        except EaglekitError:  # damaged by a power failure: record those requests again
            path.unlink()
        else:
            recordings += found
    return recordings


def record_parts(
    folder: Path,
    conversations: Sequence[Conversation],
    session: Callable[[], Session],
    boundaries: tuple[int, ...],
    max_k: int,
    progress: Progress,
) -> list[Recording]:
    """The target is loaded only if something is left to record."""
    done = read_parts(folder, verify=True)
    if len(done) == sum(len(conversation.asked) for conversation in conversations):
        return done
    loaded = session()
    generator = Generator(loaded.model, loaded.encoder, boundaries, max_k)

    def work(requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        recordings = generator.generate(requests, advanced)
        unfinished = folder / "unfinished"
        folder.mkdir(parents=True, exist_ok=True)
        remove(unfinished)
        write_recordings(unfinished, recordings, {}, {})
        unfinished.rename(folder / "{}-{}.part".format(*requests[0].key))
        return recordings

    sizes = {"room": generator.steps, "boundaries": len(boundaries)}
    loaded.run(conversations, work, **sizes, label="Recording", progress=progress, done=done)
    return read_parts(folder)
