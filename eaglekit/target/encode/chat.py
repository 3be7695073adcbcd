"""Messages as text, through a chat template, as vLLM's server renders them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from eaglekit.io.text import Json
from eaglekit.prompts.conversation import Message
from eaglekit.target.errors import explained

# A template that loops over a message's content is given a list of parts; any other, one text.
_LOOPS_OVER_CONTENT = re.compile(r"""\{%[-+]?\s*for\s+\w+\s+in\s+(\w+\.content|\w+\[['"]content['"]\]|content)(?!\w)""")
_NOT_FOR_TEMPLATES = ("conversation", "tokenize", "add_special_tokens", "return_dict", "return_assistant_tokens_mask")
_THINK, _END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class Written:
    """A logged answer as the target would have written it, and what of it the template leaves out."""

    text: str
    left_out: tuple[str, ...] = ()

    @classmethod
    def plainly(cls, answer: Message) -> "Written":
        return cls(answer.text or "", tuple(key for key in ("tool_calls", "reasoning") if key in answer.extras))


def _without_developer(messages: Sequence[Message]) -> list[Message]:
    """It becomes the system's. Unless that is the only instruction and comes first, all are joined as one text."""
    instructions = [message for message in messages if message.role in ("system", "developer")]
    others = [message for message in messages if message not in instructions]
    if instructions == list(messages[:1]):
        return [replace(messages[0], role="system"), *others]
    text = "\n\n".join(filter(None, (each.text for each in instructions)))
    return [Message("system", text, extras={"content": text}), *others]


def _content(message: Message, *, as_parts: bool) -> object:
    if not as_parts or (message.role == "tool" and not message.images):
        return message.text
    parts = message.parts or (
        *[None] * len(message.images),
        *([message.text] if message.text or message.images else []),
    )
    return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]


def _names(calls: Sequence[Json]) -> list[str]:
    return [call["function"]["name"] for call in calls]


def _quotes_no_prompt(error: Exception, template: object) -> bool:
    """Reports hold errors, and a template or transformers may put a message's text into one."""
    from jinja2 import TemplateSyntaxError, UndefinedError

    return isinstance(error, TemplateSyntaxError | UndefinedError) or str(error) in str(template)


def unrendered(messages: Sequence[Message], options: Json, text: str) -> tuple[str, ...]:
    """What a template was given, and left out."""
    calls = [call for message in messages for call in message.extras.get("tool_calls", ())]
    marks = {"tools": _names(options.get("tools") or ()), "tool_calls": _names(calls)}
    return tuple(field for field, names in marks.items() if names and not any(name in text for name in names))


class Chat:
    def __init__(self, tokenizer: Any, template: str | None) -> None:
        """`template` takes the place of the tokenizer's own."""
        self._tokenizer = tokenizer
        self._template = template

    def has_template(self, options: Json) -> bool:
        return bool(options.get("chat_template") or self._template or self._tokenizer.chat_template)

    def render(self, messages: Sequence[Message], options: Json) -> str:
        options = {key: value for key, value in options.items() if key not in _NOT_FOR_TEMPLATES}
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        template = options.pop("chat_template", None) or self._template
        with explained(
            "The target's chat template refuses a conversation",
            "Check its roles and the system prompt.",
            may_quote=lambda error: _quotes_no_prompt(error, template),
        ):
            template = self._tokenizer.get_chat_template(template, options.get("tools"))
            if any(each.role == "developer" for each in messages) and not re.search("['\"]developer['\"]", template):
                messages = _without_developer(messages)
            as_parts = bool(_LOOPS_OVER_CONTENT.search(template)) or any(each.images for each in messages)
            given = [
                {"role": each.role, "content": _content(each, as_parts=as_parts), **each.extras} for each in messages
            ]
            text: str = self._tokenizer.apply_chat_template(given, chat_template=template, tokenize=False, **options)
        return text

    def _with_thinking(self, prompt: str, answer: Message) -> str | None:
        """For a model that thinks between two tags, though its template shows that of no finished turn."""
        thought = f"{answer.extras['reasoning'].strip()}\n{_END_THINK}\n\n"
        if prompt.rstrip().endswith(_THINK):
            return thought
        return f"{_THINK}\n{thought}" if _END_THINK in self._tokenizer.get_added_vocab() else None

    def written(self, messages: Sequence[Message], answer: Message, options: Json) -> Written:
        """The template's rendering of the answer, where that continues the prompt and keeps the answer's text."""
        prompt, content = self.render(messages, options), answer.text or ""
        finished = options | {"add_generation_prompt": False, "continue_final_message": False}
        whole = self.render([*messages, answer], finished)
        start = prompt if whole.startswith(prompt) else prompt.rstrip().removesuffix(_THINK)
        continuation = whole.removeprefix(start)
        text = continuation if whole.startswith(start) and content.strip() in continuation else content
        left_out = unrendered([answer], {}, text)
        if answer.extras.get("reasoning", "").strip() in text:
            return Written(text, left_out)
        thinking = self._with_thinking(prompt, answer)
        return Written(thinking + text, left_out) if thinking else Written(text, (*left_out, "reasoning"))
