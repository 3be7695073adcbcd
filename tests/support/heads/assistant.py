"""Gemma 4's assistant: transformers' own layers, attending to the target's keys and values under explicit masks.

Every step of a round is at the position of the last token that the target has read, and sees no key past it.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.heads.target import blank

FOLDER = "assistant"  # inside the target's


class Assistant:
    """It has the methods of `Head`, and no flags apply to it."""

    def __init__(self, model, target):
        self.model, self.target, self.modules = model, target, blank(model.assistant).eval()
        self.shift = 0  # of its queries' position

    def tensors(self):
        return {f"{FOLDER}/{name}": each for name, each in self.modules.state_dict().items() if "lm_head" not in name}

    def load(self, folder):
        stored = load_file(Path(folder, FOLDER, "model.safetensors"))
        for name, tensor in self.tensors().items():
            tensor.copy_(stored[name.removeprefix(f"{FOLDER}/")])

    @torch.no_grad()
    def observe(self, ids):
        output = self.target.get_decoder()(ids, use_cache=False, return_shared_kv_states=True)
        return output.last_hidden_state, output.shared_kv_states

    def _run(self, tokens, states, keys):
        """Gives the last norm's output at every slot, and the states that the next step is fed."""
        positions = torch.arange(tokens.shape[1])
        distance = positions[:, None] - positions
        windows = {"full_attention": len(positions), "sliding_attention": self.modules.model.config.sliding_window}
        masks = {
            kind: torch.where((distance >= 0) & (distance < window), 0, torch.finfo(torch.float32).min)[None, None]
            for kind, window in windows.items()
        }
        joined = self.modules.pre_projection(torch.cat([self.target.get_input_embeddings()(tokens), states], -1))
        normed = self.modules.model(
            inputs_embeds=joined,
            attention_mask=masks,
            position_ids=positions[None] + self.shift,
            shared_kv_states=keys,
            use_cache=False,
        ).last_hidden_state
        return normed, self.modules.post_projection(normed)

    def draft(self, _maths, ids, observed, k, _cache):
        tokens, slots, drafts = ids[:, 1:], ids.shape[1] - 1, []
        states = observed[0][:, :slots]
        keys = {kind: [each[:, :, :slots] for each in pair] for kind, pair in observed[1].items()}
        output, masked = self.modules.lm_head, self.modules.masked_embedding
        for _ in range(k):
            normed, states = self._run(tokens, states, keys)
            tokens = (masked(normed, output.weight) if masked else output(normed)).argmax(-1)
            drafts.append(int(tokens[0, -1]))
        return drafts

    def forced(self, ids, k):
        """For training. A token's logit has its cluster's added, so that the centroids learn too."""
        slots, masked = ids.shape[1] - k, self.modules.masked_embedding
        states, keys = self.observe(ids[:, :slots])
        for step in range(k):
            normed, states = self._run(ids[:, 1 + step : 1 + step + slots], states, keys)
            logits = self.modules.lm_head(normed)
            if masked:
                clusters = masked.token_ordering.argsort() // masked.vocab_size_per_centroid
                logits = logits + masked.centroids(normed)[..., clusters] / 2
            yield logits
