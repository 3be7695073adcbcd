"""From a flat config and canonically named tensors to a drafter, as yet without its weights."""

from eaglekit.blocks.gqa import GroupedQueryAttention, read_attention
from eaglekit.blocks.mla import read_latent_attention
from eaglekit.blocks.mlp import read_mlp
from eaglekit.findings import Code, EaglekitError
from eaglekit.methods import METHODS
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.method import Method
from eaglekit.spec.stored import Stored
from eaglekit.spec.weights import EMBEDDING, HEAD, TOKEN_MAP


def _read_method(stored: Stored) -> Method:
    for method in reversed(METHODS.values()):
        if method.fits(stored):
            return method.read(stored)
    raise EaglekitError(
        Code.UNSUPPORTED,
        "This checkpoint is not an EAGLE drafter, nor a block drafter: it has neither hidden_norm nor fc.weight.",
        "If it is a whole model, the drafter and the target may be swapped. Otherwise eaglekit lacks its method.",
    )


def _read_vocab_size(stored: Stored) -> int:
    seen = stored.axis(EMBEDDING, 0) or stored.axis("t2d", 0)
    default = stored.target.vocab_size if stored.target else None
    return stored.size("vocabulary", "vocab_size", seen=seen, default=default)


def _read_draft_vocab_size(stored: Stored, method: Method, vocab_size: int) -> int:
    rows = stored.axis(HEAD, 0) or stored.axis(TOKEN_MAP, 0)
    if rows or method.has_draft_vocabulary:
        return stored.size("draft_vocabulary", "draft_vocab_size", seen=rows, default=vocab_size)
    return vocab_size


def _read_context_length(stored: Stored) -> int:
    key = "max_position_embeddings" if "max_position_embeddings" in stored.config else "max_sequence_length"
    return stored.size("context", key, default=2048)


def _read_attention(stored: Stored, method: Method, context_length: int) -> GroupedQueryAttention:
    if method.has_latents:
        return read_latent_attention(stored, context_length)
    return read_attention(stored, method, context_length)


def describe(stored: Stored) -> Drafter:
    config = stored.config
    method = _read_method(stored)
    vocab_size = _read_vocab_size(stored)
    context_length = _read_context_length(stored)
    return Drafter(
        method=method,
        attention=_read_attention(stored, method, context_length),
        mlp=read_mlp(stored),
        hidden_size=stored.hidden_size,
        target_hidden_size=method.read_target_hidden_size(stored),
        vocab_size=vocab_size,
        draft_vocab_size=_read_draft_vocab_size(stored, method, vocab_size),
        context_length=context_length,
        rms_norm_eps=stored.choose("eps", key="rms_norm_eps", stated=config.positive("rms_norm_eps"), default=1e-6),
        logit_scale=stored.choose("logit_scale", key="logit_scale", stated=config.positive("logit_scale"), default=1.0),
        sources=stored.sources,
    )
