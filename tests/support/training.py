"""Drafters as trainers hold them, and the state of the process around them."""

import gc
import os
import random
import signal
import socket

import numpy as np
import torch
import transformers
from huggingface_hub.utils.tqdm import progress_bar_states
from torch import nn

from eaglekit import EaglekitError
from tests.support import processes


def as_module(weights, config=None):
    """With copies of the weights as its parameters."""
    root = nn.Module()
    root.config = config
    for name, weight in weights.items():
        *path, last = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        if weight.is_floating_point():
            module.register_parameter(last, nn.Parameter(weight.clone()))
        else:
            module.register_buffer(last, weight.clone())
    return root


def process_state():
    backends = torch.backends
    return {
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "precision": [each.fp32_precision for each in (backends, backends.cuda.matmul, backends.mkldnn.matmul)],
        "kernels": (torch.are_deterministic_algorithms_enabled(), backends.cuda.cudnn_sdp_enabled()),
        "pickles": set(torch.serialization.get_safe_globals()),
        "group": torch.distributed.is_initialized(),
        "environment": dict(os.environ),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "signals": [signal.getsignal(each) for each in signal.valid_signals()],
        "logging": (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()),
        "hub bars": dict(progress_bar_states),
    }


def loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}


def workers(*jobs):
    """Each job in a process of its own, set up as torchrun does it. Gives their exit codes; a hang ends in a signal."""
    shared = loopback() | {"WORLD_SIZE": str(len(jobs))}

    def start(rank, job):
        def work():
            os.environ.update(shared, RANK=str(rank), LOCAL_RANK=str(rank))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(240)
            try:
                return job()
            except EaglekitError as error:
                return 2 if "worker" in str(error) else 3

        return processes.forked(work)

    return [processes.wait(pid) for pid in [start(rank, job) for rank, job in enumerate(jobs)]]
