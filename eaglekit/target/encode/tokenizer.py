"""A target's tokenizer and its stop tokens."""

import json
import re
from pathlib import Path
from typing import Any

from eaglekit.drafters.spec.target import GENERATION, Target
from eaglekit.io.formats.checkpoint import optional_object
from eaglekit.io.local import open_folder
from eaglekit.io.text import digest
from eaglekit.target.errors import explained

_PROCESSOR_FILES = re.compile(r"(\w*processor_config|chat_template)\.json")
_KIMI_VOCABULARY = "tiktoken.model"
_KIMI_RESERVED = 256  # special tokens, after the vocabulary's own
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PIECES = (
    r"\p{Han}+",
    f"{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}",
    f"{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def _kimi_tokenizer(folder: Path, stated: dict[str, Any]) -> Any:
    """Kimi ships a tiktoken vocabulary, and keeps the way that it splits text in its own code."""
    import transformers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    core = TikTokenConverter(str(folder / _KIMI_VOCABULARY), pattern="|".join(_KIMI_PIECES)).converted()
    named = {int(token): each["content"] for token, each in stated.get("added_tokens_decoder", {}).items()}
    first = core.get_vocab_size()
    reserved = range(first, first + _KIMI_RESERVED)
    core.add_special_tokens([named.get(token, f"<|reserved_token_{token}|>") for token in reserved])
    template = folder / "chat_template.jinja"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template.read_text(encoding="utf-8") if template.exists() else stated.get("chat_template"),
        **{key: stated[key] for key in ("bos_token", "eos_token") if isinstance(stated.get(key), str)},
    )


def load_tokenizer(target: Target, folder: Path, *, config: Any, trusted: bool) -> Any:
    import transformers

    source = open_folder(folder)
    stated = optional_object(source, "tokenizer_config.json") or {}
    is_kimi = "tokenization_kimi" in str(stated.get("auto_map")) and _KIMI_VOCABULARY in source.files
    with explained(f"transformers cannot load the tokenizer of {target.name}", "Give a target with its tokenizer."):
        if is_kimi and not trusted:
            return _kimi_tokenizer(folder, stated)
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusted)


def loaded_fingerprint(tokenizer: Any, folder: Path) -> str | None:
    """Of what it does, which saving it again leaves alone, though that rewrites every one of its files."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    pipeline |= {"padding": None, "truncation": None}  # a trainer leaves these on, and no prompt here uses them
    pipeline["added_tokens"] = [token | {"special": None} for token in pipeline["added_tokens"]]
    source = open_folder(folder)
    for_images = {file: optional_object(source, file) for file in source.files if _PROCESSOR_FILES.fullmatch(file)}
    return digest([pipeline, tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, for_images])


def stop_tokens(target: Target, tokenizer: Any) -> frozenset[int]:
    generation = optional_object(target.source, GENERATION) if target.source else None
    stated = (generation or {**target.text.values, **target.config.values}).get("eos_token_id")
    tokens = stated if isinstance(stated, list) else [stated]
    return frozenset(token for token in (*tokens, tokenizer.eos_token_id) if isinstance(token, int))
