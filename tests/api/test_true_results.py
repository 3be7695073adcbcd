"""A green result is true: some engine serves the files, every option is obeyed, and a guess stays a guess."""

import json

import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, Decoding, Overrides, Tree
from tests.support import layouts
from tests.support.drafters import random_drafter, save
from tests.support.recipes import write_recipe
from tests.support.zoo import codes, counters

NO_ENGINE, OPTION_UNUSED = "EK417", "EK009"


def test_check_fails_when_engines_fail_for_different_reasons(cli, unservable, target):
    result = cli("check", unservable["no engine"], "--target", target, "--format", "json")
    assert "fine" not in [engine["verdict"] for engine in result.json["engines"]]
    assert (result.code, result.json["findings"][0]["code"]) == (1, NO_ENGINE)


@pytest.mark.parametrize("name", ["no engine", "only an old release"])
def test_validate_fails_files_that_no_engine_serves_and_still_measures(cli, zoo, unservable, name):
    flags = ("validate", "--trace", zoo.trace(), "--draft", unservable[name], "--min-acceptance-length", 1.1)
    for gated in (cli(*flags), cli(*flags, "--require-engine")):
        assert (gated.code, f"error {NO_ENGINE}" in gated.out, "Acceptance length" in gated.out) == (1, True, True)
        assert "vllm@0.36 will" in gated.words
        assert "orth serving" not in gated.words
    unasked = cli(*flags, "--as-trained", "--format", "json")
    assert (unasked.code, "engines" in unasked.json) == (0, False)
    for contradiction in (["--require-engine"], ["--engine", "vllm"]):
        assert cli(*flags, "--as-trained", *contradiction).code == 2


def test_validate_says_which_engines_would_serve(cli, zoo, pair, unservable):
    flags = ("validate", "--trace", zoo.trace(), "--require-engine", "--format", "json")
    result = cli(*flags, "--draft", pair.draft)
    assert (result.code, NO_ENGINE in result.out) == (0, False)
    checked = eaglekit.check(pair.draft, pair.target)
    assert [engine["verdict"] for engine in result.json["engines"]] == [engine.verdict for engine in checked.engines]
    assert cli(*flags, "--draft", unservable["only an old release"], "--engine", "vllm@0.11").code == 0


def test_the_gpus_runner_is_measured_on_any_device_and_the_gate_covers_both(cli, zoo, pair, tmp_path):
    """Only the GPU's runner reads target_layer_ids, and so misses the trained layers."""
    config = pair.config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}}
    flags = ("validate", "--trace", zoo.trace(), "--draft", save(tmp_path, config, pair.weights), "--device", "cpu")
    flags += ("--taps", "2,4,5", "--engine")
    assert "vllm@0.32+gpu" in cli(*flags, "vllm@0.32").out
    assert "vllm@0.32+cpu" not in cli(*flags, "vllm@0.32").out
    layouts.edit_config(tmp_path, target_layer_ids=[0, 1, 2])
    assert cli(*flags, "vllm@0.32+cpu").code == 0
    assert "vllm@0.32+gpu takes the hidden states of layers [1, 2, 3]" in cli(*flags, "vllm@0.32").out


@pytest.mark.parametrize(
    "flags",
    [
        ("--engine", "sglang", "--engine", "vllm"),
        ("--min-acceptance-length", "3.9", "--min-acceptance-length", "1"),
        ("--min-category-length", "a=3.9", "--min-category-length", "a=1"),
        ("--set", "norm_output=true", "--set", "norm-output=false"),
        ("--rope-scaling", '{"factor": 2}', "--hf-overrides", '{"rope_scaling": {"factor": 4}}'),
        ("--min-position-rates", ""),
        ("--baseline", ""),
        ("--engine", ""),
        ("--server", ""),
    ],
    ids=" ".join,
)
def test_an_option_that_would_be_dropped_is_an_error(cli, zoo, pair, flags):
    result = cli("validate", "--trace", zoo.trace(), "--draft", pair.draft, *flags)
    assert (result.code, "EK001" in result.err, flags[0].lstrip("-") in result.err) == (2, True, True), result.text


def test_the_same_value_twice_is_no_conflict(cli, zoo, pair):
    assert cli("validate", "--trace", zoo.trace(), "--draft", pair.draft, "-k", 2, "-k", 2).code == 0


def test_an_option_without_effect_is_named(cli, zoo, pair, tmp_path):
    validate = ("validate", "--trace", zoo.trace(), "--draft", pair.draft)
    convert = ("convert", pair.draft, tmp_path / "out", "--target", pair.target, "--dry-run")
    gated = write_recipe(tmp_path / "r.yaml", gates={"min_acceptance_length": 3.9})
    for arguments in [
        (*validate, "--tree", "3,2,4", "-k", 5),
        (*validate, "--tree", "3,2,4", "--max-k", 5),
        (*validate, "--tolerance", 0.01),
        (*convert, "--engine", "llamacpp", "--max-shard-size", "1KB"),
        (*convert, "--limit", 3),
        (*convert, "--recipe", gated),
    ]:
        assert f"warning {OPTION_UNUSED}" in cli(*arguments).out, arguments
    assert OPTION_UNUSED not in cli(*validate, "--tree", "3,2,4").out + cli(*convert).out


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "decoding",
    [
        Decoding(tree=Tree(5, 4, 8)),
        Decoding(k=2, max_k=4, draft_cost=0.2),
        Decoding(temperature=0.8, sample_drafts=True, max_k=3),
    ],
    ids=["tree", "chains", "sampled drafts"],
)
def test_diagnose_measures_what_it_reports(pair, decoding):
    options = {"decoding": decoding, "prompts": eaglekit.Prompts(limit=16), "runtime": eaglekit.Runtime(device="cpu")}
    diagnosed = eaglekit.diagnose(pair.target, pair.draft, **options)
    assert diagnosed.acceptance == eaglekit.validate(pair.target, pair.draft, **options).acceptance


def test_record_keeps_room_for_k(cli, zoo, target, tmp_path):
    flags = ("--prompts", zoo.prompts, "--max-new-tokens", 4, "-k", 4, "--max-k", 2, "--format", "json")
    assert cli("record", "--target", target, "--out", tmp_path / "t", *flags).json["trace"]["max_k"] == 4


def test_a_replay_keeps_to_the_batch_size(zoo, pair):
    done = []
    runtime = eaglekit.Runtime(device="cpu", batch_size=2)
    report = eaglekit.validate(
        None, pair.draft, trace=zoo.trace(), runtime=runtime, progress=lambda *s: done.append(s[1])
    )
    assert done == [2, 4, 6]
    assert counters(report) == counters(zoo.validate(pair))


@pytest.mark.parametrize("meeting", [{}, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}], ids=["alone", "in a job"])
def test_a_rank_in_the_environment_silences_nothing(cli, zoo, pair, tmp_path, monkeypatch, meeting):
    recipe = write_recipe(tmp_path / "r.yaml", draft=pair.draft, target=pair.target, trace=zoo.trace())
    commands = [("check", pair.draft, "--target", pair.target), ("run", recipe)]
    if not meeting:
        commands.append(("validate", "--trace", zoo.trace(), "--draft", pair.draft))
    for name, value in ({"RANK": "1", "WORLD_SIZE": "8"} | meeting).items():
        monkeypatch.setenv(name, value)
    for command in commands:
        result = cli(*command, "--report", tmp_path / "r.json")
        assert (result.code, result.out.startswith(f"{command[0]}: passed\n")) == (0, True)
        assert json.loads((tmp_path / "r.json").read_text())["command"] == command[0]


def _doubtful_map(config, weights):
    """Valid both as offsets and as ids, with no t2d to say which."""
    sizes = {"vocab_size": 400, "draft_vocab_size": 100}
    tensors = {"d2t": torch.arange(100), "lm_head.weight": torch.randn(100, 32)}
    return config | sizes, layouts.without(weights, "t2d") | tensors


STATED = {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}
# How the source leaves a value open, a word of the warning, and the override that settles it.
GUESSES = {
    "taps": (lambda c, w: (layouts.without(c, *STATED), w), "auxiliary layers", {"taps": (2, 4, 5)}),
    "rope": (lambda c, w: (layouts.without(c, "rope_theta"), w), "rope_theta", {"rope_theta": 500}),
}
# How the source gives two readings, the finding, and the override that settles it.
DOUBTS = {
    "taps": (lambda c, w: (c | {"target_layer_ids": [0, 1, 2]}, w), Code.CONFIG_CONTRADICTED, {"taps": (2, 4, 5)}),
    "ids or offsets": (_doubtful_map, Code.MAP_ABSOLUTE, {"token_map": "offsets"}),
    "d2t or t2d": (lambda c, w: (c, w | {"t2d": w["t2d"].roll(1)}), Code.MAP_INVALID, {"token_map": "offsets"}),
    "trainer": (
        lambda c, w: (c | {"architectures": ["LlamaForCausalLMEagle4"]}, w),
        Code.VALUE_ASSUMED,
        {"layout": "vllm"},
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_convert_does_not_choose_between_two_readings(target, tmp_path, name):
    change, code, stated = DOUBTS[name]
    config, weights = change(*random_drafter(**STATED))
    target = layouts.target_config(tmp_path / "target", target, vocab_size=config["vocab_size"])
    draft = save(tmp_path / "source", config, weights)
    refused = eaglekit.convert(draft, tmp_path / "out", target)
    assert (refused.exit_code, codes(refused), (tmp_path / "out").exists()) == (2, {code}, False)
    assert eaglekit.convert(draft, tmp_path / "out", target, overrides=Overrides(**stated)).passed
    assert eaglekit.check(tmp_path / "out", target).passed


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
@pytest.mark.parametrize("name", GUESSES)
def test_a_guess_stays_a_guess_until_someone_states_it(target, tmp_path, name, engine):
    change, word, stated = GUESSES[name]
    config, weights = change(*random_drafter(**STATED))
    target = layouts.target_config(tmp_path / "target", target, vocab_size=config["vocab_size"])
    options, draft = Conversion(engines=(engine,)), save(tmp_path / "source", config, weights)
    for out in (tmp_path / "once", tmp_path / "twice"):
        assert eaglekit.convert(draft, out, target, options=options).passed
        (guess,) = (f for f in eaglekit.check(out, target).findings if f.code is Code.VALUE_ASSUMED)
        assert word in guess.message
        draft = out
    assert eaglekit.convert(draft, tmp_path / "stated", target, options=options, overrides=Overrides(**stated)).passed
    assert Code.VALUE_ASSUMED not in codes(eaglekit.check(tmp_path / "stated", target), "warning")
