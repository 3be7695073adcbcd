"""The docs' commands run, their links lead somewhere, and the generated pages are current."""

import dataclasses
import json
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml

import eaglekit
from tests.support import pages, transcripts
from tests.support.drafters import save
from tests.support.paths import EXAMPLE, ROOT, SMOLLM2
from tests.support.runs import training_run

BROKEN = ROOT / "examples" / "broken-eagle3"
COMMAND = re.compile(r"^\s*(! )?(?:.*bin/)?eaglekit (.*?)(?: &&)?$", re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return [(block["language"], block["text"]) for block in transcripts.BLOCK.finditer(page.read_text())]


@pytest.fixture
def stand_in(pair, tmp_path, monkeypatch):
    """Fills a working folder with tiny models, and gives the function that puts them in a page's text."""

    def replace(text):
        text = re.sub(rf"\$TARGET|{SMOLLM2}(@\w+)?", str(pair.target), text)
        text = re.sub(rf"\$DRAFT|(\.\./)?examples/{EXAMPLE.name}", str(pair.draft), text)
        text = re.sub(r"(rates:? \[?)0\.\d+", r"\g<1>0.1", text)  # the stand-ins are smaller and weaker
        text = re.sub(r"(length:? )1\.\d+", r"\g<1>1.1", text).replace("checkpoints/5", "checkpoints/10")
        return text.replace("2, 15, 27", "2, 4, 5").replace("6,10,20", "0,1,8")

    monkeypatch.chdir(tmp_path)
    recipe = Path("recipes", "smollm2-eagle3.yaml")
    recipe.parent.mkdir()
    recipe.write_text(replace((ROOT / recipe).read_text()))
    broken = save(Path("examples", BROKEN.name), pair.config | {"num_hidden_layers": 2}, pair.weights)
    (broken / "README.md").write_text(replace((BROKEN / "README.md").read_text()))
    naming = pair.config | {"target_model_name_or_path": str(pair.target)}
    training_run(Path("checkpoints"), dataclasses.replace(pair, config=naming))
    return replace


def run_script(cli, text):
    """`!` before a command says that it fails."""
    for fails, command in COMMAND.findall(text.replace("\\\n", "")):
        result = cli(*shlex.split(command))
        is_repair = command.startswith("diagnose") and "EK701" in result.out
        assert result.code == bool(fails) or is_repair, (command, result.text)


def run_transcript(cli, text):
    for command, shown in transcripts.exchanges(text):
        program, *arguments = shlex.split(command.replace("\\\n", ""))
        if program == "cp":
            shutil.copy(*arguments)
        else:
            result = cli(*arguments)
            assert result.out.partition("\n")[0] == shown.partition("\n")[0], (command, result.text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_run_on_stand_ins(cli, pair, stand_in, page):
    for language, text in blocks(page):
        if language == "sh":
            run_script(cli, stand_in(text))
        if language == "console":
            run_transcript(cli, stand_in(text))
        if language == "python":
            exec(text, {"TARGET": pair.target, "DRAFT": pair.draft})
        if language == "yaml":
            jsonschema.validate(yaml.safe_load(text), eaglekit.schema("recipe"))
        if name := transcripts.file_named_by(text):
            Path(name).write_text(stand_in(text))


@pytest.mark.hub
def test_the_readme_shows_what_is_found_in_the_broken_example(cli, smollm2):
    (error,) = re.findall(r"^error .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert error in cli("check", BROKEN, "--target", smollm2, "--engine", "vllm").out


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        destination = page.parent / file if file else page
        assert destination.exists(), file
        assert not anchor or anchor in anchors(destination), (file, anchor)


def test_generated_pages_are_current():
    def fields(text):  # pydantic's releases word a schema differently
        return {name: sorted(each.get("properties", ())) for name, each in json.loads(text)["$defs"].items()}

    for path, text in pages.generated().items():
        read = fields if path.suffix == ".json" else str
        assert read(path.read_text()) == read(text), "run: python -m tests.support.pages"
