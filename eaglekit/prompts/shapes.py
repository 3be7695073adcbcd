"""A record in any of the shapes that prompt sets and logs come in, as a conversation."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.text import Json, parse_json
from eaglekit.options import Prompts
from eaglekit.prompts.conversation import RAW, Conversation, Message, Unfit
from eaglekit.prompts.logs import LOG_KEYS, PROMPT_ID_KEYS, Exchange, is_token_list, logged_answer, token_ids, unwrap
from eaglekit.prompts.messages import MESSAGE_KEYS, read_image, read_message, read_tool
from eaglekit.prompts.settings import SETTING_KEYS, read_settings

_TEXT_KEYS = (
    *("turns", "messages", "conversations", "conversation"),
    *("prompt", "question", "instruction", "text", "query", "input"),
)
PROMPT_KEYS = (*_TEXT_KEYS, *PROMPT_ID_KEYS, "request", "body")  # a record has at least one of these
_ADDED_KEYS = ("input", "context")  # these follow the question, in the same message
_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_TEMPLATE_KEYS = (
    *("documents", "reasoning_effort", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)
_REFUSED_KEYS = (
    *("truncate_prompt_tokens", "suffix", "prompt_embeds", "mm_processor_kwargs", "previous_response_id"),
    *("audio", "audios", "video", "videos"),
)
_KNOWN_KEYS = {
    *(*_TEXT_KEYS, *_ADDED_KEYS, *_SYSTEM_KEYS, *_TEMPLATE_KEYS, *LOG_KEYS, *MESSAGE_KEYS, *SETTING_KEYS),
    *("history", "tools", "chat_template_kwargs", "image", "images"),
}
# Labels and references, which never reach a prompt.
_BESIDE_THE_PROMPT = re.compile(r".*(category|id|time(stamp)?|date)|source|reference|meta(data)?|model|user|usage")
_PROSE = re.compile(r"\w \w|[^\x00-\x7f]")
_WITHHELD = "FULL BENCHMARK DATA SHOULD BE FETCHED"  # SPEED-Bench, in place of text that it may not publish


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _history(request: Json, folder: Path) -> list[Message]:
    """Whatever stands before the record's own messages."""
    system = next((request[key] for key in _SYSTEM_KEYS if request.get(key)), None)
    items = [{"role": "system", "content": system}] if system else []
    for item in _as_list(request.get("history")):
        if isinstance(item, list) and len(item) == 2:
            items += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            items.append(item)
    return [read_message(item, folder) for item in items]


def _with_additions(question: Message, request: Json, *, key: str, folder: Path) -> Message:
    added = [item for other in _ADDED_KEYS if other != key for item in _as_list(request.get(other))]
    if not all(isinstance(item, str) for item in added):
        raise Unfit("has an input or a context that is not text")
    if added or (key == "instruction" and "input" in request):
        question = replace(question, text="\n\n".join([question.text or "", *added]).strip(), parts=())
    if pictures := _as_list(request.get("images") or request.get("image")):
        images = question.images + tuple(read_image(item, folder) for item in pictures)
        question = replace(question, text=(question.text or "").replace("<image>", "").strip(), images=images, parts=())
    return question


def _dialogue(request: Json, key: str, folder: Path) -> tuple[list[Message], bool]:
    """The messages, and whether the answers between them are the target's to write."""
    items = _as_list(request[key])
    messages = [read_message(item, folder) for item in items]
    users = [position for position, message in enumerate(messages) if message.role == "user"]
    if not users:
        raise Unfit("has no user message")
    messages[users[0]] = _with_additions(messages[users[0]], request, key=key, folder=folder)
    is_speed_bench = "question_id" in request and len(users) == len(messages)
    is_open_ended = is_speed_bench or all(isinstance(item, str) for item in items)
    if is_open_ended:
        messages = [message for turn in messages for message in (turn, Message("assistant", None))]
    history = [message for message in _history(request, folder) if message != messages[0]]
    return history + messages, is_open_ended


def _raw_prompt(exchange: Exchange) -> Message | None:
    """Token ids, or the text of a request for a plain completion."""
    request = exchange.request
    keys = ("prompt", *PROMPT_ID_KEYS) if is_token_list(request.get("prompt")) else PROMPT_ID_KEYS
    if ids := token_ids(request, keys) or token_ids(exchange.reply, PROMPT_ID_KEYS):
        return Message(RAW, "", token_ids=ids)
    if not exchange.is_wrapped or not request.get("prompt") or request.get("messages"):
        return None
    prompt, *others = _as_list(request["prompt"])
    if others or not isinstance(prompt, str):
        raise Unfit("has a completion request with other than one prompt")
    return Message(RAW, prompt)


def _template_options(request: Json) -> Json:
    options = request.get("chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise Unfit("has chat_template_kwargs that is not an object")
    options = options | {key: request[key] for key in _TEMPLATE_KEYS if request.get(key) not in (None, "", [])}
    if "reasoning_effort" in request.keys() & options.keys():
        options.setdefault("enable_thinking", options["reasoning_effort"] != "none")
    if tools := [read_tool(tool) for tool in _as_list(request.get("tools"))]:
        options["tools"] = tools
    return options


def _questions(messages: list[Message]) -> list[int]:
    """Each user message, and whatever else an answer follows, such as a tool's last result."""
    roles = [message.role for message in messages]
    first = roles.index("user")
    pairs = enumerate(zip(roles, [*roles[1:], "assistant"], strict=True))
    return [
        position
        for position, (role, following) in pairs
        if position >= first and (role == "user" or (role != "assistant" and following == "assistant"))
    ]


def _asked(messages: list[Message], *, is_open_ended: bool, is_whole_prompt: bool, all_turns: bool) -> list[int]:
    if is_whole_prompt and not all_turns:
        return [len(messages) - 1]
    if is_open_ended:
        asked = [position - 1 for position, message in enumerate(messages) if message.text is None]
        return asked if all_turns else asked[:1]
    return _questions(messages) if all_turns else _questions(messages)[-1:]


def _with_logged_answer(messages: list[Message], answer: Message | None) -> tuple[list[Message], list[int]]:
    """Also gives every message that an answer follows."""
    open_at = [position for position, message in enumerate(messages) if message.text is None]
    if answer and len(open_at) <= 1:
        messages = [*messages[: min(open_at, default=len(messages))], answer]
    elif open_at:
        messages = []
    asked = [position for position, message in enumerate(messages[1:]) if message.role == "assistant"]
    if not asked:
        raise Unfit("has no answer, which --answers logged needs")
    return messages, asked


def _unused_fields(request: Json, key: str | None, messages: list[Message]) -> tuple[str, ...]:
    """Those that hold prose which is in no message."""
    items = [item for item in _as_list(request.get(key or "")) if isinstance(item, dict)]
    others = {name: value for part in (request, *items) for name, value in part.items() if name not in _KNOWN_KEYS}
    others |= {name: request[name] for name in _TEXT_KEYS if name in request and name != key}
    said = "".join(message.text or "" for message in messages)
    return tuple(
        name
        for name, value in others.items()
        if not _BESIDE_THE_PROMPT.fullmatch(name)
        and _PROSE.search(json.dumps(value, default=str, ensure_ascii=False))
        and not (isinstance(value, str) and value.strip() in said)
    )


def _check(conversation: Conversation) -> None:
    messages = conversation.messages
    text = "".join(message.text or "" for message in messages)
    if len(text) > limits.PROMPT_CHARACTERS:
        raise Unfit(f"is longer than the limit of {limits.PROMPT_CHARACTERS} characters")
    if _WITHHELD in text:
        raise Unfit("holds SPEED-Bench's placeholder instead of a prompt; run its preparation script first")
    if not any(each.text or each.images or each.token_ids for each in messages[: conversation.asked[0] + 1]):
        raise Unfit("has an empty prompt")
    extras = [message.extras for message in messages]
    others = [conversation.category, conversation.template_options, conversation.sampling, extras]
    try:
        (text + json.dumps(others, default=str, ensure_ascii=False)).encode()
    except UnicodeEncodeError as error:
        raise Unfit("has an escape that is not a whole character") from error


def _is_format(value: Any) -> bool:
    """In the Responses API, `text` holds the answer's format and not a prompt."""
    return isinstance(value, dict) and "format" in value


def _conversation(record: Json, *, index: int, folder: Path, options: Prompts, with_settings: bool) -> Conversation:
    exchange = unwrap(record)
    request, raw = exchange.request, _raw_prompt(exchange)
    key = next((key for key in _TEXT_KEYS if request.get(key) and not _is_format(request[key])), None)
    if raw:
        messages, is_open_ended, template_options = [raw], False, {}
    elif key:
        messages, is_open_ended = _dialogue(request, key, folder)
        template_options = _template_options(request)
    else:
        raise Unfit(f"has no prompt in any of the fields {', '.join(PROMPT_KEYS)}")
    if not (raw and raw.token_ids) and (refused := next((key for key in _REFUSED_KEYS if request.get(key)), None)):
        raise Unfit(f"has the field {refused}, which would change the prompt in a way that eaglekit cannot follow")

    if options.is_logged:
        messages, asked = _with_logged_answer(messages, logged_answer(exchange.reply, folder))
        asked = asked if options.all_turns else asked[-1:]
    elif raw:
        asked = [0]
    else:
        is_whole = (exchange.is_wrapped or bool(template_options.get("continue_final_message"))) and not is_open_ended
        asked = _asked(messages, is_open_ended=is_open_ended, is_whole_prompt=is_whole, all_turns=options.all_turns)
    return Conversation(
        index=index,
        category=str(record.get("category") or "uncategorised"),
        messages=tuple(messages),
        asked=tuple(asked),
        is_logged=options.is_logged,
        is_greedy=options.is_logged and request.get("temperature") == 0,
        template_options=template_options,
        sampling=read_settings(request) if with_settings else {},
        unused_fields=() if raw else _unused_fields(request, key, messages),
    )


def to_conversation(
    record: Any, *, index: int, where: str, folder: Path, options: Prompts, with_settings: bool = True
) -> Conversation:
    fields = record if isinstance(record, dict) else {"turns": record}
    try:
        if isinstance(fields.get("tools"), str):  # as ShareGPT files hold them
            fields = fields | {"tools": parse_json(fields["tools"] or "[]", f"{where}, in tools,")}
        conversation = _conversation(fields, index=index, folder=folder, options=options, with_settings=with_settings)
        _check(conversation)
    except Unfit as error:
        raise EaglekitError(Code.BAD_FILE, f"{where} {error}.", "See docs/prompts.md for the shapes.") from error
    return conversation
