"""Where no target is given, it is the one that the drafters name."""

from collections.abc import Sequence

from eaglekit.drafters.layouts.named_target import named_target
from eaglekit.drafters.mtp.head import find_head
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.source import ModelName, open_source
from eaglekit.options import Options

_GIVE_IT = "Pass --target, with its folder or Hub id."


def default_target(drafts: Sequence[ModelName], options: Options) -> ModelName:
    if len(drafts) == 1 and find_head(drafts[0]):
        return drafts[0]
    names = {named_target(draft, options.overrides.config) for draft in drafts} - {None}
    if len(names) != 1:
        subject = f"{drafts[0]} names" if len(drafts) == 1 else "the drafters name"
        found = listing(sorted(map(str, names))) or "none"
        raise EaglekitError(Code.BAD_OPTION, f"No target is given, and {subject} {found}.", _GIVE_IT)
    name = str(names.pop())
    if options.runtime.trust_remote_code:  # an untrusted checkpoint must not choose whose code runs
        message = f"--trust-remote-code is only for a target that you name; the drafter names {name}."
        raise EaglekitError(Code.BAD_OPTION, message, _GIVE_IT)
    try:
        open_source(name)
    except EaglekitError as error:
        message = f"No target is given, and the one that the drafter names cannot be opened: {error.finding.message}"
        raise EaglekitError(error.finding.code, message, _GIVE_IT) from error
    return name
