"""One conversation, whatever shape its record had."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from eaglekit.io.text import Json, digest

Image = Path | bytes

RAW = "raw"  # the role of a prompt that no chat template touches


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    text: str | None  # None stands for the target's own answer, once it is generated
    images: tuple[Image, ...] = ()
    parts: tuple[str | None, ...] = ()  # its texts in order, with None for each image; empty for images and one text
    extras: Json = field(default_factory=dict)  # tool calls, reasoning and so on, as a server gives them to a template
    token_ids: tuple[int, ...] = ()  # these stand for all the rest
    is_cut_off: bool = False  # an answer that reached its token limit

    def described(self) -> list[object]:
        """For fingerprints, which must stay as they were for messages of only text and images."""
        role = "system" if self.role == "developer" else self.role
        contents = [image if isinstance(image, bytes) else image.read_bytes() for image in self.images]
        plain: list[object] = [role, self.text, [hashlib.sha256(content).hexdigest() for content in contents]]
        order = self.parts if any(self.parts[: len(self.images)]) else ()
        others = [order, repr(self.extras) if self.extras else "", self.token_ids, self.is_cut_off]
        return [*plain, *others] if any(others) else plain


@dataclass(frozen=True, slots=True)
class Conversation:
    index: int
    category: str
    messages: tuple[Message, ...]
    asked: tuple[int, ...]  # the messages that the target answers
    is_logged: bool = False  # the message after each of those is the answer to measure on
    is_greedy: bool = False  # the log says that those answers were not sampled
    template_options: Json = field(default_factory=dict)  # the request's own, such as its tools
    sampling: Json = field(default_factory=dict)  # its own settings, which are fingerprinted apart
    unused_fields: tuple[str, ...] = field(default=(), compare=False)  # those of its record that hold other text
    drawn_from: int | None = None  # its index in the file, if `index` is that in a draw

    @property
    def place(self) -> int:
        """Its index in the file."""
        return self.index if self.drawn_from is None else self.drawn_from

    def fingerprint(self) -> str:
        used = self.messages[: self.asked[-1] + 1 + self.is_logged]
        described = [self.category, self.asked, [message.described() for message in used]]
        if self.template_options:
            described.append(repr(self.template_options))  # the order of a tool's keys reaches the prompt
        return digest([*described, "greedy"] if self.is_greedy else described)


class Unfit(ValueError):
    """Its text follows the record's place, as in "Line 3 of log.jsonl has no user message"."""
