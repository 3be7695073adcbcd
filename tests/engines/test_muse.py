"""Muse Glimmer's assistant, as transformers' own class saves and computes it."""

import pytest
import torch
import transformers

import eaglekit
from eaglekit import Code
from tests.support import blocks, drafters, oracle
from tests.support.layouts import edit_config, read_config, target_config
from tests.support.zoo import FINE, LOSS, STOP, assert_close, codes

pytestmark = pytest.mark.skipif(
    not hasattr(transformers, "MuseGlimmerAssistantModel"), reason="this release of transformers lacks the class"
)
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_VOCAB_SIZE = 202048


@pytest.fixture
def assistant(tmp_path):
    torch.manual_seed(0)
    sizes = {key: blocks.BASE[key] for key in _SIZES}
    config = transformers.MuseGlimmerAssistantConfig(
        **sizes, **blocks.NESTED, block_size=5, bos_token_id=0, eos_token_id=1, pad_token_id=1
    )
    model = transformers.MuseGlimmerAssistantModel(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(tmp_path / "assistant")
    return model, tmp_path / "assistant"


@pytest.fixture
def muse(target, tmp_path):
    text = read_config(target) | {"model_type": "muse_glimmer_text", "vocab_size": _VOCAB_SIZE, "architectures": None}
    folder = target_config(tmp_path / "muse", target)
    (folder / "config.json").write_text("{}")
    edit_config(
        folder, architectures=["MuseGlimmerForConditionalGeneration"], model_type="muse_glimmer", text_config=text
    )
    return folder


def verdicts(draft, target, *engines):
    return [each.verdict for each in eaglekit.check(draft, target, engines=list(engines)).engines]


def test_its_first_round_is_what_transformers_computes(zoo, assistant):
    (model, draft), llama, recording = assistant, zoo.target("llama")[0], zoo.first_recording()
    tokens = torch.tensor([recording.prompt_ids() + recording.output_ids()[:1]])
    _, states = oracle.target_pass(llama, tokens[:, :-1])
    context = torch.cat([states[layer + 1] for layer in blocks.NESTED["target_layer_ids"]], dim=-1)
    block = torch.tensor([[tokens[0, -1], *[blocks.NESTED["mask_token_id"]] * 4]])
    with torch.no_grad():
        outputs = model(llama.get_input_embeddings()(block), context).last_hidden_state
        expected = llama.lm_head(outputs[0, 1:])
    assert_close(zoo.logits(draft, k=4)[:, 0], expected)
    assert eaglekit.check(draft, zoo.target("llama")[1]).drafter.layout == "muse-glimmer"


def test_the_releases_that_have_its_class_serve_it(assistant, muse):
    _, draft = assistant
    assert "vocab_size" not in read_config(draft)
    assert verdicts(draft, muse, "vllm@0.28", "vllm@0.35", "vllm", "sglang@0.5.18", "sglang") == [FINE] * 5
    assert eaglekit.check(draft, muse).passed
    assert eaglekit.inspect(draft).passed


def test_earlier_releases_need_it_converted(zoo, assistant, target, tmp_path):
    _, draft = assistant
    assert verdicts(draft, target, "vllm@0.27", "sglang@0.5.17") == [STOP, STOP]
    options = eaglekit.Conversion(engines=("vllm@0.27", "sglang@0.5.17"))
    assert eaglekit.convert(draft, tmp_path / "out", target, options=options).passed
    assert_close(zoo.logits(tmp_path / "out", "vllm@0.27"), zoo.logits(draft))


def test_only_newer_releases_of_vllm_know_its_defaults(assistant, muse):
    _, draft = assistant
    config = read_config(draft)
    del config["layer_types"], config["rope_parameters"]
    (draft / "config.json").write_text("{}")
    edit_config(draft, **config)
    assert verdicts(draft, muse, "vllm@0.32+gpu", "vllm@0.33", "sglang") == [LOSS, FINE, LOSS]


def test_one_release_of_sglang_shifts_its_ids_on_any_target(assistant, target):
    assert verdicts(assistant[1], target, "sglang@0.5.18", "sglang@0.5.19") == [LOSS, FINE]


@pytest.mark.parametrize(("variant", "verdict"), [("dflash", LOSS), ("dspark", LOSS), ("dflash2", FINE)])
def test_sglang_takes_other_drafters_ids_for_inputs_on_that_target(muse, tmp_path, variant, verdict):
    draft = drafters.save(tmp_path / "draft", *blocks.random_drafter(variant))
    edit_config(muse, text_config=read_config(muse)["text_config"] | {"vocab_size": blocks.BASE["vocab_size"]})
    report = eaglekit.check(draft, muse, engines=["sglang"])
    assert (report.engines[0].verdict, codes(report) <= {Code.ENGINE_TAPS}) == (verdict, True)
    assert eaglekit.convert(
        draft, tmp_path / "out", muse, options=eaglekit.Conversion(engines=("sglang", "vllm"))
    ).passed
