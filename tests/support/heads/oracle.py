"""What an engine should count, found naively: every round drafts from the whole text again."""

import torch

from tests.support.heads.files import load_head
from tests.support.heads.target import continued


class Oracle:
    """For greedy answers that run to their full length."""

    def __init__(self, model, folder, prompts, new_tokens, k):
        self.head, self.new_tokens, self.k = load_head(model, folder), new_tokens, k
        # Drafts that are accepted past an answer's end still count.
        self.texts = [continued(self.head.target, torch.tensor([prompt]), new_tokens + k) for prompt in prompts]
        self.observed = [self.head.observe(ids) for ids in self.texts]

    def answers(self):
        return [ids[0, -self.new_tokens - self.k : -self.k].tolist() for ids in self.texts]

    def _rounds(self, maths, ids, observed, cache):
        """The number of drafts accepted in each."""
        end = ids.shape[1] - self.k
        known = end - self.new_tokens + 1
        while known < end:
            drafts = self.head.draft(maths, ids[:, :known], observed, self.k, cache)
            accepted = next((at for at, draft in enumerate(drafts) if draft != ids[0, known + at]), self.k)
            yield accepted
            if cache:
                cache.finish_round(known - 1, self.k - accepted)
            known += accepted + 1

    @torch.no_grad()
    def counters(self, maths, new_cache=lambda: None):
        """As vLLM has them: the rounds, and the drafts accepted at each position."""
        requests = zip(self.texts, self.observed, strict=True)
        rounds = [accepted for request in requests for accepted in self._rounds(maths, *request, new_cache())]
        return {"drafts": len(rounds), "accepted": [sum(each > at for each in rounds) for at in range(self.k)]}
