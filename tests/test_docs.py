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
from tests.released import interface
from tests.support import pages, targets, transcripts
from tests.support.drafters import save
from tests.support.measured_heads import tiny
from tests.support.paths import EXAMPLE, ROOT, SMOLLM2
from tests.support.runs import training_run
from tests.support.zoo import write_log

BROKEN = ROOT / "examples" / "broken-eagle3"
COMMAND = re.compile(r"^\s*(! )?(?:.*bin/)?eaglekit (.*?)(?: &&)?$", re.MULTILINE)
FIGURE = re.compile(r"\d+\.\d+|\d+%")
NOT_OURS = {
    *("--help", "--accept", "--untried", "--save-path", "--override-generation-config", "--preferred-sampling-params"),
    *("--speculative-adaptive", "--max-running-requests", "--disable-radix-cache", "--max_batch_size", "--max_seq_len"),
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return [(block["language"], block["text"]) for block in transcripts.BLOCK.finditer(page.read_text())]


@pytest.fixture
def stand_in(zoo, pair, tmp_path, monkeypatch):
    """Fills a working folder with tiny models, and gives the function that puts them in a page's text."""

    def replace(text):
        text = re.sub(rf"\$TARGET|{SMOLLM2}(@\w+)?|org/base", str(pair.target), text)
        text = re.sub(rf"\$DRAFT|(\.\./)?examples/{EXAMPLE.name}", str(pair.draft), text)
        text = re.sub(r"(rates:? \[?)0\.\d+", r"\g<1>0.1", text)  # the stand-ins are smaller and weaker
        text = re.sub(r"(length:? )1\.\d+", r"\g<1>1.1", text).replace("checkpoints/5", "checkpoints/10")
        text = text.replace("checkpoints/0", "checkpoints/1")  # worse, but trained
        return text.replace("2, 15, 27", "2, 4, 5").replace("6,10,20", "0,1,8")

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setattr("eaglekit.prompts.read.BUILT_IN", zoo.many)
    recipe = Path("recipes", "smollm2-eagle3.yaml")
    recipe.parent.mkdir()
    recipe.write_text(replace((ROOT / recipe).read_text()))
    broken = save(Path("examples", BROKEN.name), pair.config | {"num_hidden_layers": 2}, pair.weights)
    (broken / "README.md").write_text(replace((BROKEN / "README.md").read_text()))
    shutil.copytree(ROOT / "examples" / "8b", "examples/8b")
    naming = pair.config | {"target_model_name_or_path": str(pair.target)}
    training_run(Path("checkpoints"), dataclasses.replace(pair, config=naming))
    write_log(Path("log.jsonl"), zoo.trace())
    targets.fine_tuned(pair.model).save_pretrained("org/fine-tuned")
    targets.save_tokenizer(Path("org/fine-tuned"))
    with_head = tiny("mimo", Path("org"))
    with_head.rewritten("model-tuned", lambda all: {name: all[name] for name in all if "mtp" not in name})
    return replace


def run_page(cli, page, replace, assert_same, names):
    """`!` before a command says that it fails. Gives the count of commands and programs that ran."""
    count = 0
    for language, text in blocks(page):
        text = replace(text).replace("\\\n", "")
        for fails, command in COMMAND.findall(text) if language == "sh" else ():
            result = cli(*shlex.split(command))
            is_repair = command.startswith("diagnose") and "EK701" in result.out
            assert result.code == bool(fails) or is_repair, (command, result.text)
            count += 1
        for command, shown in transcripts.exchanges(text) if language == "console" else ():
            program, *arguments = shlex.split(command)
            if program == "cp":
                shutil.copy(*arguments)
            else:
                assert_same(cli(*arguments).out, shown)
                count += 1
        if language == "python":
            exec(text, names)
            count += 1
        if language == "yaml" and text and "uses:" not in text:  # that is a workflow's step
            jsonschema.validate(yaml.safe_load(text), eaglekit.schema("recipe"))
        if name := transcripts.file_named_by(text):
            Path(name).write_text(text)
    return count


def pages_with(*languages):
    found = [page for page in PAGES if any(language in languages for language, _ in blocks(page))]
    return [pytest.param(page, id=page.name) for page in found]


def assert_same_outline(printed, shown):
    """Other models give other figures and warnings, but the same verdict, errors, sentences and next steps."""
    outline = re.compile(r"^(?:\w+: (?:passed|failed)|error EK\d+|(?:Next|Or), .*:|[A-Z][a-z]+(?=[: ,]))", re.MULTILINE)
    assert outline.findall(printed) == outline.findall(shown), printed


@pytest.mark.parametrize("page", pages_with("sh", "console", "python"))
def test_commands_run_on_stand_ins(cli, pair, stand_in, page):
    assert run_page(cli, page, stand_in, assert_same_outline, {"TARGET": pair.target, "DRAFT": pair.draft})


def assert_same_text(printed, shown):
    """Another processor may break a near-tie the other way."""
    printed = printed.replace(str(Path.cwd()), "...")
    assert FIGURE.sub("", printed) == FIGURE.sub("", shown)
    ours, theirs = ([float(each.rstrip("%")) for each in FIGURE.findall(text)] for text in (printed, shown))
    assert ours == pytest.approx(theirs, rel=0.03, abs=0.02)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.xdist_group("smollm2")
@pytest.mark.parametrize("page", [page for page in pages_with("console") if page.id != "walkthrough.md"])
def test_the_real_models_print_what_is_shown(cli, smollm2, tmp_path, monkeypatch, page):
    """The walk-through needs a real training run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    shutil.copytree(ROOT / "examples", "examples", symlinks=True)

    def replace(text):
        is_shown = text.startswith(("$", "#"))
        return text.replace("$TARGET", SMOLLM2).replace("$DRAFT", f"examples/{EXAMPLE.name}") if is_shown else ""

    assert run_page(cli, page, replace, assert_same_text, {})


def test_only_a_command_that_needs_a_server_or_the_hub_is_left_unrun():
    unrun = [
        line
        for page in PAGES
        for language, text in blocks(page)
        if language == "text"
        for line in COMMAND.findall(text)
    ]
    assert [command for _, command in unrun if not re.search("--server|hf://", command)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "benchmarks.md"], ids=lambda page: page.name)
def test_the_flags_codes_and_files_that_a_page_names_exist(page):
    text = page.read_text()
    flags = {flag for its_flags in interface.flags().values() for flag in its_flags}
    assert set(re.findall(r"(?<=`)--[a-z][a-z_-]+", text)) - flags - NOT_OURS == set()
    assert set(re.findall(r"EK\d{3}", text)) <= set(eaglekit.Code)
    for name in re.findall(r"`([\w./]+/\w+\.(?:py|toml))`", text):
        assert any((ROOT / home / name).exists() for home in ("", "eaglekit", "tests")), name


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
