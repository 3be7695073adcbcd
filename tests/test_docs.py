"""The docs' commands run, their links lead somewhere, and the generated pages are current."""

import json
import re
import shlex

import jsonschema
import pytest
import yaml

import eaglekit
from tests.support import pages
from tests.support.paths import EXAMPLE, ROOT, SMOLLM2

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_run_on_stand_ins(cli, pair, tmp_path, monkeypatch, page):
    def stand_in(text):
        text = re.sub(rf"\$TARGET|{SMOLLM2}(@\w+)?", str(pair.target), text)
        text = re.sub(rf"\$DRAFT|(\.\./)?examples/{EXAMPLE.name}", str(pair.draft), text)
        text = re.sub(r"(rates:? \[?)0\.\d+", r"\g<1>0.1", text)  # the stand-ins are smaller and weaker
        return re.sub(r"(length:? )1\.\d+", r"\g<1>1.1", text).replace("2, 15, 27", "2, 4, 5")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "smollm2-eagle3.yaml").write_text(
        stand_in((ROOT / "recipes" / "smollm2-eagle3.yaml").read_text())
    )
    for block in blocks(page, "sh"):
        for command in re.findall(r"(?:^|bin/)eaglekit (.*?)(?: &&)?$", block.replace("\\\n", ""), re.MULTILINE):
            result = cli(*shlex.split(stand_in(command)))
            assert result.code == 0 or (command.startswith("diagnose") and "EK701" in result.out), (
                command,
                result.text,
            )
    for block in blocks(page, "python"):
        exec(block, {"TARGET": pair.target, "DRAFT": pair.draft})
    for block in blocks(page, "yaml"):
        jsonschema.validate(yaml.safe_load(block), eaglekit.schema("recipe"))
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_generated_pages_are_current():
    def fields(text):  # pydantic's releases word a schema differently
        return {name: sorted(each.get("properties", ())) for name, each in json.loads(text)["$defs"].items()}

    for path, text in pages.generated().items():
        read = fields if path.suffix == ".json" else str
        assert read(path.read_text()) == read(text), "run: python -m tests.support.pages"
