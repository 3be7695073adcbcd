"""One conversation, from any of the shapes that prompt sets come in."""

import base64
import binascii
import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from eaglekit.files import limits
from eaglekit.files.text import digest
from eaglekit.findings import Code, EaglekitError

Image = Path | bytes

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_ROLES |= {"model": "assistant", "developer": "system"}
_TEXT_KEYS = ("turns", "messages", "conversations", "conversation", "prompt", "question", "instruction", "text")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    text: str | None  # None stands for the target's own answer, once it is generated
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class Conversation:
    index: int
    category: str
    messages: tuple[Message, ...]
    asked: tuple[int, ...]  # the user messages that the target answers

    def fingerprint(self) -> str:
        def content(image: Image) -> str:
            return hashlib.sha256(image if isinstance(image, bytes) else image.read_bytes()).hexdigest()

        used = self.messages[: self.asked[-1] + 1]
        return digest([self.category, self.asked, [(m.role, m.text, list(map(content, m.images))) for m in used]])


class _Unfit(ValueError):
    pass


def _image(value: Any, folder: Path) -> Image:
    if isinstance(value, dict):
        return _image(value.get("bytes") or value.get("url") or value.get("path"), folder)
    if isinstance(value, bytes):
        return value
    if hasattr(value, "save"):  # a dataset's decoded picture
        value.convert("RGB").save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    if not isinstance(value, str) or "\0" in value or value.startswith(("http://", "https://")):
        raise _Unfit("has an image that is not a local file or a data: URL; addresses are never fetched")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError) as error:
            raise _Unfit("has a data: URL that is not base64") from error
    path = folder / (unquote(value.removeprefix("file://")) if value.startswith("file://") else value)
    if len(value) > 1024 or max(map(len, path.parts)) > 200 or not path.is_file():
        raise _Unfit(f"names the image {path!s:.300}, which does not exist")
    return path


def _message(item: Any, folder: Path) -> Message:
    if isinstance(item, str):
        return Message("user", item)
    role = (item.get("role") or item.get("from")) if isinstance(item, dict) else None
    if not isinstance(role, str):
        raise _Unfit("has a message without a role")
    content = item.get("content", item.get("value")) or ""
    parts = [
        {"text": part} if isinstance(part, str) else part
        for part in (content if isinstance(content, list) else [content])
    ]
    texts, images = [], []
    for part in parts:
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif isinstance(part, dict) and str(part.get("type")).endswith(("image", "image_url")):
            where = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
            images += [_image(where, folder)] if where else []
        else:
            raise _Unfit("has content that is neither text nor an image")
    return Message(_ROLES.get(role.lower(), role.lower()), "\n".join(texts), tuple(images))


def _messages(record: dict[str, Any], folder: Path) -> tuple[list[Message], bool]:
    """The messages, and whether the answers between them are the target's to write."""
    key = next((key for key in _TEXT_KEYS if record.get(key)), None)
    if not key:
        raise _Unfit(f"has no prompt in any of the fields {', '.join(_TEXT_KEYS)}")
    items = record[key] if isinstance(record[key], list) else [record[key]]
    if key == "instruction" and isinstance(items[0], str) and isinstance(record.get("input"), str):
        items = [f"{items[0]}\n\n{record['input']}".strip()]
    messages = [_message(item, folder) for item in items]
    pictures = record.get("images") or record.get("image") or []
    first = next((index for index, message in enumerate(messages) if message.role == "user"), None)
    if first is None:
        raise _Unfit("has no user message")
    if pictures:
        images = tuple(_image(item, folder) for item in (pictures if isinstance(pictures, list) else [pictures]))
        text = (messages[first].text or "").replace("<image>", "").strip()
        messages[first] = Message("user", text, messages[first].images + images)
    if all(isinstance(item, str) for item in items):
        return [message for turn in messages for message in (turn, Message("assistant", None))], True
    return messages, False


def to_conversation(record: Any, *, index: int, where: str, folder: Path, all_turns: bool) -> Conversation:
    """Without `all_turns`, a list of turns is asked its first, and a written dialogue its last user message."""
    fields = record if isinstance(record, dict) else {"turns": record}
    try:
        messages, open_ended = _messages(fields, folder)
        text = "".join(message.text or "" for message in messages)
        if len(text) > limits.PROMPT_CHARACTERS:
            raise _Unfit(f"is longer than the limit of {limits.PROMPT_CHARACTERS} characters")
        category = str(fields.get("category") or "uncategorised")
        (text + category).encode()
    except (_Unfit, UnicodeEncodeError) as error:
        why = error if isinstance(error, _Unfit) else "has an escape that is not a whole character"
        raise EaglekitError(Code.BAD_FILE, f"{where} {why}.", "See docs/prompts.md for the shapes.") from error
    users = [position for position, message in enumerate(messages) if message.role == "user"]
    return Conversation(
        index, category, tuple(messages), tuple(users if all_turns else [users[0 if open_ended else -1]])
    )
