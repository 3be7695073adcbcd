"""Real llama.cpp runs our GGUF, and we read what its converter writes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import urllib.request

import numpy as np
import pytest

import eaglekit
from eaglekit.io.formats.checkpoint import open_checkpoint
from eaglekit.io.tensors import from_array
from eaglekit.trace.format import read_trace
from tests.engines.real.running import LIMIT, NEW_TOKENS, ours, serving
from tests.support import blocks, ggufs
from tests.support.drafters import save
from tests.support.paths import EXAMPLE, ROOT
from tests.support.zoo import CRASH, STOP

pytestmark = pytest.mark.engine

DFLASH = ROOT / "tests" / "references" / "drafters" / "smollm2-dflash"
AS_GGUF = eaglekit.Conversion(engines=("llamacpp",), dtype="float32")
EXACTLY = ["-c", 2048, "-np", 1, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32", "-fa", "off"]
SELECTOR = {"nested": blocks.DFLASH2["nested"] | {"selector_top_k": 5}}  # as many as fit a tiny drafter's width
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(autouse=True, scope="module")
def _has_server():
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on PATH")


def their_convert(source, out, *options):
    script = os.environ.get("EAGLEKIT_LLAMACPP_CONVERTER") or shutil.which("convert_hf_to_gguf.py")
    if not script:
        pytest.skip("needs convert_hf_to_gguf.py on PATH, or in EAGLEKIT_LLAMACPP_CONVERTER")
    subprocess.run([sys.executable, script, source, "--outfile", out, "--outtype", "f32", *options], check=True)
    return out


def their_rounds(command, target, trace, new_tokens):
    """For each request, by the printed command. Its counts of drafts stop at the token limit; rounds do not differ."""
    rounds = []
    with serving([*(target if word == "TARGET.gguf" else word for word in shlex.split(command)), *EXACTLY]) as url:
        for recording in read_trace(trace).recordings:
            body = {"prompt": recording.prompt_ids(), "n_predict": new_tokens, "temperature": 0}
            body |= {"cache_prompt": False, "return_tokens": True}
            request = urllib.request.Request(
                f"{url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.urlopen(request, timeout=300) as response:
                answer = json.load(response)
            assert answer["tokens"] == recording.output_ids()
            timings = answer["timings"]
            rounds.append(timings["predicted_n"] - 1 - timings.get("draft_n_accepted", 0))
    return rounds


def our_rounds(acceptance):
    return [request.drafts for request in acceptance.requests]


@pytest.fixture(scope="module")
def recorded(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    target = their_convert(smollm2, folder / "target.gguf")
    prompts, decoding = eaglekit.Prompts(limit=LIMIT), eaglekit.Decoding(max_new_tokens=NEW_TOKENS)
    eaglekit.record(smollm2, folder / "trace", taps="all", prompts=prompts, decoding=decoding)
    return target, folder / "trace"


@pytest.mark.parametrize("with_tokenizer", [True, False])
@pytest.mark.parametrize("source", [EXAMPLE, DFLASH], ids=["eagle3", "dflash"])
def test_it_runs_our_gguf(smollm2, recorded, tmp_path, source, with_tokenizer):
    described = smollm2 if with_tokenizer else shutil.copy(f"{smollm2}/config.json", tmp_path)
    report = eaglekit.convert(source, tmp_path / "draft.gguf", described, options=AS_GGUF)
    theirs = their_rounds(report.engines[0].launch, *recorded, NEW_TOKENS)
    acceptance = eaglekit.validate(smollm2, source, trace=recorded[1]).acceptance
    print("llama.cpp", theirs, "eaglekit", our_rounds(acceptance), acceptance.acceptance_length)
    assert theirs == our_rounds(acceptance)


def test_we_read_its_gguf(smollm2, tmp_path):
    draft = their_convert(EXAMPLE, tmp_path / "draft.gguf", "--target-model-dir", smollm2)
    assert ours(smollm2, draft) == ours(smollm2, EXAMPLE)


@pytest.mark.parametrize("variant", ["smollm2", "dspark", "dflash2"])
def test_a_block_drafter_is_written_as_its_converter_writes_it(smollm2, tmp_path, variant):
    source = DFLASH
    if variant != "smollm2":
        sizes = {"hidden_size": 576, "vocab_size": 49152, "num_target_layers": 30}
        options = blocks.SLIDING | {"is_causal": False, "rope_is_neox_style": False}
        config, weights = blocks.random_drafter(variant, **sizes, **options)
        source = save(tmp_path / "source", config, {name: each**3 for name, each in weights.items()})  # as if trained
    their_convert(source, tmp_path / "theirs.gguf", "--target-model-dir", smollm2)
    assert eaglekit.convert(source, tmp_path / "ours.gguf", smollm2, options=AS_GGUF).passed
    theirs, written = open_checkpoint(tmp_path / "theirs.gguf"), open_checkpoint(tmp_path / "ours.gguf")
    assert theirs.tensors.keys() == written.tensors.keys()
    for name, tensor in theirs.tensors.items():
        assert np.array_equal(tensor.array(), written.tensors[name].array()), name
    for key, value in theirs.metadata.items():
        if key.startswith("dflash.") and key != "dflash.context_length":  # which we raise to the target's
            assert written.metadata[key] == value, key
    assert theirs.metadata["tokenizer.ggml.mask_token_id"] == written.metadata["tokenizer.ggml.mask_token_id"]
    assert eaglekit.check(tmp_path / "theirs.gguf", smollm2, source=source).passed


class Tiny:
    """Briefly trained block drafters for a tiny target, on 80 prompts."""

    def __init__(self, zoo, folder):
        self.model, self.folder = zoo.target("llama")
        self.target, self.trace = ggufs.tiny_llama(self.folder, folder / "target.gguf"), zoo.trace(many=True)

    def converted(self, folder, variant, **changes):
        source = save(folder / "source", *blocks.train(self.model, *blocks.random_drafter(variant, **changes)))
        report = eaglekit.convert(source, folder / "draft.gguf", self.folder, options=AS_GGUF)
        return source, folder / "draft.gguf", report.engines[0].launch

    def ours(self, draft):
        decoding = eaglekit.Decoding(k=4)
        report = eaglekit.validate(self.folder, draft, trace=self.trace, decoding=decoding, as_trained=True)
        return our_rounds(report.acceptance)

    def theirs(self, command):
        return their_rounds(command, self.target, self.trace, read_trace(self.trace).identity.settings.max_new_tokens)


@pytest.fixture(scope="module")
def tiny(zoo, tmp_path_factory):
    return Tiny(zoo, tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("dflash-causal", {}),
        ("dflash-sliding", {}),
        ("dflash-mixed", {"is_causal": False, "sliding_window": 5}),
        ("dflash-anchor", {}),
        ("dflash-own-tables", {}),
        ("dflash-adjacent-pairs", {}),
        ("dflash", {"partial_rotary_factor": 0.5}),
        ("dflash", {"rope_scaling": YARN}),
        ("dflash", {"rope_scaling": LLAMA3}),
        ("dspark", {}),
        ("dspark-late", {"draft_vocab_size": 56}),
        ("dflash2", SELECTOR),
    ],
)
def test_each_kind_of_block_drafter_takes_as_many_rounds(tiny, tmp_path, variant, changes):
    source, _, command = tiny.converted(tmp_path, variant, **changes)
    assert tiny.theirs(command) == tiny.ours(source)


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    """One that every key matters to."""
    changes = blocks.SLIDING | {"is_causal": True, "sliding_window": 5, "draft_vocab_size": 56}
    return tiny.converted(tmp_path_factory.mktemp("sound"), "dspark-late", **changes)


@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({"dflash.attention.causal": None}, {}),
        ({"dflash.attention.sliding_window": None}, {}),
        ({"dflash.target_layers": [0, 2, 5]}, {}),
        ({"dflash.sample_from_anchor": None}, {}),
        ({"tokenizer.ggml.mask_token_id": 9}, {}),
        ({}, {"d2t": from_array(np.arange(8, 64))}),
    ],
    ids=["causality", "window", "layers", "anchor", "mask", "map"],
)
def test_it_misreads_an_edited_file_as_we_say(tiny, sound, tmp_path, keys, tensors):
    source, draft, command = sound
    edited = ggufs.edited(draft, tmp_path / "edited.gguf", keys, tensors)
    assert tiny.theirs(command.replace(str(draft), str(edited))) == tiny.ours(edited) != tiny.ours(source)


def test_sections_for_a_multimodal_target_change_nothing(tiny, sound, tmp_path):
    source, draft, command = sound
    edited = ggufs.edited(draft, tmp_path / "edited.gguf", {"dflash.rope.dimension_sections": [4, 0, 0, 0]})
    assert tiny.theirs(command.replace(str(draft), str(edited))) == tiny.ours(edited) == tiny.ours(source)


def test_it_drafts_no_more_than_the_block_holds(tiny, sound):
    source, _, command = sound
    assert tiny.theirs(command.replace("--spec-draft-n-max 4", "--spec-draft-n-max 7")) == tiny.ours(source)


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({"dflash.target_layers": [1, 3, 8]}, CRASH),
        ({"dflash.block_size": None}, STOP),
        ({"tokenizer.ggml.model": "none"}, CRASH),
        ({"tokenizer.ggml.mask_token_id": None}, CRASH),
    ],
)
def test_it_fails_where_we_say(tiny, sound, tmp_path, keys, verdict):
    _, draft, command = sound
    edited = ggufs.edited(draft, tmp_path / "edited.gguf", keys)
    command = command.replace(str(draft), str(edited))
    assert eaglekit.check(edited, tiny.folder, engines=["llamacpp"]).engines[0].verdict == verdict
    with pytest.raises(ConnectionError) if verdict == CRASH else pytest.raises(AssertionError, match="server stopped"):
        tiny.theirs(command)
