"""The target's tokenizer as GGUF metadata. llama.cpp sizes the drafter's logits by it, and never tokenizes with it."""

from eaglekit.files import limits
from eaglekit.files.fields import Fields
from eaglekit.files.text import Json, read_object
from eaglekit.findings import Code, EaglekitError
from eaglekit.target import Target

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5


def _metadata(stored: Fields, target: Target) -> Json:
    model = stored.section("model").values
    vocabulary = model["vocab"]
    pieces = vocabulary.items() if isinstance(vocabulary, dict) else ((p[0], i) for i, p in enumerate(vocabulary))
    tokens = {index: (str(piece), _NORMAL) for piece, index in pieces}
    for added in stored.values.get("added_tokens") or ():
        tokens[added["id"]] = (str(added["content"]), _CONTROL if added.get("special") else _USER_DEFINED)
    rows = [tokens.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(target.vocabulary)]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges") or ()]
    byte_level = merges and "ByteLevel" in str(stored.values.get("decoder"))
    values: Json = {"model": "gpt2", "pre": "default", "merges": merges} if byte_level else {"model": "llama"}
    values |= {"tokens": [piece for piece, _ in rows], "token_type": [kind for _, kind in rows]}
    for key in ("bos_token_id", "eos_token_id"):
        stated = target.text.values.get(key)
        token = stated[0] if isinstance(stated, list) and stated else stated
        values |= {key: token} if type(token) is int and 0 <= token < target.vocabulary else {}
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
