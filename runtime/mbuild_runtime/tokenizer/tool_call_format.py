"""The control tokens with which a tokenizer version writes tool calls and reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCallFormat:
    """The control tokens of a reply. None is one that this version lacks."""

    calls: int
    arguments: int | None
    """Without it, as in v3 and v7, the calls are one JSON list."""
    call_id: int | None
    think: int | None
    end_think: int | None
