"""`python -m tests.support.heads.train [NAME...]` fits heads to their targets' answers, and rewrites trained/.

Training is not reproducible between processors, so run `python -m tests.references.heads` afterwards.
"""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from tests.support.heads.files import STEP, TRAINED, write_model
from tests.support.heads.models import MODELS
from tests.support.heads.oracle import load_head
from tests.support.heads.target import last_states
from tests.support.targets import SPECIAL, TOKENS

STEPS, BATCH, TEXTS, PROMPT, LENGTH, LEVELS = 250, 16, 384, 3, 32, 3
MOST_VALUES = 8192  # larger tensors stay as seeded, to keep the files small


def _forced(head, ids, states):
    """Each level's logits for every slot, fed the true tokens. Level j of slot t reads token t + 1 + j."""
    maths, slots = head.model.maths, torch.arange(states.shape[1])
    fed = [head.first_states(maths, states)]
    for step in range(LEVELS):
        if maths.per_step:
            states, sees = fed[0 if maths.rereads_target else -1], slots <= slots[:, None]
            logits, back = head.run(maths, step, ids[:, slots + 1 + step], states, slots, sees)
        else:  # a row sees level 0 up to its slot, and its own slot's earlier levels
            level, slot = torch.arange(step + 1).repeat_interleave(len(slots)), slots.repeat(step + 1)
            sees = torch.where(level == 0, slot <= slot[:, None], (slot == slot[:, None]) & (level <= level[:, None]))
            logits, back = head.run(maths, 0, ids[:, slot + 1 + level], torch.cat(fed, 1), slot + level, sees)
        fed.append(back[:, -len(slots) :])
        yield logits[:, -len(slots) :]


def _loss(head, ids, states):
    slots = torch.arange(PROMPT - 1, states.shape[1])
    levels = enumerate(_forced(head, ids, states))
    return sum(cross_entropy(logits[:, slots].mT, ids[:, slots + 2 + step]) for step, logits in levels)


def _fit(head):
    prompts = torch.randint(len(SPECIAL), len(TOKENS), (TEXTS, PROMPT))
    ids = head.target.generate(prompts, max_length=LENGTH, do_sample=False).clone()
    states = last_states(head.target, ids)[:, : -LEVELS - 1]
    weights = [
        weight
        for name, weight in head.modules.named_parameters()
        if weight.dim() == 2 and weight.numel() <= MOST_VALUES and ".mlp.gate." not in name
    ]
    optimizer = torch.optim.Adam(weights, 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        rows = torch.randint(TEXTS, (BATCH,))
        optimizer.zero_grad()
        _loss(head, ids[rows], states[rows]).backward(inputs=weights)
        optimizer.step()
        schedule.step()


def _blur_outputs(head):
    """So that it matters whether an engine takes a module's output layer or the target's."""
    for module in head.modules:
        if "output" in module:
            module.output.weight.data *= 1 + 0.5 * torch.randn_like(module.output.weight)


def train(name, folder):
    torch.manual_seed(0)
    head = load_head(MODELS[name], write_model(name, folder, {}))
    if head.model.modules > 1:
        _blur_outputs(head)
    _fit(head)
    seeded = load_file(folder / "model.safetensors")
    changed = {key: tensor for key, tensor in head.tensors().items() if not torch.equal(tensor, seeded[key])}
    integers = {key: (tensor / STEP).round().clamp(-127, 127).to(torch.int8) for key, tensor in changed.items()}
    save_file(integers, TRAINED / f"{name}.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            train(name, Path(scratch))
