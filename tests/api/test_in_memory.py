"""A drafter in memory gives the report of the same drafter in files."""

import re

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import eaglekit
from eaglekit import Code, EaglekitError
from eaglekit.io import tensors as lazy
from eaglekit.io.formats.memory import checkpoint_in_memory
from eaglekit.io.formats.torch import read_torch, to_torch
from tests.support import oracle
from tests.support.drafters import random_drafter, save
from tests.support.paths import ROOT
from tests.support.simulated_gpu import simulated_gpus
from tests.support.training import as_module
from tests.support.zoo import assert_mixed, codes, counters


def validate(zoo, draft, **options):
    return eaglekit.validate(None, draft, trace=zoo.trace(), **options)


def from_files(zoo, folder, **options):
    return validate(zoo, folder, runtime=eaglekit.Runtime(device="cpu"), **options)


def outcome(report):
    verdicts = [(each.engine, each.verdict, each.codes) for each in report.engines or ()]
    return report.exit_code, report.acceptance, verdicts, [(each.code, each.severity) for each in report.findings]


@pytest.fixture(scope="module")
def saved(zoo, pair):
    report = from_files(zoo, pair.draft)
    assert_mixed(report.acceptance)
    return outcome(report)


def wrapped_inside(pair):
    module = as_module(pair.weights, pair.config)
    module.layers.add_module("0", checkpoint_wrapper(torch.compile(getattr(module.layers, "0"))))
    return module


def inference_tensors(pair):
    with torch.inference_mode():
        return {name: weight.clone() for name, weight in pair.weights.items()}


HANDED_OVER = {
    "state dict": lambda pair: (pair.weights, pair.config),
    "parameters": lambda pair: (as_module(pair.weights).state_dict(keep_vars=True), pair.config),
    "prefixes": lambda pair: ({f"module._orig_mod.{name}": each for name, each in pair.weights.items()}, pair.config),
    "strided": lambda pair: ({name: each.t().contiguous().t() for name, each in pair.weights.items()}, pair.config),
    "inference tensors": lambda pair: (inference_tensors(pair), pair.config),
    "module": lambda pair: (as_module(pair.weights, pair.config), None),
    "another config": lambda pair: (as_module(pair.weights, {"hidden_size": 1}), pair.config),
    "wrappers": lambda pair: (torch.compile(torch.nn.DataParallel(as_module(pair.weights, pair.config))), None),
    "wrapped layers": lambda pair: (wrapped_inside(pair), None),
}


@pytest.mark.parametrize("form", HANDED_OVER)
def test_what_trainers_hand_over(zoo, pair, saved, form):
    draft, config = HANDED_OVER[form](pair)
    assert outcome(validate(zoo, draft, config=config)) == saved


def test_bfloat16_tied_weights_and_a_transformers_config(zoo, tmp_path):
    stated, weights = random_drafter("full-vocabulary")
    weights = {name: weight.bfloat16() if weight.is_floating_point() else weight for name, weight in weights.items()}
    weights["embed_tokens.weight"] = weights["lm_head.weight"]
    config = transformers.LlamaConfig(**stated)
    config.save_pretrained(save(tmp_path, {}, weights))
    before = config.to_dict()
    report = validate(zoo, weights, config=config)
    assert report.acceptance and outcome(report) == outcome(from_files(zoo, tmp_path))
    assert config.to_dict() == before


def test_engines_are_asked_as_for_a_folder(zoo, pair, unservable):
    config = pair.config | {"num_hidden_layers": 2}
    report = validate(zoo, pair.weights, config=config)
    assert outcome(report) == outcome(from_files(zoo, unservable["only an old release"]))
    assert codes(report) == {Code.NO_ENGINE}
    assert report.next_steps[0].command.startswith("eaglekit convert DRAFT ")
    assert "In memory: DRAFT." in eaglekit.render(report)
    assert validate(zoo, pair.weights, config=config, as_trained=True).passed


def test_a_diverged_drafter_fails(zoo, pair):
    for value in (torch.nan, -torch.inf):
        weights = pair.weights | {"fc.weight": pair.weights["fc.weight"].clone()}
        weights["fc.weight"][-1, -1] = value
        assert codes(validate(zoo, weights, config=pair.config)) == {Code.NOT_FINITE}


def test_it_names_its_target_and_compares_with_others(zoo, pair, saved):
    config = pair.config | {"target_model_name_or_path": str(pair.target)}
    worse = pair.weights | {"fc.weight": pair.weights["fc.weight"].roll(1, 0)}
    report = eaglekit.validate(
        None,
        [worse, as_module(pair.weights), pair.draft],
        config=config,
        prompts=eaglekit.Prompts(file=zoo.prompts),
        decoding=eaglekit.Decoding(max_new_tokens=24),
    )
    by_name = {child.name: child for child in report.reports}
    assert counters(by_name["DRAFT2"]) == counters(by_name[str(pair.draft)]) != counters(by_name["DRAFT1"])
    assert by_name["DRAFT1"].fingerprints["drafter"] != by_name["DRAFT2"].fingerprints["drafter"]


@pytest.mark.parametrize("variant", ["eagle3", "llama4"])
def test_a_drafter_on_a_gpu_stays_there(zoo, tmp_path, monkeypatch, variant):
    """Llama 4's rows are reordered as they are read."""
    config, weights = random_drafter(variant, intermediate_size=4096)
    weights = load_file(save(tmp_path, config, weights) / "model.safetensors")
    size = sum(weight.nbytes for weight in weights.values())
    zoo.trace()
    with simulated_gpus(2) as gpus:
        expected = validate(zoo, tmp_path, runtime=eaglekit.Runtime(device="cuda:1"))
        with_weights = gpus.uploaded.total()
        on_gpu = {name: weight.to("cuda:1") for name, weight in weights.items()}
        gpus.uploaded.clear()
        report = validate(zoo, on_gpu, config=config)
    assert report.acceptance and outcome(report) == outcome(expected)
    assert gpus.used == {torch.device("cuda:1")}
    assert with_weights - gpus.uploaded.total() >= size - 1024  # the token map is rebuilt on the host


@given(st.integers(1, 9), st.integers(0, 3), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_change_on_the_device_equals_that_on_the_host(rows, index, dtype):
    value = torch.arange(12).reshape(4, 3).to(dtype)
    tensor = checkpoint_in_memory({"weight": value}, {}, "D").tensors["weight"]
    other = np.linspace(-1, 1, 39, dtype=np.float32).reshape(13, 3)
    for changed in (
        lazy.with_rows(tensor, rows),
        lazy.take_rows(lazy.with_rows(tensor, rows), np.arange(rows)[::-1].copy()),
        lazy.with_row(tensor, index, lazy.from_array(other[0])),
        lazy.extended(tensor, lazy.from_array(other[: 4 + rows])),
    ):
        assert changed.resident and torch.equal(to_torch(changed), read_torch(changed))
    assert value.flatten().tolist() == list(range(12))


def zero3(pair):
    module = as_module(pair.weights, pair.config)
    module.fc.weight.ds_id = 0
    return module, None


REFUSED = {
    "needs its config": lambda pair: (pair.weights, None),
    "config is a str": lambda pair: (pair.weights, "config.json"),
    "cannot be written as JSON": lambda pair: (pair.weights, {"hidden_size": object()}),
    "config is for a drafter in memory": lambda pair: (pair.draft, pair.config),
    "holds no weights": lambda pair: ({}, pair.config),
    "holds no values": lambda pair: (as_module(pair.weights).to("meta"), pair.config),
    "is not a tensor": lambda pair: ({"model": pair.weights, "step": 3}, pair.config),
    "not a plain, dense": lambda pair: ({"fc.weight": pair.weights["fc.weight"].to_sparse()}, pair.config),
    "a weight twice": lambda pair: (pair.weights | {"module.fc.weight": pair.weights["fc.weight"]}, pair.config),
    "is not a drafter": lambda pair: (3, pair.config),
    "is sharded": zero3,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(zoo, pair, message):
    draft, config = REFUSED[message](pair)
    with pytest.raises(EaglekitError, match=message):
        validate(zoo, draft, config=config)


def test_the_docs_callback_in_a_trainer(zoo, pair, tmp_path):
    """Training with it gives the same weights as without, though each step draws random numbers."""
    names = {}
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL)[1], names)
    tokens = torch.randint(6, pair.config["vocab_size"], (8, 12), generator=torch.Generator().manual_seed(0))
    logits, hidden = oracle.target_pass(pair.model, tokens)
    table, head = pair.model.get_input_embeddings().weight.detach(), pair.model.lm_head.weight.detach()

    def train(callbacks):
        model = as_module(pair.weights, transformers.LlamaConfig(**pair.config))

        def forward(row):
            weights = model.state_dict(keep_vars=True)
            states = oracle.first_states(pair.config, weights, [each[row] for each in hidden])
            embeds = torch.nn.functional.dropout(table[tokens[row, 1:]], 0.1, model.training)
            drafted, _ = oracle.draft(pair.config, weights, head, embeds, states[:, :-1])
            labels = logits[row, 1:][..., oracle.token_ids(weights, drafted.shape[-1])].softmax(-1)
            return {"loss": -(labels * drafted.log_softmax(-1)).sum(-1).mean()}

        model.forward = forward
        arguments = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            learning_rate=0.02,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"row": row} for row in range(8)], callbacks=callbacks
        )
        trainer.train()
        return model.state_dict(), [each for each in trainer.state.log_history if "acceptance_length" in each]

    weights, logged = train([names["AcceptanceCallback"](zoo.trace())])
    final = from_files(zoo, save(tmp_path / "final", pair.config, weights)).acceptance.acceptance_length
    assert [each["step"] for each in logged] == [2, 4]
    assert logged[0]["acceptance_length"] != logged[1]["acceptance_length"] == final
    torch.testing.assert_close(weights, train([])[0], rtol=0, atol=0)
