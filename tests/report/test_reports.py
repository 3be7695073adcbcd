"""Every format comes from one record, and users' text stays text in each."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

import eaglekit
from eaglekit import Gates, Prompts
from tests.support.drafters import save
from tests.support.zoo import write_prompts

HOSTILE = "<script>x</script> [red]**b** | `c` ![i](j) &amp; \x1b[2J\u202e\x00 ]]>"


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(zoo, pair, tmp_path_factory):
    """One that failed a gate, with a baseline, and with hostile text in every place that a user names."""
    folder = tmp_path_factory.mktemp("reports")
    records = [{"prompt": f"{index} {HOSTILE}", "category": HOSTILE if index % 2 else "plain"} for index in range(6)]
    prompts = Prompts(file=write_prompts(folder / "p.jsonl", records), system=HOSTILE)
    named = replace(pair, draft=save(folder / HOSTILE.replace("/", "").replace("\0", ""), pair.config, pair.weights))
    (folder / "base.json").write_text(
        eaglekit.render(zoo.validate(named, prompts=prompts, options={"engine": "vllm"}), "json")
    )
    gates = Gates(baseline=folder / "base.json", min_category_lengths={HOSTILE: 3.99})
    options = {"gates": gates, "engine": "vllm", "samples": True}
    return zoo.validate(named, prompts=prompts, options=options)


def test_json_keeps_the_contract_and_the_schema(report):
    values = json.loads(eaglekit.render(report, "json"))
    jsonschema.validate(values, eaglekit.schema("report"))
    assert (values["schema_version"], values["passed"]) == (1, False)
    assert {"code", "severity", "message", "fix"} <= values["findings"][0].keys()
    keys = {"k", "drafts", "draft_tokens", "accepted", "accepted_per_position", "acceptance_length", "interval"}
    assert keys <= values["acceptance"].keys()
    assert HOSTILE in values["acceptance"]["by_category"]
    assert values["fingerprints"].keys() == {
        "target",
        "target_files",
        "tokenizer",
        "loaded_tokenizer",
        "prompts",
        "drafter",
    }
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(values | {"passed": "no"}, eaglekit.schema("report"))


@pytest.mark.parametrize("format", ["text", "markdown", "html", "junit", "sarif"])
def test_every_format_states_its_provenance_and_holds_no_control_character(report, format):
    text = eaglekit.render(report, format)
    assert all(
        part in text for part in ("EK602", report.fingerprints["target"], "max_new_tokens", report.versions["torch"])
    )
    assert not set(text) & set("\x1b\x00\u202e")


def test_the_terminal_gets_no_markup(report):
    assert "[red]**b**" in eaglekit.render(report)


def test_markdown(report):
    page = Tags(MarkdownIt("commonmark").enable("table").render(eaglekit.render(report, "markdown")))
    assert not {"script", "img", "a", "em"} & {tag for tag, _ in page.tags}
    assert "<script>x</script> [red]**b** | `c` ![i](j) &amp;" in page.text


def test_html(report):
    page = Tags(eaglekit.render(report, "html"))
    assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in page.tags)
    assert "<script>x</script>" in page.text
    classes = [(tag, attributes.get("class")) for tag, attributes in page.tags]
    assert (
        classes.count(("rect", "baseline"))
        == classes.count(("rect", "current"))
        == 3 + len(report.acceptance.by_context)
    )
    assert classes.count(("span", "accepted")) == 1 + sum(sample.marks.count("a") for sample in report.samples) > 10


def test_samples_mark_what_was_counted(report):
    for sample, request in zip(report.samples, report.acceptance.requests, strict=True):
        assert len(sample.marks) == len(sample.pieces) == request.output_tokens
        assert request.accepted - 3 <= sample.marks.count("a") <= request.accepted


def test_junit_and_sarif(report):
    suites = ElementTree.fromstring(eaglekit.render(report, "junit"))
    assert (suites.get("failures"), suites.find(".//failure").get("type")) == ("1", "EK602")
    assert "<script>" in suites.find(".//failure").text
    (run,) = json.loads(eaglekit.render(report, "sarif"))["runs"]
    assert (run["results"][0]["ruleId"], run["results"][0]["level"]) == ("EK602", "error")
    assert {result["ruleId"] for result in run["results"]} == {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    assert "<" not in run["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]


def test_a_run_that_could_not_start_is_reported_too(cli, tmp_path):
    result = cli("inspect", tmp_path / "absent", "--format", "json", "--report", tmp_path / "r.xml")
    assert (result.code, result.json["passed"]) == (2, False)
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("errors") == "1"
