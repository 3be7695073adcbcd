"""Turn conversations into the token ids that an engine would be given."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.formats.checkpoint import optional_object
from eaglekit.io.local import open_folder
from eaglekit.io.text import Json
from eaglekit.nn.grammar import Grammars
from eaglekit.nn.sampling import Sampler
from eaglekit.options import Prompts
from eaglekit.prompts.conversation import RAW, Conversation, Image, Message
from eaglekit.sampling import Sampling
from eaglekit.target.encode.chat import Chat, Written, unrendered
from eaglekit.target.encode.stops import answer_length
from eaglekit.target.encode.tokenizer import load_tokenizer, stop_tokens
from eaglekit.target.errors import explained
from eaglekit.trace.identity import Settings, read_template
from eaglekit.trace.records import Answer

_PAST_A_CUT = 8  # tokens of a logged answer that are kept beyond max_new_tokens, for its last round


@dataclass(frozen=True, slots=True)
class Request:
    conversation: Conversation
    turn: int
    tokens: tuple[int, ...]
    sampler: Sampler = field(default_factory=lambda: Sampler(Sampling(), (0, 0)))
    images: int = 0
    inputs: Callable[[], Mapping[str, Any]] | None = None  # with images: the processor's output, made when needed
    logged: tuple[int, ...] = ()  # the answer, and after a cut by max_new_tokens a few of the tokens that follow
    unrendered: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[int, int]:
        return self.conversation.index, self.turn

    @property
    def sampling(self) -> Sampling:
        return self.sampler.sampling


def _open_image(image: Image) -> Any:
    from PIL import Image as pillow
    from PIL import ImageOps

    name = "An image in the prompts" if isinstance(image, bytes) else image
    with explained(f"{name} cannot be read", "Use a common format, such as PNG or JPEG."):
        opened = pillow.open(io.BytesIO(image) if isinstance(image, bytes) else image)
        return ImageOps.exif_transpose(opened).convert("RGB")


class Encoder:
    def __init__(
        self, target: Target, folder: Path, *, config: Any, settings: Settings, prompts: Prompts, trusted: bool
    ) -> None:
        self.target = target
        self.folder = folder
        self.settings = settings
        self._prompts = prompts
        self._trusted = trusted
        self.tokenizer = load_tokenizer(target, folder, config=config, trusted=trusted)
        self.stops = stop_tokens(target, self.tokenizer)
        self._prepared: dict[tuple[int, int], Request | None] = {}
        self._grammars = Grammars(self.tokenizer, target.vocab_size)
        legacy = optional_object(open_folder(folder), "chat_template.json") or {}
        template = read_template(prompts.chat_template) if prompts.chat_template else None
        self._chat = Chat(self.tokenizer, template or legacy.get("chat_template"))

    @cached_property
    def _processor(self) -> Any:
        import transformers

        if not self.target.multimodal:
            message = f"The prompts hold images, but {self.target.name} takes text only."
            raise EaglekitError(Code.BAD_OPTION, message, "Use a multimodal target, or prompts without images.")
        with explained(f"transformers cannot load the processor of {self.target.name}", "It may need torchvision."):
            return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=self._trusted)

    def _is_templated(self, messages: Sequence[Message], options: Json) -> bool:
        return messages[0].role != RAW and self._chat.has_template(options)

    def _render(self, messages: Sequence[Message], options: Json) -> str:
        if self._is_templated(messages, options):
            return self._chat.render(messages, options)
        marker = self._processor.image_token if any(message.images for message in messages) else ""
        return "\n\n".join(marker * len(message.images) + (message.text or "") for message in messages)

    def _process(self, text: str, images: Sequence[Image], add_special_tokens: bool) -> Mapping[str, Any]:
        processor, opened = self._processor, list(map(_open_image, images))
        with explained("The target's processor refuses a prompt with images", "Check its chat template."):
            inputs: Mapping[str, Any] = processor(
                text=[text], images=[opened], add_special_tokens=add_special_tokens, return_tensors="pt"
            )
        return inputs

    def _tokens(self, text: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        return tuple(self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _messages(self, conversation: Conversation, turn: int, answers: Sequence[Sequence[int]]) -> list[Message]:
        """Up to the one that is asked, with the target's earlier answers filled in."""
        written = (self.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers)
        messages = []
        for message in conversation.messages[: conversation.asked[turn] + 1]:
            messages.append(Message(message.role, next(written)) if message.text is None else message)
        if self._prompts.system is None or messages[0].role == RAW:
            return messages
        others = [each for each in messages if each.role not in ("system", "developer")]
        return [Message("system", self._prompts.system), *others]

    def _prompt(self, conversation: Conversation, turn: int, messages: Sequence[Message], options: Json) -> Request:
        if messages[0].token_ids:
            return Request(conversation, turn, messages[0].token_ids)
        text = self._render(messages, options)
        add_special_tokens = bool(options.get("add_special_tokens", not self._is_templated(messages, options)))
        images = [image for message in messages for image in message.images]
        inputs = partial(self._process, text, images, add_special_tokens) if images else None
        if inputs:
            tokens = tuple(inputs()["input_ids"][0].tolist())
        else:
            tokens = self._tokens(text, add_special_tokens=add_special_tokens)
        left_out = unrendered(messages, options, text)
        return Request(conversation, turn, tokens, images=len(images), inputs=inputs, unrendered=left_out)

    @cached_property
    def _closing(self) -> str:
        """What the template puts after an answer."""
        if not self._chat.has_template({}):
            return ""
        return self._chat.written([Message("user", "a")], Message("assistant", "@"), {}).text.rpartition("@")[2]

    def _first_stop(self, tokens: Sequence[int]) -> int | None:
        return next((token for token in tokens if token in self.stops), None)

    @cached_property
    def _usual_stop(self) -> int | None:
        """The template's, or else the tokenizer's."""
        stop = self._first_stop(self._tokens(self._closing, add_special_tokens=False))
        return self.tokenizer.eos_token_id if stop is None else stop

    def _answer_tokens(self, text: str, *, is_cut_off: bool) -> tuple[int, ...]:
        """They end with the stop token that ended the answer: its own, or else the usual one."""
        tokens = self._tokens(text.removesuffix(self._closing), add_special_tokens=False)
        stop = self._first_stop(tokens)
        if stop is None:
            stop = self._usual_stop
        else:
            tokens = tokens[: tokens.index(stop)]
        return tokens if stop is None or (is_cut_off and tokens) else (*tokens, stop)

    def _with_logged_answer(self, request: Request, messages: Sequence[Message], options: Json) -> Request:
        answer = request.conversation.messages[request.conversation.asked[request.turn] + 1]
        tokens = answer.token_ids
        left_out: tuple[str, ...] = ()
        if not tokens:
            if self._is_templated(messages, options) and not options.get("continue_final_message"):
                written = self._chat.written(messages, answer, options)
            else:
                written = Written.plainly(answer)
            # A server leaves a stop string out of its answer, so no stop token need have come.
            is_cut_off = answer.is_cut_off or bool(request.conversation.sampling.get("stop"))
            tokens, left_out = self._answer_tokens(written.text, is_cut_off=is_cut_off), written.left_out
        if limit := self.settings.max_new_tokens:
            tokens = tokens[: limit + _PAST_A_CUT]
        return replace(request, logged=tokens, unrendered=tuple(dict.fromkeys(request.unrendered + left_out)))

    def _sampler(self, request: Request) -> Sampler:
        conversation, vocab_size = request.conversation, self.target.vocab_size
        sampling = self.settings.sampling_with(conversation.sampling)
        if max((*sampling.stop_token_ids, *dict(sampling.logit_bias)), default=0) >= vocab_size:
            message = f"Prompt {conversation.place + 1} biases or stops at an id that is not below {vocab_size}."
            raise EaglekitError(Code.BAD_OPTION, message, "Check that the prompts were made for this target.")
        ending = self.stops.union(sampling.stop_token_ids)
        grammar = sampling.grammar and self._grammars.start(sampling.grammar, ending, prompt=conversation.place)
        if grammar and grammar.valid_length(request.logged) < len(request.logged):
            grammar = None  # the log holds a tool call in the template's form, or the server did not constrain it
        return Sampler(
            sampling,
            request.key,
            stops=frozenset(sampling.stop_token_ids) if sampling.ignore_eos else ending,
            prompt_vocabulary=np.unique(np.array(request.tokens if sampling.has_penalties else (), np.int64)),
            grammar=grammar,
        )

    def _fits(self, request: Request) -> bool:
        """Raises instead of saying no, unless long prompts are to be skipped."""
        number, vocab_size = request.conversation.place + 1, self.target.vocab_size
        tokens = (*request.tokens, *request.logged)
        if not request.tokens or max(tokens) >= vocab_size or (self.settings.is_logged and not request.logged):
            message = f"Prompt {number} or its answer has no tokens, or an id that is not below {vocab_size}."
            raise EaglekitError(Code.BAD_OPTION, message, "Check that the prompts were made for this target.")
        new_tokens = len(request.logged) or request.sampling.max_new_tokens
        room = (self.target.context_length or 1 << 20) - new_tokens
        if len(request.tokens) > room and not self.settings.skip_long_prompts:
            raise EaglekitError(
                Code.BAD_OPTION,
                f"Prompt {number} has {len(request.tokens)} tokens; beside {new_tokens} new ones, "
                f"the target's context takes 1 to {max(room, 0)}.",
                "Pass --skip-long-prompts to leave out and count such prompts. "
                "Or lower --max-new-tokens, or extend the context with --rope-scaling.",
            )
        return len(request.tokens) <= room

    def request(self, conversation: Conversation, turn: int, answers: Sequence[Sequence[int]]) -> Request | None:
        """`answers` holds the target's tokens for the earlier turns. None for a prompt that is skipped."""
        if (conversation.index, turn) in self._prepared:
            return self._prepared.pop((conversation.index, turn))
        messages = self._messages(conversation, turn, answers)
        options = conversation.template_options | self._prompts.template_options
        request = self._prompt(conversation, turn, messages, options)
        if conversation.is_logged:
            request = self._with_logged_answer(request, messages, options)
        request = replace(request, sampler=self._sampler(request))
        return request if self._fits(request) else None

    def prepare(self, conversation: Conversation, turn: int) -> Request | None:
        """`request`, for one that needs no earlier answer. The next call of that gets it without tokenizing again."""
        request = self._prepared[conversation.index, turn] = self.request(conversation, turn, ())
        return request

    def most_new_tokens(self, conversations: Sequence[Conversation]) -> int:
        usual = self.settings.max_new_tokens
        return int(max((each.sampling.get("max_new_tokens", usual) for each in conversations), default=usual))

    def answer_length(self, request: Request, output: Sequence[int], *, checked: int = 0) -> int | None:
        """See `stops.answer_length`."""
        if self.settings.is_logged:  # its server may have been told to ignore stop tokens
            return min(len(output), self.settings.max_new_tokens or len(output))
        return answer_length(self.tokenizer, request.sampler, output, checked=checked)

    def answer(self, request: Request, output: Sequence[int], beyond: Sequence[int] = ()) -> Answer:
        """`beyond` holds the tokens that were generated past its end."""
        grammar, whole = request.sampler.grammar, [*output, *beyond]
        valid = grammar.valid_length(whole) if grammar else len(whole)
        conversation = request.conversation
        return Answer(
            conversation=conversation.index,
            turn=request.turn,
            category=conversation.category,
            images=request.images,
            prompt_tokens=len(request.tokens),
            output_tokens=len(output),
            unused_fields=conversation.unused_fields,
            unrendered=request.unrendered,
            escapes_options=conversation.messages[0].role == RAW and self.settings.shapes_prompts,
            grammar_tokens=max(valid, len(output)) if valid < len(whole) else None,
        )
