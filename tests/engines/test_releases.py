"""Each name selects its own release, and reports keep the many releases short."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eaglekit
from eaglekit import Code
from eaglekit.engines.catalogue import RELEASES, releases_of, select_releases, spans
from eaglekit.engines.releases.files import known_faults
from tests.support.drafters import random_drafter, save
from tests.support.zoo import codes


def names(selection):
    return [release.name for release in selection.releases]


def test_every_release_that_people_use_is_covered():
    wanted = [f"vllm@0.{minor}" for minor in range(11, 36)] + ["vllm@0.11.2"]
    wanted += [f"sglang@0.5.{patch}" for patch in range(5, 24)] + ["sglang@1.0"]
    for name in wanted:
        selection = select_releases([name])
        assert ({release.number for release in selection.releases}, selection.uncovered) == ({name}, ())


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("vllm", ["vllm@0.36"]),
        ("vllm@0.11.0", ["vllm@0.11"]),
        ("vllm@v0.24.1", ["vllm@0.24"]),
        ("vllm@0.32", ["vllm@0.32+gpu", "vllm@0.32+cpu"]),
        ("vllm@0.30+cpu", ["vllm@0.30+cpu"]),
        ("sglang@0.5", ["sglang@0.5.23"]),
        ("sglang@0.5.6.post2", ["sglang@0.5.6"]),
        ("sglang@1.0.1", ["sglang@1.0"]),
        ("trtllm@1.4", ["trtllm@1.4.0rc1"]),
    ],
)
def test_names(name, chosen):
    selection = select_releases([name])
    assert (names(selection), selection.uncovered) == (chosen, ())


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("vllm@0.4.0", "vllm@0.11"),
        ("vllm@0.99", "vllm@0.36"),
        ("vllm@0.11.3", "vllm@0.11.2"),
        ("vllm@0.36.1.dev7", "vllm@0.36"),
        ("sglang@0.5.24", "sglang@0.5.23"),
        ("trtllm@1.4.0rc9", "trtllm@1.4.0rc1"),
    ],
)
def test_a_release_that_is_not_covered_is_unknown_whatever_the_nearest_does(pair, tmp_path, name, nearest):
    shown = eaglekit.check(pair.draft, pair.target, engines=[nearest]).engines[0]
    report = eaglekit.check(pair.draft, pair.target, engines=[name])
    assert [(each.engine, each.verdict) for each in report.engines][:2] == [(name, "unknown"), (nearest, shown.verdict)]
    assert (report.exit_code, codes(report)) == (2, {Code.RELEASE_NOT_COVERED})
    assert f"--engine {nearest}." in report.findings[0].fix
    converted = eaglekit.convert(
        pair.draft, tmp_path / "out", pair.target, options=eaglekit.Conversion(engines=(name,))
    )
    assert (converted.exit_code, (tmp_path / "out").exists()) == (2, False)


def test_a_patch_release_has_its_own_rules(target, tmp_path):
    draft = save(tmp_path, *random_drafter("other-taps"))
    assert codes(eaglekit.check(draft, target, engines=["vllm@0.11"])) == {Code.ENGINE_TAPS}
    assert eaglekit.check(draft, target, engines=["vllm@0.11.2"]).passed


def test_the_table_merges_releases_with_one_verdict(cli, target, tmp_path):
    result = cli("check", save(tmp_path, *random_drafter("other-taps")), "--target", target)
    rows = result.out.partition("\nEngine  ")[2].partition("\n\n")[0].splitlines()[1:]
    assert [row.split("  ")[0] for row in rows] == [
        "vllm@0.11",
        "vllm@0.11.1 to 0.36",
        "sglang@0.5.5 to 1.0",
        "trtllm@1.4.0rc1",
        "llamacpp",
    ]


def covered_by(span):
    """The names that a reader would take it to mean."""
    first, _, last = span.partition(" to ")
    engine = first.partition("@")[0]
    ends = [select_releases([name]).releases for name in (first, f"{engine}@{last}" if last else first)]
    between = [each for each in releases_of(engine) if ends[0][0].version < each.version < ends[1][0].version]
    return {release.name for release in (*ends[0], *between, *ends[1])}


@given(st.sets(st.sampled_from([release.name for release in RELEASES]), max_size=6))
def test_spans_name_just_the_releases_given(left_out):
    given_names = {release.name for release in RELEASES} - left_out
    covered = set().union(*map(covered_by, spans(given_names)))
    assert given_names <= covered <= given_names | {"vllm@0.32+cpu"}  # a span is of releases as a GPU runs them


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_every_known_fault_has_a_link_and_a_release(engine):
    for fault in known_faults(engine):
        assert fault.link.startswith("https://github.com/")
        assert any(fault.covers(release.version) for release in releases_of(engine)), fault.what
