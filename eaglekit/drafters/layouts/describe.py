"""From a flat config and canonically named tensors to a drafter, as yet without its weights."""

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.methods import METHODS
from eaglekit.drafters.spec.drafter import Drafter, Method
from eaglekit.drafters.spec.latent import read_latent_attention
from eaglekit.drafters.spec.layer import OUTPUT_MODULE, QKV_MODULES, GroupedQueryAttention, read_mlp, read_trained_rope
from eaglekit.drafters.spec.stored import FROM_DEFAULT, Stored
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.findings import Code, EaglekitError
from eaglekit.nn.patterns import AttentionPattern, full_attention


def _read_head_dim(stored: Stored, num_heads: int) -> int:
    query_size = stored.axis("layers.0.self_attn.q_proj.weight", 0)
    seen = None
    if query_size and query_size == stored.axis("layers.0.self_attn.o_proj.weight", 1) and not query_size % num_heads:
        seen = query_size // num_heads
    return stored.size("head_dim", "head_dim", seen=seen, default=stored.hidden_size // num_heads or 1)


def _read_kv_heads(stored: Stored, num_heads: int, head_dim: int) -> int:
    seen = (stored.axis("layers.0.self_attn.k_proj.weight", 0) or 0) // head_dim
    num_kv_heads = stored.size("kv_heads", "num_key_value_heads", seen=seen or None, default=num_heads)
    if num_heads % num_kv_heads:
        message = f"{num_kv_heads} kv heads do not divide {num_heads} heads."
        raise EaglekitError(Code.BAD_FILE, message, "Correct num_key_value_heads.")
    return num_kv_heads


def _read_patterns(stored: Stored, method: Method) -> tuple[AttentionPattern, ...]:
    full = full_attention(stored.num_layers)
    is_read = stored.conventions.applies_windows or isinstance(method, DFlash)
    patterns = method.read_patterns(stored.config, stored.num_layers) if is_read else full
    stored.sources["attention"] = FROM_DEFAULT if patterns == full else "config field layer_types"
    return patterns


def read_attention(stored: Stored, method: Method, context_length: int) -> GroupedQueryAttention:
    num_heads = stored.size("heads", "num_attention_heads")
    head_dim = _read_head_dim(stored, num_heads)
    promises_qkv_bias = method.states_qkv_bias and bool(stored.config.flag("qkv_bias"))
    return GroupedQueryAttention(
        num_heads=num_heads,
        num_kv_heads=_read_kv_heads(stored, num_heads, head_dim),
        head_dim=head_dim,
        rope=read_trained_rope(stored, context_length),
        patterns=_read_patterns(stored, method),
        qk_norm=isinstance(method, DFlash) or "layers.0.self_attn.q_norm.weight" in stored.tensors,
        qkv_bias=promises_qkv_bias or stored.has_bias(*QKV_MODULES),
        o_bias=stored.has_bias(OUTPUT_MODULE),
    )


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
    default = stored.target.vocab_size if stored.target else stored.conventions.vocab_size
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
