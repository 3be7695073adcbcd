"""The explanation of each code. `eaglekit explain`, every finding and docs/rules.md draw on this one text."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources

from eaglekit.findings import Code, EaglekitError, Finding, Remedy, as_undecided, redacted

TOPICS = {
    "EK0": "The command itself",
    "EK1": "The drafter's tensors and config",
    "EK2": "Its head, embedding and token map",
    "EK3": "Its target",
    "EK4": "An engine",
    "EK5": "Conversion",
    "EK6": "Gates",
    "EK7": "Diagnosis",
}


REMEDY_TEXTS = {
    Remedy.CONVERT: "Convert it for this engine.",
    Remedy.CONVERT_WITH_OVERLAY: "Convert it for this engine, with --target-out DIR.",
    Remedy.DIAGNOSE: "Run `eaglekit diagnose`.",
}
_ORDER = {"error": 0, "warning": 1, "info": 2}


@dataclass(frozen=True, slots=True)
class Rule:
    code: Code
    name: str
    meaning: str
    consequence: str
    fix: str
    remedy: Remedy | None


@cache
def rules() -> dict[Code, Rule]:
    entries = tomllib.loads(resources.files(__package__).joinpath("rules.toml").read_text(encoding="utf-8"))
    found = {}
    for code in Code:
        remedy = entries[code].pop("remedy", None)
        found[code] = Rule(code, code.name.lower().replace("_", "-"), **entries[code], remedy=remedy and Remedy(remedy))
    return found


def find_rules(query: str) -> list[Rule]:
    """The rule with this name, or those whose code starts so."""
    found = [rule for rule in rules().values() if rule.code.startswith(query.upper()) or rule.name == query.lower()]
    if not found:
        raise EaglekitError(Code.BAD_OPTION, f"There is no rule {query!r}.", "`eaglekit explain` lists them all.")
    return found


def completed(finding: Finding) -> Finding:
    """In words, with whatever it leaves to its rule. Completing it again changes nothing."""
    rule = rules()[finding.code]
    could_not_run = finding.code < Code.TENSOR_MISSING
    if could_not_run or finding.code is Code.UNDECIDED:
        finding = as_undecided(finding)
    if not finding.fix and finding.remedy:
        finding = replace(finding, fix=REMEDY_TEXTS[finding.remedy])
    elif not finding.fix:
        finding = replace(finding, fix=rule.fix, remedy=rule.remedy)
    gone = f" This is gone from {finding.gone_from} on." if finding.gone_from else ""
    return replace(
        finding,
        message=redacted(finding.message),
        consequence=finding.consequence or rule.consequence,
        fix=finding.fix.removesuffix(gone) + gone,
    )


def as_reported(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Each completed and said once, the errors first."""
    return tuple(sorted(dict.fromkeys(map(completed, findings)), key=lambda finding: _ORDER[finding.severity]))
