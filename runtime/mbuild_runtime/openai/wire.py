"""Parts of a reply in OpenAI's JSON, for the HTTP server and the Triton model alike."""

from collections.abc import Iterable
from typing import Any

from mbuild_runtime.protocol.results import Result, ToolCall, ToolCallDelta
from mbuild_runtime.tokenizer.interface import Tokenizer

Json = dict[str, Any]


def finish_reason(result: Result) -> str:
    called = result.tool_calls and result.finish_reason == "stop"
    return "tool_calls" if called else result.finish_reason


def whole_calls(calls: Iterable[ToolCall]) -> list[Json]:
    return [_call(call) for call in calls]


def call_deltas(deltas: Iterable[ToolCallDelta], *, always_named: bool = False) -> list[Json]:
    """`always_named` gives later deltas an empty name, without which Mistral's SDK raises."""
    name = {"name": ""} if always_named else {}
    return [
        {"index": d.index} | (_call(d) if d.id else {"function": name | {"arguments": d.arguments}})
        for d in deltas
    ]


def token_text(tokenizer: Tokenizer | None, token: int) -> str:
    """Different tokens stay different, since some replies use this as a key."""
    data = tokenizer.token_bytes(token) if tokenizer else b""
    return data.decode(errors="backslashreplace") or f"token_id:{token}"


def finite(logprob: float) -> float:
    """JSON has no infinity. This floor is OpenAI's."""
    return max(logprob, -9999.0)


def _call(call: ToolCall | ToolCallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
