"""Muse Glimmer's layout, and a block drafter that overflows float16, in the engines themselves."""

import pytest
from safetensors.torch import load_file

import eaglekit
from tests.engines.real.engines import ENGINES
from tests.engines.real.running import interpreter
from tests.references.generated.cases import NEW_TOKENS, Case
from tests.support.drafters import save
from tests.support.layouts import edit_config, read_config, without

pytestmark = pytest.mark.engine

CASE = Case.named("dflash/flat//0")


def both_counts(name, target, draft, command, logs, dtype):
    """The rounds and the accepted drafts, by eaglekit and by the engine."""
    prompts, decoding = (
        eaglekit.Prompts(file=target / "prompts.txt"),
        eaglekit.Decoding(k=CASE.k, max_new_tokens=NEW_TOKENS),
    )
    ours = eaglekit.validate(target, draft, engine=name, prompts=prompts, decoding=decoding).acceptance
    engine = ENGINES[name]
    with engine.imported(interpreter(engine.variable), logs) as run:
        answer = run(command, CASE.prompts, NEW_TOKENS, dtype=dtype)
    assert answer["outcome"] == "ran", answer
    return (ours.drafts, sum(ours.accepted_per_position)), (answer["drafts"], sum(answer["accepted"]))


@pytest.mark.parametrize("name", ["vllm@0.32+gpu", "sglang@1.0"])
def test_muse_glimmers_layout(tmp_path, name):
    target, plain = CASE.save_target(tmp_path), CASE.save_drafter(tmp_path / "plain")
    config = read_config(plain)
    stated = without(config, "dflash_config", "num_target_layers") | config["dflash_config"]
    stated |= {"architectures": ["MuseGlimmerAssistantModel"], "model_type": "muse_glimmer_assistant"}
    stated |= {"sliding_window": 12, "layer_types": ["sliding_attention"] * config["num_hidden_layers"]}
    weights = load_file(plain / "model.safetensors")
    for ours, theirs in (("fc", "encoder.fc"), ("hidden_norm", "encoder.output_norm_enc")):
        weights[f"{theirs}.weight"] = weights.pop(f"{ours}.weight")
    draft = save(tmp_path / "assistant", stated, weights)
    command = eaglekit.check(draft, target, engines=[name], k=CASE.k).engines[0].launch
    ours, theirs = both_counts(name, target, draft, command, tmp_path, "float32")
    assert ours == theirs
    assert ours[1] > 10


def test_an_overflow_of_float16(tmp_path):
    name, target, draft = "vllm@0.32+gpu", CASE.save_target(tmp_path), CASE.save_drafter(tmp_path / "draft")
    command = eaglekit.check(draft, target, engines=[name], k=CASE.k).engines[0].launch
    edit_config(target, dtype="float16")
    assert all(accepted > 10 for _, accepted in both_counts(name, target, draft, command, tmp_path, None))

    weights = load_file(draft / "model.safetensors")
    fc = weights["fc.weight"]
    loud = save(tmp_path / "loud", read_config(draft), weights | {"fc.weight": fc * 60000 / fc.abs().max()})
    counts = both_counts(name, target, loud, command.replace(str(draft), str(loud)), tmp_path, None)
    assert [accepted for _, accepted in counts] == [0, 0]
