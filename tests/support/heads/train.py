"""`python -m tests.support.heads.train [NAME...]` fits heads to their targets' answers, and rewrites trained/.

Training is not reproducible between processors, so run `python -m tests.references.heads` afterwards.
"""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from tests.support.heads.files import TRAINED, UNIT, load_head, untrained, write_model
from tests.support.heads.models import MODELS
from tests.support.targets import SPECIAL, TOKENS

STEPS, BATCH, TEXTS, PROMPT, LENGTH, K = 300, 16, 384, 3, 32, 3
MOST_VALUES = 8192  # larger tensors stay as seeded, to keep the files small


def _loss(head, ids):
    steps = enumerate(head.forced(ids[:, :-1], K))
    slots = torch.arange(PROMPT - 1, LENGTH - K - 1)
    return sum(cross_entropy(logits[:, slots].mT, ids[:, slots + 2 + step]) for step, logits in steps)


def _fit(head):
    prompts = torch.randint(len(SPECIAL), len(TOKENS), (TEXTS, PROMPT))
    ids = head.target.generate(prompts, max_length=LENGTH, do_sample=False).clone()
    weights = [
        weight
        for name, weight in head.modules.named_parameters()
        if weight.dim() == 2 and weight.numel() <= MOST_VALUES and weight.requires_grad and ".gate." not in name
    ]
    optimizer = torch.optim.Adam(weights, 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        _loss(head, ids[torch.randint(TEXTS, (BATCH,))]).backward(inputs=weights)
        optimizer.step()
        schedule.step()


def _blur_outputs(head):
    """So that it matters whether an engine takes a module's output layer or the target's."""
    for module in head.modules:
        if "output" in module:
            module.output.weight.data *= 1 + 0.5 * torch.randn_like(module.output.weight)


def train(name, folder):
    torch.manual_seed(0)
    model, before = MODELS[name], untrained(name)
    head = load_head(model, write_model(model, folder, before))
    if model.modules > 1:
        _blur_outputs(head)
    _fit(head)
    changed = {key: tensor for key, tensor in head.tensors().items() if not torch.equal(tensor, before[key])}
    integers = {key: (tensor / UNIT).round().clamp(-127, 127).to(torch.int8) for key, tensor in changed.items()}
    save_file(integers, TRAINED / f"{name}.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            train(name, Path(scratch))
