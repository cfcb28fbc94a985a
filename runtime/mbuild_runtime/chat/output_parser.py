"""Splits a reply's tokens into text, reasoning and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mbuild_runtime.chat.call_parser import CallParser
from mbuild_runtime.chat.detokenizer import Detokenizer
from mbuild_runtime.protocol.results import ToolCall, ToolCallDelta
from mbuild_runtime.tokenizer.call_tags import CallTags, TagScanner
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat


@dataclass(frozen=True)
class OutputFormat:
    """The settings for parsing a chat's reply. A plain completion has none."""

    tokens: ToolCallFormat | None
    names: Mapping[str, str]
    """Maps the name that the model sees to the client's name, for each tool that it may call."""
    thinking: bool
    """Whether the prompt ends inside a [THINK] block."""
    leading_space: bool = False
    """Whether a space at the start of the reply is the tokenizer's own, and so is dropped."""
    tags: CallTags | None = None
    """Set if the reply may make calls in <tool_call> tags."""
    free_text: bool = True
    """Whether the reply's text is unconstrained. In structured output, a tag is only text."""


@dataclass
class ParsedDelta:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class OutputParser:
    """Parses one reply. Stop strings apply only to its text, so they never cut a call short."""

    def __init__(self, text: Detokenizer, output_format: OutputFormat | None) -> None:
        self._format = output_format
        self._text, self._reasoning = text, Detokenizer(())
        self._thinking = output_format is not None and output_format.thinking
        self._leading_space = output_format is not None and output_format.leading_space
        self._calls: CallParser | None = None
        self._scanner: TagScanner | None = None
        if output_format and output_format.tags:
            self._scanner = TagScanner(output_format.tags, after_text=output_format.free_text)
        self._pieces: list[ParsedDelta] = []

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    @property
    def inside_a_call(self) -> bool:
        return self._calls is not None and not self._calls.complete

    def add(self, token: int, data: bytes, *, last: bool) -> ParsedDelta:
        if data and self._leading_space:
            data, self._leading_space = data.removeprefix(b" "), False
        markers = self._format.tokens if self._format else None
        if markers and token in (markers.think, markers.end_think):
            self._thinking = token == markers.think
        text, of_calls = (b"", data) if self._calls else (data, b"")
        if self._format and not self._calls:
            text, of_calls, self._calls = self._find_calls(self._format, token, data, last)
            last |= bool(self._calls)  # no text follows the calls, so release any that is held back
        piece = ParsedDelta()
        if last or (text and self._thinking):
            piece.reasoning = self._reasoning.add(text if self._thinking else b"", last=last)
        if last or (text and not self._thinking):
            piece.text = self._text.add(b"" if self._thinking else text, last=last)
        if self.stopped:  # a stop string came before the tag
            self._calls = None
        elif self._calls:
            piece.calls = self._calls.add(token, of_calls)
        self._pieces.append(piece)
        return piece

    def _find_calls(
        self, output: OutputFormat, token: int, data: bytes, last: bool
    ) -> tuple[bytes, bytes, CallParser | None]:
        """Splits a token's bytes into text and the start of the calls, which get a parser."""
        if self._scanner:
            text, start = self._scanner.add(token, data, last=last)
            return text, start, CallParser(None, output.names) if start else None
        if output.tokens and output.names and token == output.tokens.calls:
            return b"", data, CallParser(output.tokens, output.names)
        return data, b"", None

    def whole(self) -> tuple[str, str, list[ToolCall]]:
        """Returns the text, the reasoning and the tool calls of the whole reply."""
        deltas: dict[int, list[ToolCallDelta]] = {}
        for delta in (delta for piece in self._pieces for delta in piece.calls):
            deltas.setdefault(delta.index, []).append(delta)
        calls = [
            ToolCall(id=first.id, name=first.name, arguments="".join(d.arguments for d in rest))
            for first, *rest in deltas.values()
        ]
        text = "".join(piece.text for piece in self._pieces)
        return text, "".join(piece.reasoning for piece in self._pieces), calls
