"""What all tokenizers share: control tokens, and the choice of how a conversation is encoded."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mbuild_runtime.errors import InputError
from mbuild_runtime.images.placement import ImageTokens
from mbuild_runtime.protocol.messages import Message
from mbuild_runtime.protocol.prompt_options import DEFAULT_OPTIONS, PromptOptions
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.call_tags import CLOSING, OPENING, CallTags
from mbuild_runtime.tokenizer.control_tokens import ControlTokens, Pieces
from mbuild_runtime.tokenizer.reasoning_effort import efforts_of_template
from mbuild_runtime.tokenizer.tag_escaper import Spelled, TagEscaper
from mbuild_runtime.tokenizer.template import ChatTemplate
from mbuild_runtime.tokenizer.template_prompt import TemplatePrompts
from mbuild_runtime.tokenizer.tool_call_format import choose_call_format, suits_mistrals_format
from mbuild_runtime.tokenizer.tool_prompt import with_calls_as_text, with_tools_as_text
from mbuild_runtime.utils.cancellation import raise_if_cancelled

if TYPE_CHECKING:
    from mbuild_runtime.tokenizer.mistral_prompt import MistralPrompts

_IMAGE_NAMES = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")


@dataclass(frozen=True)
class MistralFile:
    """A tokenizer file that mistral-common reads, and the version of its prompts."""

    path: Path
    version: int
    reasoning_efforts: tuple[str, ...] | None = None


class BaseTokenizer(ABC):
    """Implements `Tokenizer` over a subclass's vocabulary.

    A chat template encodes conversations if there is one, and mistral-common does otherwise.
    """

    adds_leading_space = False

    def __init__(
        self,
        controls: ControlTokens,
        size: int,
        start: int | None,
        mistral: MistralFile | None,
        template: ChatTemplate | None,
    ) -> None:
        self.controls = controls
        self._size, self._start, self._mistral, self._template = size, start, mistral, template
        self.has_chat = bool(template or mistral)
        images = [controls.ids[name] for name in _IMAGE_NAMES if name in controls.ids]
        self.image_tokens = ImageTokens(*images) if len(images) == len(_IMAGE_NAMES) else None
        source = template.for_tools.source if template else ""
        version = mistral.version if mistral else None
        self.call_format = choose_call_format(controls.ids, version, source)
        self.can_think = self.call_format is not None and self.call_format.think is not None
        self.reasoning_efforts = mistral.reasoning_efforts if mistral else None
        if template:
            self.reasoning_efforts = efforts_of_template(template.source)
        self.call_tags: CallTags | None = None
        if not self.call_format or (template and not suits_mistrals_format(source)):
            self.call_tags = CallTags(
                opening=self._added_token(OPENING),
                opening_control=controls.ids.get(OPENING),
                closing_control=controls.ids.get(CLOSING),
                declared=OPENING in source,
            )
        self._tag_escaper = TagEscaper()
        self.has_fim = mistral is not None and {"[PREFIX]", "[SUFFIX]"} <= controls.ids.keys()

    @abstractmethod
    def token_bytes(self, token: int) -> bytes: ...

    @abstractmethod
    def _encode_text(self, text: str) -> list[int]:
        """Encodes text from the middle of a prompt, with no control token and no added space."""

    def _added_token(self, name: str) -> int | None:
        return self.controls.ids.get(name)

    def _encode_pieces(self, pieces: Pieces) -> list[int]:
        """Encodes the output of a chat template."""
        return [
            token
            for piece in pieces
            for token in (self._encode_text(piece) if isinstance(piece, str) else [piece])
        ]

    def _encode_raw(self, text: str) -> list[int]:
        return self._encode_pieces(self.controls.split(text))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens = self._encode_raw(text)
        if add_special_tokens and self._start is not None and tokens[:1] != [self._start]:
            return [self._start, *tokens]
        return tokens

    def encode_literal(self, text: str) -> list[int]:
        tokens = self._encode_text(text)
        if b"".join(map(self.token_bytes, tokens)) == text.encode():
            return tokens
        # The tokenizer added a leading space or normalized the text, so use one token per byte.
        return self.spell(text)

    def spell(self, text: str) -> list[int]:
        return [self._byte_tokens[byte] for byte in text.encode() if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        spelled = ((self.token_bytes(token), token) for token in range(self._size))
        return {data[0]: token for data, token in spelled if len(data) == 1}

    def token_name(self, token: int) -> str:
        return self.control_text(token) or self.token_bytes(token).decode(errors="replace")

    def control_text(self, token: int) -> str:
        return self.controls.names.get(token, "")

    def encode_chat(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions = DEFAULT_OPTIONS,
    ) -> list[int]:
        if not self.has_chat:
            raise InputError("this model has no chat template, so it takes only plain prompts")
        try:
            if self.call_tags and (tools or any(message.calls for message in messages)):
                escaper = self._tag_escaper
                messages, tools = (
                    list(map(escaper.message, messages)),
                    list(map(escaper.tool, tools)),
                )
                variables = escaper.value(options.chat_template_kwargs)
                options = replace(options, chat_template_kwargs=variables)
            return self._encode_chat(messages, tools, names, options)
        except RecursionError:
            raise InputError("a value in the conversation is nested too deeply") from None

    def _encode_chat(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions,
    ) -> list[int]:
        if prompts := self._tool_template_prompts if tools else self._template_prompts:
            start = self.encode("") if options.add_special_tokens else []
            return start[:1] + self._encode_escaped(prompts.render(messages, tools, names, options))
        assert self._mistral_prompts is not None
        if self.call_tags:  # Mistral's first version has no tools
            messages = with_calls_as_text(messages, names, options.reply_form, as_list=True)
            if tools:
                messages, tools = with_tools_as_text(messages, tools, names, has_system=True), []
        return self._mistral_prompts.encode_chat(messages, tools, names, options)

    def _encode_escaped(self, pieces: Pieces) -> list[int]:
        """Encodes a prompt in which `TagEscaper` may have hidden a client's tags."""
        restored: Pieces = []
        for piece in pieces:
            restored += self._tag_escaper.split(piece) if isinstance(piece, str) else [piece]
        tokens: list[int] = []
        for is_tag, group in itertools.groupby(restored, lambda piece: isinstance(piece, Spelled)):
            raise_if_cancelled()
            run = list(group)
            if is_tag:
                tokens += self.spell("".join(map(str, run)))
            else:
                tokens += self._encode_rest(run) if tokens else self._encode_pieces(run)
        return tokens

    def _encode_rest(self, pieces: Pieces) -> list[int]:
        """Encodes the rest of a text. The space that starts a text goes with a dropped newline."""
        if self.adds_leading_space and isinstance(pieces[0], str):
            newline = self._encode_pieces(["\n"])
            tokens = self._encode_pieces([f"\n{pieces[0]}", *pieces[1:]])
            if tokens[: len(newline)] == newline:
                return tokens[len(newline) :]
        return self._encode_pieces(pieces)

    def encode_fim(self, prefix: str, suffix: str) -> list[int]:
        assert self._mistral_prompts is not None
        return self._mistral_prompts.encode_fim(prefix, suffix)

    def warm_up(self) -> None:
        self.encode("a")
        if self.has_chat and not self._template:
            self.encode_chat([Message("user", ["a"])], [], {})

    @cached_property
    def _template_prompts(self) -> TemplatePrompts | None:
        if self._template is None:
            return None
        return TemplatePrompts(self._template, self.controls, tagged=bool(self.call_tags))

    @cached_property
    def _tool_template_prompts(self) -> TemplatePrompts | None:
        if self._template is None or self._template.for_tools is self._template:
            return self._template_prompts
        return TemplatePrompts(self._template.for_tools, self.controls, tagged=bool(self.call_tags))

    @cached_property
    def _mistral_prompts(self) -> "MistralPrompts | None":
        # Imported on demand: mistral-common is slow to import, and only conversations need it.
        from mbuild_runtime.tokenizer.mistral_prompt import MistralPrompts

        if self._mistral is None:
            return None
        return MistralPrompts(
            self._mistral.path,
            self._mistral.version,
            has_thinking=self.can_think,
            image_token=self.image_tokens.cell if self.image_tokens else None,
            tag_mark=self._tag_escaper.mark,
            encode_escaped=lambda text: self._encode_escaped([text]),
        )
