"""Our part of a model card: its metadata, and one marked section. Everything else in the card is the user's."""

import re
from collections.abc import Iterator

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.formats.card import Card
from eaglekit.report.formats.blocks import Block, Command, Heading, Line, Table, shown
from eaglekit.report.formats.markdown import markdown_of
from eaglekit.report.formats.sentences import (
    length_line,
    method_title,
    position_table,
    sampling_line,
    served_by,
)
from eaglekit.report.formats.speed import chain_table, load_details, speed_lines
from eaglekit.report.next_steps import newest_verdicts
from eaglekit.report.record import Report

REPORT_FILES = {"json": "eaglekit-report.json", "html": "eaglekit-report.html"}
# The opening mark lists the metadata that we added, so that the next run can tell it from the user's.
_BEGIN = "<!-- eaglekit:begin. Each `eaglekit run` replaces this section. Added: {} -->"
_END = "<!-- eaglekit:end -->"
_SECTION = re.compile(rf"<!-- eaglekit:begin[^\n]*?(?:Added: (?P<added>[^\n]*?) )?-->.*?{_END}", re.DOTALL)
_SETTINGS = (
    *("prompts", "prompt_count", "answers", "k", "tree", "max_new_tokens", "temperature", "top_p", "top_k", "seed"),
    *("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "kv_cache_dtype"),
    *("sample_drafts", "all_turns", "hf_overrides", "dtype", "device"),
)


def _serving(report: Report) -> Iterator[Block]:
    yield Heading("Serving")
    losses = [finding.message for finding in report.findings if finding.code is Code.LOSSY]
    if losses:
        yield Line(f"A conversion changed what this drafter computes. {' '.join(losses)}")
    if releases := served_by(report.engines):
        how = "as they were converted" if losses else "as they were trained"
        yield Line(f"By eaglekit's model of each engine, these releases read the files {how}:")
        yield Table(("Engine", "Releases"), [span.partition("@")[::2] for span in releases])
    else:
        yield Line("No engine is known to serve these files as they are.")
    yield from map(Line, report.notes)
    for verdict in newest_verdicts(report.engines).values():
        if verdict.launch:
            yield Command(verdict.launch)


def _measured(report: Report) -> Iterator[Block]:
    if not (acceptance := report.acceptance):
        return
    yield Heading("Acceptance")
    yield length_line(report, acceptance)
    yield Line("That is the mean number of tokens that one pass of the target gives.")
    yield sampling_line(report)
    yield position_table(acceptance)
    yield from chain_table(acceptance)
    yield from speed_lines(report)
    if report.estimate and report.estimate.by_load:
        yield from load_details(report.estimate)
    settings = {name: report.settings.get(name) for name in _SETTINGS}
    rows = [(name, shown(value)) for name, value in settings.items() if value not in (None, {})]
    rows += [(name, "the publisher's own") for name in ("system", "template_options") if report.settings.get(name)]
    yield Table(("Setting", "Value"), rows)


def _section(report: Report) -> Iterator[Block]:
    if report.drafter and report.target:
        at_revision = f" at revision {report.target.revision}" if report.target.revision else ""
        yield Line(f"This is a drafter ({method_title(report.drafter)}) for {report.target.name}{at_revision}.")
    yield from _measured(report)
    yield from _serving(report)
    version = report.versions.get("eaglekit")
    yield Line(f"Measured with the reference decoder of eaglekit {version}. The full report is {REPORT_FILES['html']}.")


def _tags(report: Report) -> list[str]:
    engines = [engine for engine, verdict in newest_verdicts(report.engines).items() if verdict.launch]
    kinds = [report.drafter.kind] if report.drafter else []
    return ["speculative-decoding", *kinds, *engines, "eaglekit"]


def _set_metadata(card: Card, *, base_model: str | None, tags: list[str], earlier: list[str]) -> list[str]:
    """Gives the values that are ours."""
    stated = card.data.get("tags", [])
    theirs = [tag for tag in (stated if isinstance(stated, list) else [stated]) if tag not in earlier]
    added = [tag for tag in tags if tag not in theirs]
    if card.data.get("base_model") in (None, *earlier):
        card.data["base_model"] = base_model
        added += filter(None, [base_model])
    card.data["tags"] = [*theirs, *(tag for tag in tags if tag not in theirs)]
    return added


def with_our_section(card: Card, report: Report, *, base_model: str | None) -> str:
    """`report` is as others may see it, with a launch command for each engine that the card is to show."""
    found = _SECTION.search(card.text)
    if card.text.count("<!-- eaglekit:begin") != bool(found):
        message = "The marks around eaglekit's section of the model card are damaged."
        raise EaglekitError(Code.BAD_FILE, message, "Remove that section with its marks.")
    earlier = (found["added"] or "").split() if found else []
    added = _set_metadata(card, base_model=base_model, tags=_tags(report), earlier=earlier)
    section = "\n\n".join([_BEGIN.format(" ".join(added)), markdown_of(_section(report)), _END])
    if found:
        card.text = card.text[: found.start()] + section + card.text[found.end() :]
    else:
        card.text = card.text.rstrip("\n") + f"\n\n{section}\n"
    return card.content()


def new_card(title: str) -> Card:
    return Card(f"\n{markdown_of([Heading(title)], level=1)}\n")
