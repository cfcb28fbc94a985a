"""Splits a reply's tokens into text, reasoning and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mbuild_runtime.chat.call_parser import CallParser
from mbuild_runtime.chat.detokenizer import Detokenizer
from mbuild_runtime.protocol.results import ToolCall, ToolCallDelta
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
        if self._format and self._format.tokens:
            markers, names = self._format.tokens, self._format.names
            if token in (markers.think, markers.end_think):
                self._thinking = token == markers.think
            elif token == markers.calls and names and not self._calls:
                self._calls = CallParser(markers, names)
                last = True  # no text follows the calls, so release any that was held back
        piece = ParsedDelta(calls=self._calls.add(token, data) if self._calls else [])
        text = b"" if self._calls else data
        if last or (text and self._thinking):
            piece.reasoning = self._reasoning.add(text if self._thinking else b"", last=last)
        if last or (text and not self._thinking):
            piece.text = self._text.add(b"" if self._thinking else text, last=last)
        self._pieces.append(piece)
        return piece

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
