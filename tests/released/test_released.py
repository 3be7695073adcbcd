"""What a release stored still opens, and what was written against it still runs."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import eaglekit
from eaglekit.io.formats.checkpoint import open_checkpoint
from tests.released import freeze, interface
from tests.support.paths import RELEASE, RELEASES, ROOT

COMMANDS = {
    release: {path.stem: json.loads(path.read_text()) for path in sorted((release / "commands").glob("*.json"))}
    for release in RELEASES
}
COUNTERS = ("drafts", "accepted", "accepted_per_position")
CORRECTED = {(RELEASE, "diagnose")}  # the release reported --sample-drafts, but measured without it
CORRECTED_CODES = {"check-failing": {"EK418"}}  # that vLLM runs no drafter under pipeline parallelism at all
UNDECIDED = {"diagnose", "diagnose-tree"}  # six short answers cannot show that a drafter is sound
OUTPUTS = {
    "record": "greedy.trace",
    "record-sampled": "sampled.trace",
    "record-logged": "logged.trace",
    "record-shaped": "shaped.trace",
    "convert": "converted",
    "convert-gguf": "converted.gguf",
    "convert-eagle1": "converted-eagle1",
    "convert-dflash": "converted-dflash",
    "convert-with-overlay": "converted-wide overlay",
    "convert-mtp": "mtp-overlay",
}


def upgraded(release, name, released):
    """The command, with the upgrade steps of CHANGELOG.md."""
    words = shlex.split(released["command"])
    if any(report.get("samples") for report in (released["json"], *released["json"].get("reports", []))):
        words.append("--samples")
    # These replace files that have no checksum.
    if name.startswith("baseline") or name in ("repair", "run") or (release, name) == (RELEASE, "record-again"):
        words.append("--overwrite")
    return [*words, "-k", "3"] if name == "validate-dflash" else words


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """A copy of the release's files, as the working folder."""
    monkeypatch.setattr("eaglekit.nn.memory.used_bytes", lambda _: 400 << 20)  # as in a process of its own
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "stored", symlinks=True))
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path / "cache"))
    return Path.cwd()


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))}
    return set()


def counters(report):
    requests = report.get("acceptance", {}).get("requests", [])
    own = [[request[name] for name in COUNTERS] for request in requests]
    return [own, *map(counters, report.get("reports", []))]


def error_codes(report):
    return {finding["code"] for finding in report["findings"] if finding["severity"] == "error"}


@pytest.mark.quick(20)
@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in COMMANDS[release]],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_command_gives_the_same_exit_code_keys_and_counters(cli, release, stored, name):
    released = COMMANDS[release][name]
    for output in OUTPUTS.get(name, "").split():
        (stored / output).rename(stored / f"earlier-{output}")
    if (release, name) == (RELEASE, "run"):  # its folder has no checksums
        shutil.rmtree(stored / "published")
    if name.startswith("cache"):
        cli(*shlex.split(COMMANDS[release]["validate-target"]["command"]))
    result = cli(*upgraded(release, name, released), "--format", "json", "--output", "scratch/output.json")
    assert result.code == (2 if name in UNDECIDED else released["exit_code"]), result.text
    before, now = released["json"], json.loads((stored / "scratch" / "output.json").read_text())
    of_the_findings = (".diagnosis.overrides.", *[".next_steps[]"] * (name in UNDECIDED))
    assert {path for path in key_paths(before) if not path.startswith(of_the_findings)} <= key_paths(now)
    assert (counters(now) == counters(before)) == ((release, name) not in CORRECTED)
    assert error_codes(now) == ({"EK604"} if name in UNDECIDED else CORRECTED_CODES.get(name, error_codes(before)))
    assert before.get("fingerprints", {}).get("target") == now.get("fingerprints", {}).get("target")
    if (release, name) != (RELEASE, "record-again"):  # it is recorded again, with its checksums
        assert before.get("trace", {}).get("reused") == now.get("trace", {}).get("reused")


def interface_of(release):
    return json.loads((release / "interface.json").read_text())


def test_the_stored_commands_use_every_flag_of_the_first_release():
    shared = {"--format", "--output", "--report"}  # one piece of code serves these for every command
    for name, flags in interface_of(RELEASE)["flags"].items():
        commands = [each["command"] for each in COMMANDS[RELEASE].values() if each["command"].startswith(name)]
        assert set(flags) - shared <= {word for command in commands for word in shlex.split(command)}, name
    assert COMMANDS[RELEASES[-1]].keys() == (freeze.STORING | freeze.USING).keys()


def test_the_interface_has_only_grown(release):
    today, earlier = interface.describe(ROOT / "action.yml"), interface_of(release)
    assert set(earlier["names"]) <= set(today["names"])
    assert earlier["codes"].items() <= today["codes"].items()
    for section in ("flags", "action"):
        for name, released in earlier[section].items():
            assert set(released) <= set(today[section][name]), name
    for name in earlier["signatures"].keys() - set(interface.RESULTS):
        released, parameters = earlier["signatures"][name], today["signatures"][name]
        assert released.items() <= parameters.items(), name
        assert not any(parameters[new]["required"] for new in parameters.keys() - released.keys()), name


def test_a_program_that_uses_every_released_name(release, stored):
    quick = {
        "prompts": eaglekit.Prompts(file="prompts.jsonl"),
        "decoding": eaglekit.Decoding(max_new_tokens=16, tree=eaglekit.Tree(3, 1, 4)),
        "runtime": eaglekit.Runtime(device="cpu"),
        "serving": eaglekit.Serving(),
        "overrides": eaglekit.Overrides(taps=(2, 4, 5)),
    }
    measured = eaglekit.validate("target", "eagle3", gates=eaglekit.Gates(min_acceptance_length=3.9), **quick)
    assert isinstance(measured, eaglekit.Report) and isinstance(measured.acceptance, eaglekit.Acceptance)
    assert isinstance(measured.findings[0], eaglekit.Finding)
    assert measured.findings[0].code is eaglekit.Code.BELOW_FLOOR
    assert counters(json.loads(eaglekit.render(measured, "json"))) == counters(COMMANDS[release]["baseline"]["json"])
    assert eaglekit.inspect("converted").drafter.layout == "eaglekit"
    assert eaglekit.convert("eagle3", "new", "target", options=eaglekit.Conversion(engines=("sglang",))).passed
    assert eaglekit.check("new", "target", engines=["sglang"]).passed
    assert eaglekit.record("target", "new.trace", **quick).passed
    assert eaglekit.diagnose(None, "eagle3", trace="new.trace").diagnosis.overrides == {}
    shutil.rmtree("published")
    assert eaglekit.run("recipe.yaml").conversion.written
    assert eaglekit.explain("EK404")[0].name == "engine-taps"
    assert "gates" in eaglekit.schema("recipe")["properties"]
    assert eaglekit.__version__
    with pytest.raises(eaglekit.EaglekitError):
        eaglekit.inspect("./absent")


@pytest.mark.parametrize("name", ["convert", "convert-gguf", "convert-eagle1"])
def test_the_same_inputs_still_convert_to_the_same_tensors(cli, release, stored, name):
    def tensors():
        found = open_checkpoint(OUTPUTS[name]).tensors
        return {key: (tensor.dtype, tensor.shape, tensor.array().tobytes()) for key, tensor in found.items()}

    before = tensors()
    (stored / OUTPUTS[name]).rename("earlier")
    assert cli(*shlex.split(COMMANDS[release][name]["command"])).code == 0
    assert tensors() == before


def test_a_manifest_keeps_its_keys(cli, release, stored):
    manifest = stored / "converted" / "eaglekit-manifest.json"
    released = json.loads(manifest.read_text())
    shutil.rmtree(manifest.parent)
    engines = [f"--engine={name}" for name in released["launch"]]  # which were the newest then
    assert cli(*shlex.split(COMMANDS[release]["convert"]["command"]), *engines).code == 0
    assert key_paths(released) <= key_paths(json.loads(manifest.read_text()))


def test_a_released_repair_still_repairs(cli, release, stored):
    assert cli("convert", "swapped", "repaired", "--recipe", "repair.yaml").code == 0
    result = cli("validate", "--target", "target", "--draft", "repaired", "--limit", 40, "--max-new-tokens", 24,
                 "--device", "cpu", "--format", "json")  # fmt: skip
    promised = COMMANDS[release]["repair"]["json"]["diagnosis"]["acceptance_length_after"]
    assert result.json["acceptance"]["acceptance_length"] == promised


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_the_same_inputs_still_convert_to_the_same_bytes(cli, release, stored):
    for name in ("convert", "convert-gguf", "convert-eagle1", "convert-dflash"):
        assert cli(*shlex.split(COMMANDS[release][name]["command"]), "--overwrite").code == 0
    for file in ("converted.gguf", *(each.relative_to(release) for each in release.glob("converted*/[cm]*"))):
        assert (stored / file).read_bytes() == (release / file).read_bytes(), file


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_a_stored_system_prompt_compares_by_fingerprint_and_is_not_repeated(cli, stored):
    flags = ("validate", "eagle3", "--baseline", "baseline-shaped.json", "--format", "json")
    result = cli(*flags, "--trace", "shaped.trace", "--system", "brief")
    assert (result.json["baseline"]["outcome"], "brief" in result.text) == ("passed", False)
    other = cli(*flags, "--trace", "greedy.trace")
    assert (other.code, "system (" in other.text, "brief" in other.text) == (2, True, False)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_a_loss_that_only_the_manifest_notes_follows_the_files(stored):
    manifest = stored / "converted" / "eaglekit-manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"warnings": ["EK502 Averaging is lossy."]}))
    assert eaglekit.convert("converted", "again", "target").passed
    assert "Averaging is lossy." in [each.message for each in eaglekit.inspect("again").findings]
