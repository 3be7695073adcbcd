"""Turn conversations into the token ids that an engine would be given."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from eaglekit.files.checkpoint import optional_object
from eaglekit.files.source import open_folder
from eaglekit.findings import Code, EaglekitError
from eaglekit.prompts.conversation import Conversation, Image, Message
from eaglekit.runner.answers import Answer
from eaglekit.runner.loading import explained
from eaglekit.runner.settings import Settings
from eaglekit.spec.target import Target

_SAMPLES = 6  # conversations whose text is kept for reports
_SAMPLE_CHARACTERS = 1000
_SAMPLE_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Request:
    conversation: Conversation
    turn: int
    tokens: tuple[int, ...]
    images: int = 0
    inputs: Callable[[], Mapping[str, Any]] | None = None  # with images: the processor's output, made when needed

    @property
    def key(self) -> tuple[int, int]:
        return self.conversation.index, self.turn


def _open_image(image: Image) -> Any:
    from PIL import Image as pillow
    from PIL import ImageOps

    name = "An image in the prompts" if isinstance(image, bytes) else image
    with explained(f"{name} cannot be read", "Use a common format, such as PNG or JPEG."):
        opened = pillow.open(io.BytesIO(image) if isinstance(image, bytes) else image)
        return ImageOps.exif_transpose(opened).convert("RGB")


def _stop_tokens(target: Target, folder: Path, tokenizer: Any) -> frozenset[int]:
    generation = optional_object(open_folder(folder), "generation_config.json")
    stated = (generation or {**target.text.values, **target.config.values}).get("eos_token_id")
    tokens = stated if isinstance(stated, list) else [stated]
    return frozenset(token for token in (*tokens, tokenizer.eos_token_id) if isinstance(token, int))


class Encoder:
    def __init__(self, target: Target, folder: Path, *, config: Any, settings: Settings, trusted: bool) -> None:
        import transformers

        self.target = target
        self.folder = folder
        self.settings = settings
        self._trusted = trusted
        with explained(f"transformers cannot load the tokenizer of {target.name}", "Give a target with its tokenizer."):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=trusted
            )
        self.stops = _stop_tokens(target, folder, self.tokenizer)
        legacy = optional_object(open_folder(folder), "chat_template.json") or {}
        self._template = legacy.get("chat_template") or self.tokenizer.chat_template

    @cached_property
    def _processor(self) -> Any:
        import transformers

        if not self.target.multimodal:
            message = f"The prompts hold images, but {self.target.name} takes text only."
            raise EaglekitError(Code.BAD_OPTION, message, "Use a multimodal target, or prompts without images.")
        with explained(f"transformers cannot load the processor of {self.target.name}", "It may need torchvision."):
            return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=self._trusted)

    def _render(self, messages: Sequence[Message]) -> str:
        if not self._template:
            marker = self._processor.image_token if any(message.images for message in messages) else ""
            return "\n\n".join(marker * len(message.images) + (message.text or "") for message in messages)

        def content(message: Message) -> object:
            parts = [*({"type": "image"} for _ in message.images), {"type": "text", "text": message.text}]
            return parts if self.target.multimodal else message.text

        with explained("The target's chat template refuses a conversation", "Check its roles and the system prompt."):
            text: str = self.tokenizer.apply_chat_template(
                [{"role": message.role, "content": content(message)} for message in messages],
                chat_template=self._template if isinstance(self._template, str) else None,
                **{"add_generation_prompt": True, **self.settings.template_options, "tokenize": False},
            )
        return text

    def _process(self, text: str, images: Sequence[Image]) -> Mapping[str, Any]:
        processor, opened = self._processor, list(map(_open_image, images))
        with explained("The target's processor refuses a prompt with images", "Check its chat template."):
            inputs: Mapping[str, Any] = processor(
                text=[text], images=[opened], add_special_tokens=not self._template, return_tensors="pt"
            )
        return inputs

    def _messages(self, conversation: Conversation, turn: int, answers: Sequence[Sequence[int]]) -> list[Message]:
        """Up to the one that is asked, with the target's earlier answers filled in."""
        written = (self.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers)
        messages = []
        for message in conversation.messages[: conversation.asked[turn] + 1]:
            messages.append(Message(message.role, next(written)) if message.text is None else message)
        if self.settings.system is None:
            return messages
        return [Message("system", self.settings.system), *(each for each in messages if each.role != "system")]

    def _check_fits(self, conversation: Conversation, tokens: Sequence[int]) -> None:
        new_tokens, vocab_size = self.settings.max_new_tokens, self.target.vocab_size
        room = (self.target.context_length or 1 << 20) - new_tokens
        if not 0 < len(tokens) <= room or max(tokens) >= vocab_size:
            raise EaglekitError(
                Code.BAD_OPTION,
                f"Prompt {conversation.index + 1} has {len(tokens)} tokens; beside {new_tokens} new ones, "
                f"the target's context takes 1 to {max(room, 0)}, with ids below {vocab_size}.",
                "Shorten the prompt or --max-new-tokens, or extend the context with --rope-scaling.",
            )

    def request(self, conversation: Conversation, turn: int, answers: Sequence[Sequence[int]]) -> Request:
        """`answers` holds the target's tokens for the earlier turns."""
        messages = self._messages(conversation, turn, answers)
        text = self._render(messages)
        images = [image for message in messages for image in message.images]
        inputs = partial(self._process, text, images) if images else None
        if inputs:
            tokens = inputs()["input_ids"][0].tolist()
        else:
            tokens = self.tokenizer(text, add_special_tokens=not self._template, verbose=False)["input_ids"]
        self._check_fits(conversation, tokens)
        return Request(conversation, turn, tuple(tokens), images=len(images), inputs=inputs)

    def answer_length(self, tokens: Sequence[int]) -> int | None:
        """How many of these output tokens an engine would emit, or None while the answer goes on."""
        limit = self.settings.max_new_tokens
        for count, token in enumerate(tokens[:limit], 1):
            if token in self.stops:
                return count
        return limit if len(tokens) >= limit else None

    def _pieces(self, output: Sequence[int]) -> tuple[str, ...]:
        """The text of each token. A character that is split over tokens goes to the one that completes it."""
        pieces = []
        shown = 0
        for count in range(1, min(len(output), _SAMPLE_TOKENS) + 1):
            text = self.tokenizer.decode(output[:count]).rstrip("\ufffd")
            pieces.append(text[shown:])
            shown = max(shown, len(text))
        return tuple(pieces)

    def answer(self, request: Request, output: Sequence[int]) -> Answer:
        conversation = request.conversation
        answer = Answer(
            conversation=conversation.index,
            turn=request.turn,
            category=conversation.category,
            images=request.images,
            prompt_tokens=len(request.tokens),
            output_tokens=len(output),
        )
        if conversation.index >= _SAMPLES or request.turn:
            return answer
        question = conversation.messages[conversation.asked[0]].text or ""
        return replace(answer, question=question[:_SAMPLE_CHARACTERS], pieces=self._pieces(output))
