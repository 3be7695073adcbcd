"""What an engine should count, found naively: every round drafts from the whole text again."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.heads.head import Head
from tests.support.heads.target import continued, last_states, load_target


def load_head(model, folder):
    head = Head(model, load_target(model, folder))
    stored = load_file(Path(folder, "model.safetensors"))
    for name, tensor in head.tensors().items():
        tensor.copy_(stored[name])
    return head


class Oracle:
    """For greedy answers that run to their full length."""

    def __init__(self, model, folder, prompts, new_tokens, k):
        self.head, self.prompts, self.new_tokens, self.k = load_head(model, folder), prompts, new_tokens, k
        # Drafts that are accepted past an answer's end still count.
        self.texts = [continued(self.head.target, torch.tensor([prompt]), new_tokens + k) for prompt in prompts]

    def answers(self):
        return [ids[0, -self.new_tokens - self.k : -self.k].tolist() for ids in self.texts]

    def _rounds(self, maths, prompt, ids):
        """The number of drafts accepted in each."""
        states, newest = last_states(self.head.target, ids), len(prompt)
        while newest < len(prompt) + self.new_tokens - 1:
            drafts = self.head.draft(maths, ids[:, : newest + 1], states[:, :newest], self.k)
            accepted = next((at for at, draft in enumerate(drafts) if draft != ids[0, newest + 1 + at]), self.k)
            yield accepted
            newest += accepted + 1

    @torch.no_grad()
    def counters(self, maths):
        """As vLLM has them: the rounds, and the drafts accepted at each position."""
        rounds = [each for pair in zip(self.prompts, self.texts, strict=True) for each in self._rounds(maths, *pair)]
        return {"drafts": len(rounds), "accepted": [sum(each > at for each in rounds) for at in range(self.k)]}
