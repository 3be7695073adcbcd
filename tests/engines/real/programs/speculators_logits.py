"""Run in speculators' own environment: the logits of a block drafter's training pass, at every anchor.

usage: python speculators_logits.py DRAFT INPUTS OUTPUT
"""

import sys

import safetensors.torch
import speculators
import torch


class _Captured(Exception):
    """Carries the arguments of the loss."""


def _capture(*arguments, **named):
    raise _Captured(arguments, named)


def main(draft, inputs_file, output):
    inputs = safetensors.torch.load_file(inputs_file)
    config = speculators.SpeculatorModelConfig.from_pretrained(draft)
    config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.SpeculatorModel.from_pretrained(draft, config=config).float()
    sys.modules[type(model).__module__].compute_metrics = _capture
    tokens, anchors = inputs["tokens"], inputs["anchors"]
    is_anchor = torch.zeros_like(tokens).index_fill(1, anchors, 1)
    try:
        model(
            inputs["features"], tokens, is_anchor, inputs["final"], torch.zeros_like(tokens), max_anchors=len(anchors)
        )
    except _Captured as captured:
        arguments, named = captured.args
    if arguments:
        logits = arguments[0]
    else:  # DFlash2 scores only its candidates. Training may swap the last of them for the true token.
        ids, scores = named["training_candidate_ids"][..., :-1], named["candidate_logits"][..., :-1]
        logits = torch.full_like(named["unary_logits"], torch.nan).scatter(-1, ids, scores)
    safetensors.torch.save_file({"logits": logits.detach().view(len(anchors), config.block_size, -1)}, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
