"""What a recording depends on: fingerprints of the target, its tokenizer and the prompts, and the settings."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

from eaglekit.files.text import digest
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.prompts.conversation import Conversation
from eaglekit.runner.settings import Settings
from eaglekit.runner.target_files import TargetFiles

LOADED_TOKENIZER = "loaded_tokenizer"  # the key of that fingerprint, in a report and in a trace's details


@dataclass(frozen=True, slots=True)
class Identity:
    """Two recordings with equal identities hold the same answers."""

    target: str
    tokenizer: str
    prompts: tuple[str, ...]  # one fingerprint for each conversation
    settings: Settings
    files: dict[str, str] | None = None  # of the target's other files, by name; 0.1.0 stored none
    code: str = ""  # empty unless the target's own code ran
    aliases: dict[str, str] = field(default_factory=dict, compare=False)  # see `TargetFiles.xet_fingerprints`

    @property
    def key(self) -> str:
        return digest(asdict(replace(self, aliases={})))

    def fingerprints(self) -> dict[str, str]:
        found = {"target": self.target, "tokenizer": self.tokenizer, "prompts": digest(self.prompts)}
        if self.files is not None:
            found["target_files"] = digest([self.files, self.code])
        return found

    def goes_by(self, name: str, stored: object) -> bool:
        """Whether a stored fingerprint of this name is its own."""
        own = self.fingerprints()[name]
        return stored in (own, self.aliases.get(name, own))


def identify(
    files: TargetFiles, conversations: Sequence[Conversation], settings: Settings, *, trusted: bool
) -> Identity:
    return Identity(
        target=files.target_fingerprint(),
        tokenizer=files.tokenizer_fingerprint(),
        prompts=tuple(conversation.fingerprint() for conversation in conversations),
        settings=settings,
        files=files.other_fingerprints(),
        code=files.code_fingerprint(trusted=trusted),
        aliases=files.xet_fingerprints(),
    )


def holds_same_answers(stored: Identity, wanted: Identity, files: TargetFiles) -> bool:
    """A trace of 0.1.0 does only if nothing that it left out of its fingerprints could matter."""
    if stored.files is not None:
        return stored == wanted
    return (
        not wanted.code
        and not files.unknown_to_first_release()
        and wanted.goes_by("target", stored.target)
        and wanted.goes_by("tokenizer", stored.tokenizer)
        and (stored.prompts, stored.settings) == (wanted.prompts, wanted.settings)
    )


def mismatch(what: str, recorded: object, given: object) -> EaglekitError:
    message = f"The trace does not match the {what}: it was recorded with {recorded}, not {given}."
    return EaglekitError(Code.TRACE_MISMATCH, message, "Record it again, or leave that option out.")


def check_files(
    stored: Identity, files: TargetFiles, *, recorded_from: str, loads_alike: Callable[[], bool]
) -> list[Finding]:
    """Raise unless a trace was recorded from these files. Gives a finding for those that it cannot vouch for."""
    name = files.source.name
    given = identify(files, (), stored.settings, trusted=False)
    if not given.goes_by("target", stored.target):
        raise mismatch("target", f"other weights or another config, those of {recorded_from}", name)
    if not given.goes_by("tokenizer", stored.tokenizer) and not loads_alike():
        raise mismatch("tokenizer", "another tokenizer or chat template", f"that of {name}")
    if stored.files is not None:
        if changed := {file for file, _ in stored.files.items() ^ (given.files or {}).items()}:
            raise mismatch("target", f"another version of {listing(sorted(changed))}", f"that of {name}")
    elif unknown := files.unknown_to_first_release():
        message = f"eaglekit 0.1.0 recorded this trace, and kept no fingerprint of the target's {listing(unknown)}."
        return [Finding(Code.TRACE_MISMATCH, message, fix="Record it again, or leave out --target.")]
    return []
