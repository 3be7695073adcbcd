"""One MTP head for the plain families: transformers' own decoder layer, with explicit masks and no cache."""

import copy
import inspect
from contextlib import nullcontext
from unittest import mock

import torch
from torch import nn
from transformers.models.llama import modeling_llama

from tests.support.heads.naming import as_published


def _module(model, decoder):
    config = copy.deepcopy(decoder.config)
    config.update(model.layer)
    width, vocabulary = config.hidden_size, config.vocab_size
    makers = {
        "layer": lambda: type(decoder.layers[-1])(config, 0),
        "fc": lambda: nn.Linear(2 * width, width, bias=False),
        "embedding": lambda: nn.Embedding(vocabulary, width),
        "output": lambda: nn.Linear(width, vocabulary, bias=False),
    }
    return nn.ModuleDict({part: makers.get(part, lambda: copy.deepcopy(decoder.norm))() for part in model.names})


class Head:
    def __init__(self, model, target):
        self.model, self.target, self.decoder = model, target, target.get_decoder()
        self.modules = nn.ModuleList(_module(model, self.decoder) for _ in range(model.modules)).eval()

    def tensors(self):
        depth = self.decoder.config.num_hidden_layers
        named = {
            self.model.names[part].format(i=index, n=depth + index) + name: tensor
            for index, module in enumerate(self.modules)
            for part in module
            for name, tensor in module[part].state_dict().items()
        }
        return as_published(named, self.model)

    def _rotation(self, states, positions):
        rows = (3, 1, -1) if "mrope_section" in self.decoder.config.rope_parameters else (1, -1)
        return self.decoder.rotary_emb(states, positions.expand(rows))

    def _rotating(self, maths):
        if maths.rotates_halves and self.decoder.config.model_type == "ernie4_5_moe":
            family = inspect.getmodule(self.decoder)
            return mock.patch.object(family, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)
        return nullcontext()

    def run(self, maths, index, tokens, states, positions, sees):
        """One pass of a module. Gives the logits, and the states that the next step is fed."""
        module, embeddings = self.modules[index], self.decoder.embed_tokens(tokens)
        if maths.zero_first:
            embeddings = embeddings * (positions != 0)[:, None]
        pair = [module.enorm(embeddings), module.hnorm(states)]
        joined = module.fc(torch.cat(pair[::-1] if maths.state_first else pair, -1))
        mask = torch.where(sees, 0, torch.finfo(torch.float32).min)[None, None]
        with self._rotating(maths):
            raw = module.layer(joined, attention_mask=mask, position_embeddings=self._rotation(joined, positions))
        norm = getattr(module, "norm", self.decoder.norm)  # transformers lends ERNIE's head the target's
        normed = norm(raw) if maths.last_norm else raw
        output = module.output if maths.own_output and "output" in module else self.target.lm_head
        return output(normed), normed if maths.normed_feedback else raw

    def first_states(self, maths, states):
        return self.decoder.norm(states) if maths.normed_input else states

    def draft(self, maths, ids, states, k):
        """One round. `ids` ends with the newest token, and `states` are the target's for those before it."""
        tokens, states, drafts = ids[:, 1:], self.first_states(maths, states), []
        for step in range(k):
            positions = torch.arange(tokens.shape[1])
            index = step % len(self.modules) if maths.per_step else 0
            logits, fed = self.run(maths, index, tokens, states, positions, positions <= positions[:, None])
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
            drafts.append(int(tokens[0, -1]))
            if maths.per_step:
                tokens, states = tokens[:, 1:], states if maths.rereads_target else fed
            else:
                states = torch.cat([states, fed[:, -1:]], 1)
        return drafts
