"""DeepSeek-V4's head, which reads and feeds back several residual streams, before they are mixed."""

import copy

import torch
from torch import nn

from tests.support.heads.head import Head
from tests.support.heads.target import input_of


class StreamsHead(Head):
    """Of the flags, only `zero_first` and `last_norm` apply to it."""

    def _blank(self, part):
        if part in ("e_proj", "h_proj"):
            return nn.Linear(self.config.hidden_size, self.config.hidden_size, bias=False)
        return copy.deepcopy(self.decoder.hc_head) if part == "mixer" else super()._blank(part)

    def observe(self, ids):
        return input_of(self.decoder.hc_head, self.target, ids)

    def _first_states(self, _maths, states):
        return states

    def _run(self, maths, _step, tokens, states, _cache=None, first=0):
        module, embeddings = self.modules[0], self._embedded(maths, tokens)
        positions = torch.arange(tokens.shape[1])[None]
        streams = module.layer(
            module.h_proj(module.hnorm(states)) + module.e_proj(module.enorm(embeddings))[:, :, None],
            attention_mask={self.kind: self._mask(maths, embeddings)},
            position_ids=positions,
            position_embeddings={"main": self.decoder.rotary_emb(embeddings, positions, "main")},
        )
        mixed = module.mixer(streams[:, first:])
        return self.target.lm_head(module.norm(mixed) if maths.last_norm else mixed), streams
