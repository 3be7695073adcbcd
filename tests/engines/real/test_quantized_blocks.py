"""The verdicts on quantized block drafters, against the engines themselves."""

import re
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

import eaglekit
from tests.engines.real.engines import ENGINES, SGLANG
from tests.engines.real.running import interpreter
from tests.references.generated.cases import NEW_TOKENS, Case
from tests.support.layouts import edit_config, read_config, without
from tests.support.quantized_blocks import CASES
from tests.support.zoo import FINE, LOSS, STOP

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module", params=["vllm@0.27+gpu", "vllm@0.32+gpu", "sglang@1.0"])
def engine(request, tmp_path_factory):
    real = ENGINES[request.param]
    real = replace(real, program="serve_sglang_packed.py") if real is SGLANG else real
    with real.imported(interpreter(real.variable), tmp_path_factory.mktemp("logs")) as run:
        yield real.name, run


def _halve_groups(draft):
    """vLLM's CPU kernel takes no matrix of fewer than 32 rows."""
    own, weights = read_config(draft)["dflash_config"], load_file(draft / "model.safetensors")
    doubled = {name: each.repeat_interleave(2, 0) for name, each in weights.items() if "kernel_projection" in name}
    save_file(weights | doubled, draft / "model.safetensors", {"format": "pt"})
    edit_config(draft, dflash_config=own | {"conv_group_size": own["conv_group_size"] // 2})


@pytest.mark.parametrize("name", CASES)
def test_the_engine_bears_the_verdict_out(engine, name, tmp_path_factory):
    (release, run), quantized, folder = engine, CASES[name], tmp_path_factory.mktemp("case")
    case = Case.named(f"{quantized.kind}/flat//0")
    target, draft = case.save_target(folder), case.save_drafter(folder / "draft")
    if quantized.kind == "dflash2":
        _halve_groups(draft)
    plain = eaglekit.check(draft, target, engines=[release], k=case.k).engines[0]
    if not plain.launch:
        pytest.skip(f"{release} does not serve the plain drafter either")
    quantized.save(draft, "W4A16")
    ours = eaglekit.validate(
        target,
        draft,
        as_trained=True,
        prompts=eaglekit.Prompts(file=target / "prompts.txt"),
        decoding=eaglekit.Decoding(k=case.k, max_new_tokens=NEW_TOKENS),
    ).acceptance.acceptance_length

    dtype = "bfloat16" if release.startswith("vllm") else "float32"  # whichever has kernels on a CPU
    answer = run(plain.launch, case.prompts, NEW_TOKENS, dtype=dtype, label=name)
    print(ours, without(answer, "answers"))
    verdict = STOP
    if answer["outcome"] == "ran":
        theirs = 1 + sum(answer["accepted"]) / answer["drafts"]
        verdict = FINE if theirs == pytest.approx(ours, rel=0.1 if dtype == "bfloat16" else 1e-9) else LOSS
    assert verdict == quantized.verdicts[release]
    assert verdict != STOP or re.search("no attribute .weight|no module or parameter", answer["error"])
