"""The maintainer's command, on small made-up releases that fail if any of their code is run."""

import io
import tarfile
import tomllib
import zipfile
from textwrap import dedent

import pytest

from eaglekit.engines.releases.release import Fact
from tools.engine_facts import sglang, vllm
from tools.engine_facts.__main__ import add_release, wrong_ranges
from tools.engine_facts.archive import read_archive
from tools.engine_facts.release_files import Entry, write_entries
from tools.engine_facts.symbols import Package

ROTARY = """
    def get_rope(kind, scaling):
        if kind == "yarn":
            return {key: scaling[key] for key in ("beta_fast", "truncate")}
"""
DRAFTER = """
    class LlamaForCausalLMEagle3:
        def __init__(self, config):
            eagle_config = getattr(config, "eagle_config", {})
            self.norms = getattr(config, "fc_norm", False), eagle_config.get("norm_before_fc")
    EntryClass = [LlamaForCausalLMEagle3]
"""
VLLM = {
    "vllm/__init__.py": "raise SystemExit('this was run')",
    "vllm/model_executor/layers/rotary_embedding/__init__.py": ROTARY,
    "vllm/model_executor/models/llama_eagle3.py": DRAFTER,
    "vllm/model_executor/models/registry.py": """
        _TEXT_GENERATION_MODELS = {
            "TappedForCausalLM": ("tapped", "Tapped"),
            "AliasForCausalLM": ("tapped", "Heir"),
            "PlainForCausalLM": ("plain", "Plain"),
        }
        _SPECULATIVE_DECODING_MODELS = {"Eagle3LlamaForCausalLM": ("llama_eagle3", "LlamaForCausalLMEagle3")}
    """,
    "vllm/model_executor/models/interfaces.py": """
        class SupportsPP: ...
        class EagleModelMixin: ...
        class SupportsEagle3:
            def set_aux_hidden_state_layers(self, layers): ...
    """,
    "vllm/model_executor/models/tapped.py": """
        from .interfaces import EagleModelMixin, SupportsEagle3, SupportsPP
        class Decoder(EagleModelMixin):
            supports_aux_hidden_states_over_pp = True
            def __init__(self):
                self.embed_tokens = None
        class Tapped(SupportsEagle3, SupportsPP):
            def __init__(self):
                self.model = Decoder()
                self.lm_head = None
        class Heir(Tapped): ...
    """,
    "vllm/model_executor/models/plain.py": """
        from .interfaces import SupportsEagle3
        class Decoder:
            def __init__(self):
                self.wte = None
        class Plain(SupportsEagle3):  # but its decoder gives no states
            def __init__(self):
                self.model = Decoder()
    """,
}
SGLANG = {
    "sglang/srt/layers/rotary_embedding.py": ROTARY,
    "sglang/srt/models/llama_eagle3.py": DRAFTER,
    "sglang/srt/models/families.py": """
        class Plain: ...
        class Lending(Plain):
            def get_embed_and_head(self): ...
        class Tapped(Lending):
            def set_eagle3_layers_to_capture(self, layer_ids):
                self.shifts = layer_ids[0] == 1
        EntryClass = [Plain, Lending, Tapped]
    """,
}


def dedented(files):
    return {name: dedent(text) for name, text in files.items()}


def archive(folder, files, version, kind="sdist"):
    metadata = f"Name: vllm\nVersion: {version}\nRequires-Dist: transformers<6,>=4.56\n"
    if kind == "wheel":
        with zipfile.ZipFile(folder / "release.whl", "w") as wheel:
            for name, text in (dedented(files) | {f"vllm-{version}.dist-info/METADATA": metadata}).items():
                wheel.writestr(name, text)
        return read_archive(folder / "release.whl")
    with tarfile.open(folder / "release.tar.gz", "w:gz") as tar:
        for name, text in (dedented(files) | {"PKG-INFO": metadata}).items():
            member = tarfile.TarInfo(f"vllm-{version}/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return read_archive(folder / "release.tar.gz")


def test_vllms_facts():
    facts = vllm.facts(Package(dedented(VLLM)))
    able = {"TappedForCausalLM", "AliasForCausalLM"}
    assert facts[Fact.TARGETS] == able | {"PlainForCausalLM"}
    for fact in (Fact.CAPTURABLE, Fact.SHARING, Fact.PIPELINED, Fact.CAPTURED_ACROSS_STAGES):
        assert facts[fact] == able, fact
    assert facts[Fact.HEADLESS] == {"PlainForCausalLM"}
    assert facts["drafters.llama_eagle3"] == {"Eagle3LlamaForCausalLM"}
    assert facts["fields.llama_eagle3"] == {"eagle_config", "fc_norm", "eagle_config.norm_before_fc"}
    assert facts[Fact.YARN_FIELDS] == {"beta_fast", "truncate"}


def test_sglangs_facts():
    facts = sglang.facts(Package(dedented(SGLANG)))
    assert facts[Fact.TARGETS] == {"Plain", "Lending", "Tapped"}
    assert facts[Fact.SHARING] == {"Lending", "Tapped"}
    assert facts[Fact.CAPTURABLE] == facts[Fact.SHIFTED_ONLY_FROM_ONE] == {"Tapped"}
    assert facts["drafters.llama_eagle3"] == {"LlamaForCausalLMEagle3"}


@pytest.mark.parametrize("kind", ["sdist", "wheel"])
def test_an_archive_becomes_an_entry(tmp_path, kind):
    entries = {}
    add_release("vllm", archive(tmp_path, VLLM, "0.36.0", kind), entries)
    assert list(entries) == ["0.36"]
    assert (entries["0.36"].transformers, len(entries["0.36"].facts[Fact.CAPTURABLE])) == (4, 2)


def test_a_release_whose_code_has_moved_is_left_out(tmp_path):
    entries = {}
    moved = {name.replace("rotary_embedding", "rotation"): text for name, text in VLLM.items()}
    (problem,) = add_release("vllm", archive(tmp_path, moved, "0.36.0"), entries)
    assert (entries, "found no yarn-fields" in problem) == ({}, True)


def test_the_loader_may_keep_the_embedding_for_every_family():
    loader = {"vllm/model_executor/model_loader/utils.py": "def load(model): build_target_embed_for_drafter(model)"}
    assert not vllm.facts(Package(dedented(VLLM)))[Fact.EMBEDDING_ON_LAST_STAGE]
    kept = vllm.facts(Package(dedented(VLLM | loader)))[Fact.EMBEDDING_ON_LAST_STAGE]
    assert kept == {"TappedForCausalLM", "AliasForCausalLM"}


def _with_families(count, *, pipelined):
    """So many targets, of which the first few can be pipelined."""
    table = {
        f"Family{index}": ("tapped", "Tapped") if index < pipelined else ("plain", "Plain") for index in range(count)
    }
    name = "vllm/model_executor/models/registry.py"
    return VLLM | {name: dedent(VLLM[name]) + f"_MULTIMODAL_MODELS = {table}"}


@pytest.mark.parametrize(
    ("count", "pipelined", "stops"),
    [(20, 0, True), (20, 20, True), (20, 7, False), (40, 10, False)],
    ids=["lost", "gained", "a few", "new targets"],
)
def test_a_large_change_stops_the_command_until_it_is_accepted(tmp_path, count, pipelined, stops):
    entries = {}
    add_release("vllm", archive(tmp_path, _with_families(20, pipelined=10), "0.35.0"), entries)
    later = archive(tmp_path, _with_families(count, pipelined=pipelined), "0.36.0")
    problems = add_release("vllm", later, entries)
    assert ("--accept pipelined" in " ".join(problems), "0.36" not in entries) == (stops, stops)
    add_release("vllm", later, entries, accepted=list(Fact))
    assert "0.36" in entries


def test_a_faults_range_is_held_to_the_source(tmp_path):
    relapse = {"vllm/model_executor/models/llama.py": "if idx in self.aux_hidden_state_layers: ..."}
    said = "vllm 0.36.0 has this fault: It takes hidden states before each layer, so never after the last."
    assert said in wrong_ranges("vllm", archive(tmp_path, VLLM | relapse, "0.36.0"))
    assert said not in wrong_ranges("vllm", archive(tmp_path, VLLM, "0.36.0"))


def test_each_file_holds_its_difference_from_the_one_before(tmp_path):
    entries = {"0.10": Entry(5, {"targets": {"B", "C"}}), "0.9": Entry(4, {"targets": {"A", "B"}})}
    write_entries("vllm", entries, tmp_path)
    later = tomllib.loads((tmp_path / "0.10.toml").read_text())
    assert (later["like"], later["added"], later["removed"]) == ("0.9", {"targets": ["C"]}, {"targets": ["A"]})
