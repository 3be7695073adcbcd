"""The explanation of each code. `eaglekit explain`, every finding and docs/rules.md draw on this one text."""

import tomllib
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources

from eaglekit.findings import Code, EaglekitError, Finding, as_undecided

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


@dataclass(frozen=True, slots=True)
class Rule:
    code: Code
    name: str
    meaning: str
    consequence: str
    fix: str


@cache
def rules() -> dict[Code, Rule]:
    entries = tomllib.loads(resources.files(__package__).joinpath("rules.toml").read_text(encoding="utf-8"))
    names = {code: code.name.lower().replace("_", "-") for code in Code}
    return {code: Rule(code, name, **entries[code]) for code, name in names.items()}


def find_rules(query: str) -> list[Rule]:
    """The rule with this name, or those whose code starts so."""
    found = [rule for rule in rules().values() if rule.code.startswith(query.upper()) or rule.name == query.lower()]
    if not found:
        raise EaglekitError(Code.BAD_OPTION, f"There is no rule {query!r}.", "`eaglekit explain` lists them all.")
    return found


def completed(finding: Finding) -> Finding:
    rule = rules()[finding.code]
    could_not_run = finding.code < Code.TENSOR_MISSING
    if could_not_run or finding.code is Code.UNDECIDED:
        finding = as_undecided(finding)
    return replace(finding, consequence=finding.consequence or rule.consequence, fix=finding.fix or rule.fix)
