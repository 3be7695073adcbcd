"""The target's tokenizer as GGUF metadata. llama.cpp sizes the drafter's logits by it, and never tokenizes with it."""

from eaglekit.files import limits
from eaglekit.files.fields import Fields
from eaglekit.files.text import Json, read_object
from eaglekit.findings import Code, EaglekitError
from eaglekit.spec.target import Target

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5


def _tokens(stored: Fields, vocab_size: int) -> list[tuple[str, int]]:
    """The text and the type of each."""
    vocabulary = stored.section("model").values["vocab"]
    if isinstance(vocabulary, dict):
        tokens = {index: (str(piece), _NORMAL) for piece, index in vocabulary.items()}
    else:  # pairs of a piece and its score
        tokens = {index: (str(pair[0]), _NORMAL) for index, pair in enumerate(vocabulary)}
    for added in stored.values.get("added_tokens") or ():
        tokens[added["id"]] = (str(added["content"]), _CONTROL if added.get("special") else _USER_DEFINED)
    return [tokens.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(vocab_size)]


def _model(stored: Fields) -> Json:
    stated = stored.section("model").values.get("merges") or ()
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in stated]
    if merges and "ByteLevel" in str(stored.values.get("decoder")):
        return {"model": "gpt2", "pre": "default", "merges": merges}
    return {"model": "llama"}


def _metadata(stored: Fields, target: Target) -> Json:
    tokens = _tokens(stored, target.vocab_size)
    values = _model(stored)
    values["tokens"] = [piece for piece, _ in tokens]
    values["token_type"] = [kind for _, kind in tokens]
    for key in ("bos_token_id", "eos_token_id"):
        token = target.text.values.get(key)
        if isinstance(token, list) and token:
            token = token[0]
        if type(token) is int and 0 <= token < target.vocab_size:
            values[key] = token
    return values


def gguf_tokenizer(target: Target) -> Json:
    values: Json = {"model": "none"}
    if target.source and "tokenizer.json" in target.source.files:
        path = target.source.fetch("tokenizer.json")
        try:
            values = _metadata(Fields(read_object(path, limits.DATA_BYTES), str(path)), target)
        except (AttributeError, LookupError, TypeError) as error:
            raise EaglekitError(Code.BAD_FILE, f"{path} is not a tokenizer.", "Download it again.") from error
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}
