"""Splits a reply into blocks of reasoning, text and tool calls, whole or as it is streamed."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import msgspec

from mbuild_runtime.engine.job import Job
from mbuild_runtime.openai.json_pieces import encode, json_chunks
from mbuild_runtime.protocol.results import Delta, Result, ToolCall, ToolCallDelta
from mbuild_runtime.server.dialect import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    id: str
    name: str = ""
    """In a call, the tool's name."""
    pieces: list[str] = field(default_factory=list)
    """The text so far. In a call, that is the JSON of its arguments."""
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """A `ResponseBuilder` for one job. A subclass writes the JSON of its blocks."""

    is_large = False

    def __init__(
        self, job: Job, stream: bool, spelling: Callable[[str | None], str | None]
    ) -> None:
        self.jobs, self.stream, self.spelling = [job], stream, spelling
        self._blocks: list[Block] = []

    @abstractmethod
    def _start_events(self, block: Block) -> list[Json]:
        """Returns the events that open a block, which is still empty."""

    @abstractmethod
    def _piece_events(self, block: Block, piece: str) -> list[Json]:
        """Returns the events for more of a block's text. There is at most one."""

    @abstractmethod
    def _end_events(self, block: Block) -> list[Json]:
        """Returns the events that close a block."""

    def events(self, index: int, delta: Delta) -> list[Json]:
        events: list[Json] = []
        if delta.reasoning_content:
            events += self._extend("reasoning", delta.reasoning_content)
        if delta.text:
            events += self._extend("text", delta.text)
        for call in delta.tool_calls:
            if call.id:
                events += self._next_block("call", call)
            if call.arguments:
                events += self._extend("call", call.arguments)
        return events

    def _close_blocks(self, result: Result) -> list[Json]:
        """Returns the events that end a stream's last block."""
        events = self._next_block("text") if self._needs_empty_text(result) else []
        self._mark_cut_off(result)
        return events + self._end_events(self._blocks[-1])

    def _fill_blocks(self, result: Result) -> None:
        """Makes the blocks of a reply that is not streamed."""
        if result.reasoning_content:
            self._add_block("reasoning").pieces.append(result.reasoning_content)
        if result.text or (not result.tool_calls and self._needs_empty_text(result)):
            self._add_block("text").pieces.append(result.text)
        for call in result.tool_calls:
            self._add_block("call", call).pieces.append(call.arguments)
        self._mark_cut_off(result)

    def _needs_empty_text(self, result: Result) -> bool:
        """Clients expect a block in every reply, and text or a call in one that has finished."""
        only_reasoning = all(block.kind == "reasoning" for block in self._blocks)
        return not self._blocks or (only_reasoning and result.finish_reason == "stop")

    def _mark_cut_off(self, result: Result) -> None:
        last = self._blocks[-1]
        if result.finish_reason == "length":
            last.is_cut_off = last.kind != "call" or not _is_json(last.text)

    def _extend(self, kind: Kind, piece: str) -> list[Json]:
        events = [] if self._blocks and self._blocks[-1].kind == kind else self._next_block(kind)
        block = self._blocks[-1]
        block.pieces.append(piece)
        return events + self._piece_events(block, piece)

    def _next_block(self, kind: Kind, call: ToolCallDelta | None = None) -> list[Json]:
        events = self._end_events(self._blocks[-1]) if self._blocks else []
        return events + self._start_events(self._add_block(kind, call))

    def _add_block(self, kind: Kind, call: ToolCall | ToolCallDelta | None = None) -> Block:
        block_id, name = (call.id, call.name) if call else (new_id(), "")
        self._blocks.append(Block(kind, len(self._blocks), block_id, name))
        return self._blocks[-1]


def new_id() -> str:
    return secrets.token_hex(12)


def thinking_flags(job: Job, tokens: Iterable[int]) -> Iterator[bool]:
    """Yields whether each of a reply's tokens is reasoning, or a marker of it."""
    output = job.output_format
    ids = output.tokens if output else None
    markers = (ids.think, ids.end_think) if ids else (None, None)
    thinking = output is not None and output.thinking
    for token in tokens:
        if token in markers:
            thinking = token == markers[0]
        yield thinking or token in markers


def reasoning_tokens(job: Job, result: Result) -> int:
    return sum(thinking_flags(job, result.token_ids)) if result.reasoning_content else 0


def frame(event: Json) -> Iterable[bytes]:
    """Encodes a server-sent event under the name of its type."""
    head = f"event: {event['type']}\ndata: "
    if "delta" in event:
        return (f"{head}{encode(event)}\n\n".encode(),)
    return chain((head.encode(),), json_chunks(event), (b"\n\n",))


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
