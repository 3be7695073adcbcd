"""Which tokens a request's grammar allows next, by xgrammar, which both engines use by default."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eaglekit.findings import Code, EaglekitError
from eaglekit.sampling import GrammarKind


def _xgrammar() -> Any:
    try:
        import xgrammar
    except ImportError as error:
        message = "A request constrains its answer with a grammar, which needs the xgrammar package."
        raise EaglekitError(Code.BAD_OPTION, message, "Install eaglekit with its `grammar` extra.") from error
    return xgrammar


class Grammar:
    """One request's. Each question gives the whole answer so far, so that drafts can be tried and taken back."""

    def __init__(self, compiled: Any, stops: Collection[int], prompt: int) -> None:
        self._matcher = _xgrammar().GrammarMatcher(compiled, override_stop_tokens=sorted(stops) or None)
        self._vocab_size = compiled.tokenizer_info.vocab_size
        self._textless = frozenset(compiled.tokenizer_info.special_token_ids) - set(stops)  # it prints if asked of one
        self._prompt = prompt
        self._taken: list[int] = []

    def valid_length(self, output: Sequence[int]) -> int:
        """How many of these tokens it takes. The last that it can take is a stop token."""
        taken = self._taken
        shared = min(len(taken), len(output))
        while taken[:shared] != list(output[:shared]):
            shared -= 1
        self._matcher.rollback(len(taken) - shared)
        del taken[shared:]
        for token in output[shared:]:
            if self._matcher.is_terminated() or token in self._textless or not self._matcher.accept_token(token):
                break
            taken.append(token)
        return len(taken)

    def allowed(self, output: Sequence[int], barred: Sequence[int]) -> Tensor | None:
        """[vocabulary]. None past its end, or after a token that it does not take: no engine goes on from there."""
        if self.valid_length(output) < len(output) or self._matcher.is_terminated():
            return None
        words = _xgrammar().allocate_token_bitmask(1, self._vocab_size)
        self._matcher.fill_next_token_bitmask(words)
        bits: Tensor = (words[0, :, None] >> torch.arange(32, dtype=torch.int32, device=words.device)) & 1
        allowed = bits.flatten()[: self._vocab_size].bool()
        if allowed.sum() == allowed[list(barred)].sum():
            cause = "ends before its min_tokens" if allowed.any() else "needs text that this tokenizer has no token for"
            message = f"The grammar of prompt {self._prompt + 1} {cause}."
            raise EaglekitError(Code.BAD_FILE, message, "Correct that request, or leave it out.")
        return allowed


class Grammars:
    """Compiles grammars for one tokenizer, each once."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    @cached_property
    def _compiler(self) -> Any:
        xgrammar = _xgrammar()
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(self._tokenizer, vocab_size=self._vocab_size)
        return xgrammar.GrammarCompiler(vocabulary, max_threads=torch.get_num_threads())

    def _compiled(self, kind: GrammarKind, text: str) -> Any:
        if kind == "json":
            return self._compiler.compile_json_schema(text, any_whitespace=True)
        if kind == "regex":
            return self._compiler.compile_regex(text)
        if kind == "choice":
            text = "root ::= " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in json.loads(text))
        if kind != "structural_tag":
            return self._compiler.compile_grammar(text)
        stated = json.loads(text)
        if "structures" not in stated:
            return self._compiler.compile_structural_tag(text)
        tags = [_xgrammar().StructuralTagItem(**structure) for structure in stated["structures"]]
        return self._compiler.compile_structural_tag(tags, stated["triggers"])

    def start(self, grammar: tuple[GrammarKind, str], stops: Collection[int], *, prompt: int) -> Grammar:
        """`prompt` is its index, for the error. xgrammar's own message would quote the grammar."""
        try:
            return Grammar(self._compiled(*grammar), stops, prompt)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            message = f"xgrammar cannot compile the {grammar[0]} grammar of prompt {prompt + 1} for this tokenizer."
            raise EaglekitError(Code.BAD_FILE, message, "Correct it, or leave that request out.") from error
