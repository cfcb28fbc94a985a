"""Pieces of OpenAI's response JSON that the HTTP server and the Triton model both send."""

from collections.abc import Iterable
from typing import Any

from mbuild_runtime.protocol.results import Result, ToolCall, ToolCallDelta
from mbuild_runtime.tokenizer.interface import Tokenizer

Json = dict[str, Any]


def finish_reason(result: Result) -> str:
    called = result.tool_calls and result.finish_reason == "stop"
    return "tool_calls" if called else result.finish_reason


def tool_calls(calls: Iterable[ToolCall]) -> list[Json]:
    return [_call(call) for call in calls]


def tool_call_deltas(deltas: Iterable[ToolCallDelta], *, named: bool = False) -> list[Json]:
    """With `named`, a call's later deltas have an empty name, which Mistral's SDK requires."""
    name = {"name": ""} if named else {}
    entries = []
    for delta in deltas:
        entry = _call(delta) if delta.id else {"function": name | {"arguments": delta.arguments}}
        entries.append({"index": delta.index} | entry)
    return entries


def token_text(tokenizer: Tokenizer | None, token: int) -> str:
    """Returns a different string for each token, because text completions use it as a key."""
    data = tokenizer.token_bytes(token) if tokenizer else b""
    return data.decode(errors="backslashreplace") or f"token_id:{token}"


def prompt_text(tokenizer: Tokenizer | None, tokens: Iterable[int], *, controls: bool) -> str:
    """Decodes a prompt. With `controls`, the text has the names of its control tokens."""
    if tokenizer is None:
        return ""
    pieces = (
        tokenizer.token_bytes(token)
        or (tokenizer.control_text(token).encode() if controls else b"")
        for token in tokens
    )
    return b"".join(pieces).decode(errors="replace")


def finite(logprob: float) -> float:
    """Clamps a log-probability to OpenAI's minimum, because JSON has no infinity."""
    return max(logprob, -9999.0)


def _call(call: ToolCall | ToolCallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
