"""Run in SGLang's own environment. See forks.py."""

import multiprocessing
import os
import tempfile
from itertools import zip_longest
from unittest import mock

import forks
import sglang.srt.models.registry
import sglang.srt.speculative.eagle_worker_v2  # noqa: F401
import sglang_heads  # noqa: F401
import torch
import used_memory  # noqa: F401
from sglang.srt.arg_groups import speculative_hook
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.rotary_embedding.rope_variant import DeepseekScalingRotaryEmbedding
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative import draft_worker_common
from sglang.srt.speculative.dflash_info import DFlashVerifyInput

_rotate = DeepseekScalingRotaryEmbedding.forward_native


def _rotate_any_shape(self, positions, query, key, offsets=None):
    """As the CUDA kernel does. The fallback takes only three dimensions, and may give four."""
    by_head = (each.reshape(len(positions), -1, self.head_size) for each in (query, key))
    rotated = _rotate(self, positions, *by_head, offsets)
    return rotated[0].reshape(query.shape), rotated[1].reshape(key.shape)


class _ViewOnCuda:
    device = "cuda"

    def __init__(self, server_args):
        self._view = _view(server_args)

    def __getattr__(self, name):
        return getattr(self._view, name)


# Its options for block drafters refuse a CPU, though their code has a plain path beside each kernel.
_view = speculative_hook.resolving_view
_on_any_device = mock.patch.object(speculative_hook, "resolving_view", _ViewOnCuda)
speculative_hook._handle_dflash = _on_any_device(speculative_hook._handle_dflash)
speculative_hook._handle_dspark = _on_any_device(speculative_hook._handle_dspark)
draft_worker_common.resolve_draft_worker_attention_backend = lambda **_: "intel_amx"
DeepseekScalingRotaryEmbedding.forward_native = _rotate_any_shape
torch.Tensor.record_stream = lambda *_: None
DFlashVerifyInput.tree_topk = 1  # which the CPU's attention backend asks for
torch.cuda.synchronize = lambda: None  # its class for latent attention calls this on every device


def start(words):
    assert words[:3] == ["python", "-m", "sglang.launch_server"]
    # A file, because torch's TCP store would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/store"
    return Engine(server_args=prepare_server_args(words[3:]))


def decode(engine, prompts, new_tokens, requests):
    """`requests` hold its own sampling parameters, and take the rest from the command."""
    usual = {"max_new_tokens": new_tokens}
    sampling = [usual | request for request in requests] if requests else usual | {"temperature": 0}
    answers = engine.generate(input_ids=prompts, sampling_params=sampling)
    histograms = [answer["meta_info"].get("spec_correct_drafts_histogram", []) for answer in answers]
    rounds = [sum(counts) for counts in zip_longest(*histograms, fillvalue=0)]  # by the number of drafts accepted
    return {
        "drafts": sum(rounds),
        "accepted": [sum(rounds[depth:]) for depth in range(1, len(rounds))],
        "answers": [answer["output_ids"] for answer in answers],
    }


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None  # spawning would import everything twice more
    forks.serve(start, decode)
