"""The pages that are made from the package. `python -m tests.support.pages` rewrites them."""

import json
from pathlib import Path

import eaglekit

DOCS = Path(__file__).parents[2] / "docs"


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
    return {DOCS / "rules.md": opening + rules, **schemas}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
