"""The pages that are made from the package. `python -m tests.support.pages` rewrites them."""

import json
from pathlib import Path

import eaglekit
from eaglekit.drafters.alternatives import Lookup, Standalone
from eaglekit.drafters.methods import METHODS
from eaglekit.drafters.mtp.families import FAMILIES
from eaglekit.engines.catalogue import releases_of
from eaglekit.engines.releases.files import known_faults, parse_version
from eaglekit.engines.releases.release import Fact, matches

DOCS = Path(__file__).parents[2] / "docs"


_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
_TITLES = {name: method.title for name, method in METHODS.items()} | {"mtp-other": "other MTP"}
_TITLES |= {alternative.name: alternative.title for alternative in (Lookup, Standalone)}
_TITLES |= {f"mtp-{family}": f"{title} MTP" for family, title in ((each.name, each.title) for each in FAMILIES)}


def _fault_row(engine, fault):
    releases = [release.label for release in releases_of(engine) if fault.covers(release.version)]
    if fault.runner == "older":
        last = max(release.version for release in releases_of(engine) if release.fact(Fact.OLDER_AUX_LAYER_FIELDS))
        releases = [label for label in releases if parse_version(label) <= last]
    span = " to ".join(dict.fromkeys((releases[0], releases[-1])))
    limits = [f"{fault.runner} runner"] if fault.runner else []
    if fault.methods == ("mtp-*",):
        limits.append("MTP")
    elif fault.methods != ("*",):
        limits += [title for name, title in _TITLES.items() if matches(name, fault.methods)]
    limits += [method for method in fault.quantizations if method != "*"]
    return f"| {span} | {', '.join(limits)} | {fault.what} | [Link]({fault.link}) |\n"


def _faults():
    page = (
        "# Known faults of the engines\n\n`check` applies these to the releases shown. This page is made from each "
        "engine's `faults.toml`.\n"
    )
    for engine, title in _ENGINES.items():
        page += f"\n## {title}\n\n| Releases | Only for | Fault | Source |\n|---|---|---|---|\n"
        page += "".join(_fault_row(engine, fault) for fault in known_faults(engine))
    return page


def generated():
    rules = "".join(
        f"\n## {rule.code} {rule.name}\n\n{rule.meaning}\n\n- Consequence: {rule.consequence}\n- Fix: {rule.fix}\n"
        for rule in eaglekit.explain()
    )
    opening = (
        "# Rules\n\n`eaglekit explain CODE` prints the same text. Codes never change their meaning.\n"
        "EK0 could not run; EK1 to EK3 concern the files and the target, EK4 an engine,\n"
        "EK5 conversion, EK6 gates and EK7 diagnosis.\n"
    )
    schemas = {
        DOCS / "schemas" / f"{name}.json": json.dumps(eaglekit.schema(name), indent=2) + "\n"
        for name in ("recipe", "report")
    }
    return {DOCS / "rules.md": opening + rules, DOCS / "engine-faults.md": _faults(), **schemas}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
