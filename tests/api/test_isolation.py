"""A call leaves the caller's process alone, and does not depend on its settings."""

import argparse
import os
import random
from contextlib import ExitStack, contextmanager

import huggingface_hub
import numpy as np
import pytest
import torch
from torch import distributed
from transformers.integrations import deepspeed

import eaglekit
from eaglekit import Decoding, EaglekitError, Prompts
from eaglekit.api.isolation import isolated
from tests.support import processes
from tests.support.drafters import save
from tests.support.training import as_module, process_state, workers
from tests.support.zoo import NEW_TOKENS, counters, runtime


@contextmanager
def a_trainers_settings():
    with ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", torch.bfloat16))
        stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.serialization.safe_globals([argparse.Namespace]))
        for change, undo in (
            (lambda: torch.set_default_dtype(torch.bfloat16), lambda: torch.set_default_dtype(torch.float32)),
            (lambda: torch.set_default_device("meta"), lambda: torch.set_default_device(None)),
            (huggingface_hub.utils.disable_progress_bars, huggingface_hub.utils.enable_progress_bars),
        ):
            change()
            stack.callback(undo)
        yield


@pytest.mark.parametrize("command", ["validate", "live", "record", "diagnose", "run", "convert", "check"])
def test_a_trainers_settings_change_no_result_and_stay(zoo, pair, tmp_path, monkeypatch, command):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    measuring = {
        "prompts": Prompts(file=zoo.prompts, limit=2),
        "decoding": Decoding(max_new_tokens=8),
        "runtime": runtime(),
    }
    pickled = save(tmp_path / "pickled", pair.config, {})
    (pickled / "model.safetensors").unlink()
    torch.save(pair.weights, pickled / "pytorch_model.bin")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"draft: {pickled}\ntarget: {pair.target}\nprompts: {{file: {zoo.prompts}, limit: 2}}\n"
        "decoding: {max_new_tokens: 8}\nruntime: {device: cpu, cache: false}"
    )
    trace = zoo.trace()
    call = {
        "validate": lambda _: eaglekit.validate(pair.target, pickled, **measuring).acceptance,
        "live": lambda _: counters(
            eaglekit.validate(pair.target, pair.weights, config=pair.config, live=True, **measuring)
        ),
        "record": lambda out: eaglekit.record(pair.target, out, drafts=[pickled], **measuring).trace.bytes,
        "diagnose": lambda _: eaglekit.diagnose(None, pickled, trace=trace).acceptance,
        "run": lambda _: eaglekit.run(recipe).acceptance,
        "convert": lambda out: eaglekit.convert(pickled, out, pair.target).conversion.tensors,
        "check": lambda _: eaglekit.check(pickled, pair.target, engines=["vllm"]).engines,
    }[command]
    with a_trainers_settings():
        before = process_state()
        result = call(tmp_path / "a")
        assert process_state() == before
    assert result and result == call(tmp_path / "b")


@pytest.mark.parametrize(
    "lower",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_what_is_changed_inside_is_restored_after_a_failure(lower):
    def job():
        lower()
        torch.use_deterministic_algorithms(True)
        before = process_state()
        with pytest.raises(KeyError), isolated():
            assert torch.get_float32_matmul_precision() == "highest" and not torch.backends.cuda.matmul.allow_tf32
            assert not torch.are_deterministic_algorithms_enabled()
            os.environ.update(HOME="elsewhere", ADDED="1")
            raise KeyError(random.random(), np.random.rand(), torch.rand(1))
        assert process_state() == before

    assert processes.wait(processes.forked(job)) == 0


def test_a_module_is_only_read(zoo, pair):
    module = as_module(pair.weights, pair.config).train()
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    versions = [parameter._version for parameter in module.parameters()]
    loss = sum((parameter**2).sum() for parameter in module.parameters())
    assert eaglekit.validate(None, module, trace=zoo.trace()).passed
    assert module.training and versions == [parameter._version for parameter in module.parameters()]
    loss.backward()
    for name, parameter in module.named_parameters():
        assert not parameter.is_inference() and torch.equal(parameter, pair.weights[name])
        assert torch.equal(parameter.grad, 1 + 2 * parameter)


def test_one_rank_may_call_or_all(zoo, pair, tmp_path, monkeypatch):
    """All at once also share one empty cache, and load the target where FSDP would leave it to the first rank."""
    trace, expected = zoo.trace(), counters(zoo.validate(pair))
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))

    def job():
        is_first = os.environ["RANK"] == "0"
        if is_first:
            assert counters(eaglekit.validate(None, pair.draft, trace=trace)) == expected
            options = {"prompts": Prompts(file=zoo.prompts, limit=1), "decoding": Decoding(max_new_tokens=NEW_TOKENS)}
            assert eaglekit.record(pair.target, tmp_path / "trace", runtime=runtime(), **options).passed
        distributed.init_process_group("gloo")
        module = torch.nn.parallel.DistributedDataParallel(as_module(pair.weights, pair.config))
        if is_first:
            assert counters(eaglekit.validate(None, module, trace=trace)) == expected
        distributed.barrier()
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
        assert counters(zoo.validate(pair, options={"runtime": runtime(cache=True)})) == expected
        assert counters(eaglekit.validate(None, module, trace=trace, distribute=True)) == expected
        distributed.barrier()

    assert workers(job, job) == [0, 0]


def test_a_sharded_drafter_is_refused_on_one_rank(zoo, pair):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

    trace = zoo.trace()

    def validate(draft):
        return eaglekit.validate(None, draft, config=pair.config, trace=trace)

    def job():
        distributed.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        second = fully_shard(as_module(pair.weights), mesh=mesh)
        first = FullyShardedDataParallel(as_module(pair.weights), device_id=torch.device("cpu"), use_orig_params=True)
        replicated = {name: distribute_tensor(each, mesh, [Replicate()]) for name, each in pair.weights.items()}
        if distributed.get_rank() == 0:
            for draft in (first, first.module, second, second.state_dict()):
                with pytest.raises(EaglekitError, match="is sharded"):
                    validate(draft)
            assert validate(replicated).acceptance == validate(pair.weights).acceptance
        distributed.barrier()

    assert workers(job, job) == [0, 0]


def test_the_target_is_loaded_whole_under_zero3(zoo, pair):
    class Zero3:
        def is_zero3(self):
            return True

    expected, config = counters(zoo.validate(pair)), Zero3()
    deepspeed.set_hf_deepspeed_config(config)
    try:
        assert counters(zoo.validate(pair)) == expected
        assert deepspeed.is_deepspeed_zero3_enabled()
    finally:
        deepspeed.unset_hf_deepspeed_config()
