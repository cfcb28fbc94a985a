"""Builds a reply of the Messages API, whole or as a stream of typed events."""

from collections.abc import Callable, Iterator

from mbuild_runtime.engine.job import Job
from mbuild_runtime.openai.json_pieces import encode
from mbuild_runtime.protocol.results import Result
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.blocks import reasoning
from mbuild_runtime.server.blocks.reply import Block, BlockReply, new_id, reasoning_tokens
from mbuild_runtime.server.dialect import Json
from mbuild_runtime.server.messages.errors import error_body
from mbuild_runtime.server.messages.request import MessagesRequest

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
"""The type of each kind of block's deltas, and the key of their text."""


class MessagesReply(BlockReply):
    def __init__(
        self,
        request: MessagesRequest,
        job: Job,
        model: str,
        spelling: Callable[[str | None], str | None],
    ) -> None:
        super().__init__(job, request.stream, spelling)
        self._hides_thinking = request.hides_thinking
        self._header = {"id": f"msg_{new_id()}", "type": "message", "role": "assistant"}
        self._header["model"] = model

    def encode_response(self, results: list[Result]) -> Iterator[bytes]:
        [result] = results
        self._fill_blocks(result)
        fields = self._header | self._stop(result) | {"usage": self._usage(result)}
        yield f'{encode(fields)[:-1]},"content":['.encode()
        for block in self._blocks:
            yield f"{',' if block.index else ''}{self._encode_block(block)}".encode()
        yield b"]}"

    def first_events(self) -> list[Json]:
        # The prefix cache has not been searched yet. The last usage replaces this one.
        usage = _input_usage(len(self.jobs[0].prompt), 0) | {"output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._header | empty}]

    def final_events(self, results: list[Result]) -> list[Json]:
        [result] = results
        last = {"type": "message_delta", "delta": self._stop(result), "usage": self._usage(result)}
        return [*self._close_blocks(result), last, {"type": "message_stop"}]

    def error_events(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def _start_events(self, block: Block) -> list[Json]:
        content = self._content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _piece_events(self, block: Block, piece: str) -> list[Json]:
        if block.kind == "reasoning" and self._hides_thinking:
            return []
        kind, key = _DELTAS[block.kind]
        return [_delta_event(block, {"type": kind, key: piece})]

    def _end_events(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = {"type": "signature_delta", "signature": self._signature(block)}
        return [_delta_event(block, signature), stop]

    def _content(self, block: Block) -> Json:
        """Returns a block's JSON. A call's input is left empty."""
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": {}}
        text = "" if self._hides_thinking else block.text
        signature = self._signature(block) if block.pieces else ""
        return {"type": "thinking", "thinking": text, "signature": signature}

    def _encode_block(self, block: Block) -> str:
        text = encode(self._content(block))
        if block.kind != "call" or block.is_cut_off:
            return text
        # The arguments are JSON already. Parsing them would round their numbers.
        return text.removesuffix("{}}") + block.text + "}"

    def _signature(self, block: Block) -> str:
        """Hidden thinking travels in its signature, so that the next turn's prompt has it."""
        return reasoning.pack(block.text if self._hides_thinking else "")

    def _stop(self, result: Result) -> Json:
        sequence = result.stop_reason if isinstance(result.stop_reason, str) else None
        if result.finish_reason == "length":
            asked = self.jobs[0].params.max_tokens
            is_full = len(result.token_ids) == self.jobs[0].max_tokens != asked
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif result.tool_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if sequence else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": sequence if reason == "stop_sequence" else None,
        }

    def _usage(self, result: Result) -> Json:
        return _input_usage(len(result.prompt_token_ids), result.cached_tokens) | {
            "output_tokens": len(result.token_ids),
            "output_tokens_details": {"thinking_tokens": reasoning_tokens(self.jobs[0], result)},
        }


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input_usage(prompt: int, cached: int) -> Json:
    """Anthropic's three counts add up to the prompt, where OpenAI's first includes the others."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
    }
