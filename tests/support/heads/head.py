"""One MTP head for the plain families: transformers' own decoder layer, with explicit masks and no cache."""

import copy
import inspect
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.models.llama import modeling_llama

from tests.support.heads.layout import as_published
from tests.support.heads.target import final_norm, input_of


class Head:
    def __init__(self, model, target):
        self.model, self.target, self.decoder = model, target, target.get_decoder()
        self.config = copy.deepcopy(self.decoder.config)
        self.config.update(model.changes)
        self.like = model.like % self.config.num_hidden_layers
        self.kind = (getattr(self.config, "layer_types", None) or {self.like: "full_attention"})[self.like]
        modules = ({part: self._blank(part) for part in model.names} for _ in range(model.modules))
        self.modules = nn.ModuleList(map(nn.ModuleDict, modules)).eval()

    def _blank(self, part):
        width, vocabulary, layer = self.config.hidden_size, self.config.vocab_size, type(self.decoder.layers[0])
        match part:
            case "layer":
                return layer(self.config, self.like)
            case "second":  # Nemotron-H's experts are a block of their own
                return layer(self.config, self.like + 1)
            case "fc":
                return nn.Linear(2 * width, width, bias=False)
            case "embedding":
                return nn.Embedding(vocabulary, width)
            case "output":
                return nn.Linear(width, vocabulary, bias=False)
        return copy.deepcopy(final_norm(self.target))

    def tensors(self):
        named = {
            self.model.names[part].format(i=index, n=self.config.num_hidden_layers + index) + name: tensor
            for index, module in enumerate(self.modules)
            for part in module
            for name, tensor in module[part].state_dict().items()
        }
        return as_published(named, self.model)

    def load(self, folder):
        stored = load_file(Path(folder, "model.safetensors"))
        for name, tensor in self.tensors().items():
            tensor.copy_(stored[name])

    def _mask(self, maths, states):
        (batch, length), kind = states.shape[:2], self.kind
        if not maths.attends_as_first_layer:  # only EXAONE's may differ, and it rotates in either case
            kind = self.model.config.get("mtp_layer_types", [kind])[0]
        if kind == "indexed_attention":  # it takes the number of keys so far, before and after each query
            return torch.arange(length + 1).repeat(batch, 1)
        distance = torch.arange(length)[:, None] - torch.arange(length)
        window = self.config.sliding_window if kind == "sliding_attention" else length
        return torch.where((distance >= 0) & (distance < window), 0, torch.finfo(torch.float32).min)[None, None]

    def _rotation(self, states):
        if not hasattr(self.decoder, "rotary_emb"):
            return {}
        rope, positions = self.config.rope_parameters, torch.arange(states.shape[1])[None]
        if "mrope_section" in rope:
            positions = positions.expand(3, 1, -1)
        kind = [self.kind] if self.kind in rope else []
        return {"position_embeddings": self.decoder.rotary_emb(states, positions, *kind)}

    def _rotating(self, maths):
        if maths.rotates_halves and self.config.model_type == "ernie4_5_moe":
            family = inspect.getmodule(self.decoder)
            return mock.patch.object(family, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)
        return nullcontext()

    def _sharing(self, maths):
        """While it lasts, the last row of every pass attends to the keys that the first pass's last row chose."""
        if not (maths.shares_indices and self.config.model_type in ("deepseek_v32", "glm_moe_dsa")):
            return nullcontext()
        chosen = []

        def reuse(_module, _inputs, indices):
            chosen.append(indices[:, -1].clone())
            indices[:, -1] = nn.functional.pad(chosen[0], (0, indices.shape[-1] - chosen[0].shape[-1]), value=-1)

        return self.modules[0].layer.self_attn.indexer.register_forward_hook(reuse)

    def _embedded(self, maths, tokens):
        embeddings = self.target.get_input_embeddings()(tokens)
        if maths.zero_first:
            embeddings[:, 0] = 0
        return embeddings

    def _run(self, maths, step, tokens, states, cache=None, first=0):
        """One causal pass. Gives the logits from the `first` slot on, and the states that the next step is fed."""
        module = self.modules[step % len(self.modules) if maths.per_step else 0]
        pair = [module.enorm(self._embedded(maths, tokens)), module.hnorm(states)]
        joined = module.fc(torch.cat(pair[::-1] if maths.state_first else pair, -1))
        joined = cache.written(module, joined) if cache else joined
        with self._rotating(maths):
            raw = module.layer(joined, attention_mask=self._mask(maths, joined), **self._rotation(joined))
        raw = raw[0] if isinstance(raw, tuple) else raw
        raw = module.second(raw) if "second" in module else raw
        norm = getattr(module, "norm", final_norm(self.target))  # transformers lends ERNIE's head the target's
        normed = norm(raw) if maths.last_norm else raw
        output = module.output if maths.own_output and "output" in module else self.target.lm_head
        return output(normed[:, first:]), normed if maths.normed_feedback else raw

    def observe(self, ids):
        return input_of(final_norm(self.target), self.target, ids)

    def _first_states(self, maths, states):
        return final_norm(self.target)(states) if maths.normed_input else states

    def draft(self, maths, ids, observed, k, cache):
        """One round, after the newest token, with which `ids` ends. What was `observed` may run on past it."""
        tokens, states, drafts = ids[:, 1:], self._first_states(maths, observed[:, : ids.shape[1] - 1]), []
        with self._sharing(maths):
            for step in range(k):
                logits, fed = self._run(maths, step, tokens, states, cache, first=-1)
                tokens = torch.cat([tokens, logits.argmax(-1)], 1)
                drafts.append(int(tokens[0, -1]))
                if maths.per_step:
                    tokens, states = tokens[:, 1:], states if maths.rereads_target else fed
                else:
                    states = torch.cat([states, fed[:, -1:]], 1)
        return drafts

    def forced(self, ids, k):
        """For training: each step's logits at every slot, fed the true tokens. It only approximates a chain."""
        maths, slots = self.model.maths, ids.shape[1] - k
        states = self._first_states(maths, self.observe(ids[:, :slots]))
        for step in range(k):
            logits, fed = self._run(maths, step, ids[:, 1 + step : 1 + step + slots], states)
            states = states if maths.rereads_target else fed
            yield logits
