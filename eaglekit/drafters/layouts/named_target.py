"""The target that a checkpoint says it was made for, which is used where none is given."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from eaglekit.drafters.alternatives import head_named_by, names_lookup, whole_model
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.fields import Fields
from eaglekit.io.formats.card import read_card
from eaglekit.io.formats.checkpoint import CARD_FILE, MANIFEST, Checkpoint, optional_object
from eaglekit.io.formats.specforge import record_in
from eaglekit.io.source import ModelName, Source, open_source
from eaglekit.io.text import read_object
from eaglekit.options import Options

_FIELDS = ("target_model_name_or_path", "target_model_path", "base_model_name_or_path")

_GIVE_IT = "Pass --target, with its folder or Hub id."


def _in_manifest(source: Source) -> str | None:
    """Only one on the Hub: of a folder, a manifest keeps just the name."""
    target = Fields(optional_object(source, MANIFEST) or {}).section("target")
    name, revision = target.text("name"), target.text("revision")
    return f"{name}@{revision}" if name and revision else None


def _in_training_state(source: Source) -> str | None:
    record = record_in(source)
    return record.target_name if record else None


def _in_fields(fields: Fields) -> str | None:
    verifier = fields.section("speculators_config").section("verifier")
    return next(filter(None, (verifier.text("name_or_path"), *map(fields.text, _FIELDS))), None)


def _in_config(source: Source, config: Path | None) -> str | None:
    return _in_fields(Fields(read_object(Path(config)) if config else optional_object(source, "config.json") or {}))


def _in_card(source: Source) -> str | None:
    stated = read_card(source.fetch(CARD_FILE)).data.get("base_model") if CARD_FILE in source.files else None
    if isinstance(stated, list) and len(stated) == 1:
        stated = stated[0]
    return stated if isinstance(stated, str) else None


def target_named_by(source: Source, config: Path | None = None) -> str | None:
    """`config` takes the place of its own. A file that cannot be read names nothing."""
    for read in (_in_manifest, _in_training_state, lambda source: _in_config(source, config), _in_card):
        with suppress(EaglekitError):
            if name := read(source):
                return name
    return None


def named_target(draft: ModelName, config: Path | None = None) -> str | None:
    return target_named_by(open_source(draft)[0], config)


def default_target(
    drafts: Sequence[ModelName],
    options: Options,
    *,
    in_memory: Sequence[Checkpoint] = (),
    opener: Callable[[str], object] = open_source,
) -> ModelName:
    """`opener` shows that it exists. A caller that keeps what it opened reads a shared target once."""
    if len(drafts) == 1 and not in_memory and head_named_by(drafts[0]):
        return drafts[0]
    trained = [draft for draft in drafts if not (names_lookup(draft) or whole_model(draft))]
    names = {named_target(draft, options.overrides.config) for draft in trained}
    names = (names | {_in_fields(checkpoint.config) for checkpoint in in_memory}) - {None}
    if len(names) != 1:
        asked = [*drafts, *(checkpoint.name for checkpoint in in_memory)]
        subject = f"{asked[0]} names" if len(asked) == 1 else "the drafters name"
        found = listing(sorted(map(str, names))) or "none"
        raise EaglekitError(Code.BAD_OPTION, f"No target is given, and {subject} {found}.", _GIVE_IT)
    name = str(names.pop())
    if options.runtime.trust_remote_code:  # an untrusted checkpoint must not choose whose code runs
        message = f"--trust-remote-code is only for a target that you name; the drafter names {name}."
        raise EaglekitError(Code.BAD_OPTION, message, _GIVE_IT)
    try:
        opener(name)
    except EaglekitError as error:
        message = f"No target is given, and the one that the drafter names cannot be opened: {error.finding.message}"
        raise EaglekitError(error.finding.code, message, _GIVE_IT) from error
    return name
