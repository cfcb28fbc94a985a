"""Sorts a reply's tokens into text, reasoning and tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mbuild_runtime.chat.call_parser import CallParser
from mbuild_runtime.chat.detokenizer import Detokenizer
from mbuild_runtime.protocol.results import ToolCall, ToolCallDelta
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat


@dataclass(frozen=True)
class OutputFormat:
    """How a chat's reply is read. A plain completion has none."""

    tokens: ToolCallFormat
    names: Mapping[str, str]
    """The client's name for each tool that the model may call, by the name that it was shown."""
    thinking: bool
    """The prompt ends inside [THINK]."""


@dataclass
class ParsedDelta:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class OutputParser:
    """Stop strings apply to the text alone, so they never cut a call short."""

    def __init__(self, stops: Sequence[str], output_format: OutputFormat | None) -> None:
        self._format = output_format
        self._text, self._reasoning = Detokenizer(stops), Detokenizer(())
        self._thinking = output_format is not None and output_format.thinking
        self._calls: CallParser | None = None
        self._pieces: list[ParsedDelta] = []

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    @property
    def inside_a_call(self) -> bool:
        return self._calls is not None and not self._calls.complete

    def add(self, token: int, data: bytes, *, last: bool) -> ParsedDelta:
        if form := self._format:
            if token in (form.tokens.think, form.tokens.end_think):
                self._thinking = token == form.tokens.think
            elif token == form.tokens.calls and form.names and not self._calls:
                self._calls, last = CallParser(form.tokens, form.names), True  # no text follows
        piece = ParsedDelta(calls=self._calls.add(token, data) if self._calls else [])
        text = b"" if self._calls else data
        if last or (text and self._thinking):
            piece.reasoning = self._reasoning.add(text if self._thinking else b"", last=last)
        if last or (text and not self._thinking):
            piece.text = self._text.add(b"" if self._thinking else text, last=last)
        self._pieces.append(piece)
        return piece

    def whole(self) -> tuple[str, str, list[ToolCall]]:
        """The text, the reasoning and the calls: the sum of the pieces."""
        deltas: dict[int, list[ToolCallDelta]] = {}
        for delta in (delta for piece in self._pieces for delta in piece.calls):
            deltas.setdefault(delta.index, []).append(delta)
        calls = [
            ToolCall(id=first.id, name=first.name, arguments="".join(d.arguments for d in rest))
            for first, *rest in deltas.values()
        ]
        text = "".join(piece.text for piece in self._pieces)
        return text, "".join(piece.reasoning for piece in self._pieces), calls
