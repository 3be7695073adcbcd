"""What the models of all methods share: the embedding, the layers, the LM head and the loop over steps."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from eaglekit.drafters.layers import DecoderLayer, Embedding, Linear, Rotary
from eaglekit.drafters.proposer import Choose, DraftCache, DraftStep, Observed, Proposer, State, propose_chain
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP


class DraftModel(Proposer, nn.Module):
    """The model drafts one token a step. A method that drafts otherwise overrides `propose`."""

    dtype: torch.dtype = torch.float32  # what it computes in; the embedding may be stored in another

    def __init__(self, drafter: Drafter, target: Target) -> None:
        super().__init__()
        self.drafter = drafter
        self.patterns = drafter.attention.patterns
        self.uses_mrope = bool(drafter.attention.rope.sections)
        self.image_token = target.image_token if drafter.takes_images_of(target) else None
        has_head = HEAD in drafter.weights
        ids = drafter.token_ids() if has_head else np.arange(target.vocab_size)
        embedding_rows = drafter.weights[EMBEDDING].rows if EMBEDDING in drafter.weights else target.vocab_size
        self.embed_tokens = Embedding(embedding_rows, drafter.hidden_size)
        self.layers = nn.ModuleList(self.make_layer(layer) for layer in range(drafter.num_layers))
        self.rotary_emb = Rotary(drafter.attention.rope, drafter.attention.head_dim)
        self.lm_head = Linear(drafter.hidden_size, len(ids))
        if has_head and TOKEN_MAP in drafter.weights:
            self.register_buffer(TOKEN_MAP, torch.empty(len(ids), dtype=torch.long, device="meta"))

        is_known = ids < target.vocab_size
        rows = np.full(target.vocab_size, -1)
        rows[ids[is_known]] = np.flatnonzero(is_known)
        self.register_buffer("head_rows", torch.from_numpy(rows), persistent=False)
        # Rows of the drafter's own padding draft the target's last id, which is padding or as good as never chosen.
        self.register_buffer("token_ids", torch.from_numpy(np.minimum(ids, target.vocab_size - 1)), persistent=False)

    def make_layer(self, layer: int) -> nn.Module:
        return DecoderLayer(self.drafter, layer)

    @abstractmethod
    def encode(self, hidden_states: Tensor) -> Tensor:
        """From the target's hidden states, [T, layers, size], to states like those that it feeds itself."""

    @abstractmethod
    def forward(self, embeds: Tensor, hidden: Tensor, step: DraftStep) -> State:
        """One step for T slots."""

    def run_layers(self, embeds: Tensor, hidden: Tensor, step: DraftStep) -> Tensor:
        """Only the last layer may leave out the slots that are not wanted."""
        rotation = self.rotary_emb(step.positions, self.dtype)
        *earlier, last = self.layers
        for layer in earlier:
            hidden = layer(embeds, hidden, rotation=rotation, step=replace(step, wanted=None))
        outputs: Tensor = last(embeds, hidden, rotation=rotation, step=step)
        return outputs

    def embed(self, tokens: Tensor) -> Tensor:
        embeds: Tensor = self.embed_tokens(tokens)
        return embeds.to(self.dtype)

    def observe(self, observed: Observed, step: DraftStep) -> State:
        embeds = self.embed(observed.following)
        if images := observed.images:
            embeds = torch.where(images.is_image[:, None], images.embeds, embeds)
        state: State = self(embeds, self.encode(observed.hidden_states[:, : len(self.drafter.method.layer_ids)]), step)
        return state

    def propose(self, state: State, k: int, choose: Choose, cache: DraftCache) -> None:
        propose_chain(state, k, choose, cache, lambda tokens, hidden, step, _: self(self.embed(tokens), hidden, step))

    def logits(self, outputs: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(outputs)
        return logits if self.drafter.logit_scale == 1 else logits * self.drafter.logit_scale
