"""The control tokens with which a tokenizer version writes tool calls and reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCallFormat:
    """The ids of a reply's control tokens. An id is None if this version lacks the token."""

    calls: int
    arguments: int | None
    """The id of [ARGS]. Without it, as in v3 and v7, the calls are one JSON list."""
    call_id: int | None
    think: int | None
    end_think: int | None
