"""Builds a response of the Responses API, whole or as a stream of typed events."""

import time
from collections.abc import Callable, Iterator
from itertools import count

from mbuild_runtime.engine.job import Job
from mbuild_runtime.openai.json_pieces import encode, json_chunks
from mbuild_runtime.protocol.results import Delta, Result
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.blocks import reasoning
from mbuild_runtime.server.blocks.reply import Block, BlockReply, new_id, reasoning_tokens
from mbuild_runtime.server.dialect import Json
from mbuild_runtime.server.openai_dialect import error_body
from mbuild_runtime.server.responses.logprobs import TextLogprobs
from mbuild_runtime.server.responses.request import ResponsesRequest
from mbuild_runtime.server.responses.tools import custom_input
from mbuild_runtime.tokenizer.interface import Tokenizer

_LARGE_SETTINGS_BYTES = 2**16
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponsesReply(BlockReply):
    """Each block is an output item. Its JSON uses tuples, which may hold iterators."""

    def __init__(
        self,
        request: ResponsesRequest,
        job: Job,
        tokenizer: Tokenizer,
        model: str,
        spelling: Callable[[str | None], str | None],
    ) -> None:
        super().__init__(job, request.stream, spelling)
        self._tools, self._packs_reasoning = request.client_tools, request.packs_reasoning
        self._logprobs = TextLogprobs(job, tokenizer)
        self._sequence = count()
        self._header: Json = {
            "id": f"resp_{new_id()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": job.params.temperature,
            "top_p": job.params.top_p,
            "background": False,
            "previous_response_id": None,
            **request.settings,
        }
        has_large_settings = len(encode(request.settings)) > _LARGE_SETTINGS_BYTES
        self.is_large = has_large_settings or job.params.logprobs is not None

    def encode_response(self, results: list[Result]) -> Iterator[bytes]:
        [result] = results
        self._fill_blocks(result)
        for block in self._blocks:
            if block.kind == "text":
                self._logprobs.add_result(block.index, result)
        return json_chunks(self._finished(result))

    def first_events(self) -> list[Json]:
        return [
            self._event(kind, response=self._response("in_progress"))
            for kind in ("response.created", "response.in_progress")
        ]

    def events(self, index: int, delta: Delta) -> list[Json]:
        if delta.logprobs:
            self._logprobs.hold(delta)
        return super().events(index, delta)

    def final_events(self, results: list[Result]) -> list[Json]:
        events, response = self._close_blocks(results[0]), self._finished(results[0])
        return [*events, self._event(f"response.{response['status']}", response=response)]

    def error_events(self, error: ApiError) -> list[Json]:
        if self._blocks:
            self._blocks[-1].is_cut_off = True
        code = _FAILURE_CODES.get(error.status, "server_error")
        # OpenAI's SDKs raise only for an event that has the body of an error response.
        details = {"code": error.code or code, "message": error.message, "param": error.field}
        response = self._response("failed") | {"error": {"code": code, "message": error.message}}
        return [
            self._event("error", **details, **error_body(error)),
            self._event("response.failed", response=response),
        ]

    def _start_events(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = ()
            item.pop("encrypted_content", None)
        elif self._is_custom(block):
            del item["status"]
        events = [self._event("response.output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._item_event(block, "content_part.added", part=self._part(block)))
        return events

    def _piece_events(self, block: Block, piece: str) -> list[Json]:
        if block.kind == "text":
            logprobs = self._logprobs.release(block.index)
            return [self._item_event(block, "output_text.delta", delta=piece, logprobs=logprobs)]
        if block.kind == "reasoning":
            return [self._item_event(block, "reasoning_text.delta", delta=piece)]
        if self._is_custom(block):
            return []  # its input is decoded from the arguments once they have ended
        return [self._item_event(block, "function_call_arguments.delta", delta=piece)]

    def _end_events(self, block: Block) -> list[Json]:
        item = self._item(block)
        if block.kind == "text":
            logprobs = self._logprobs.entries(block.index, with_bytes=False)
            events = [
                self._item_event(block, "output_text.done", text=block.text, logprobs=logprobs)
            ]
        elif block.kind == "reasoning":
            events = [self._item_event(block, "reasoning_text.done", text=block.text)]
        elif self._is_custom(block):
            events = [
                self._item_event(block, "custom_tool_call_input.delta", delta=item["input"]),
                self._item_event(block, "custom_tool_call_input.done", input=item["input"]),
            ]
        else:
            events = [self._item_event(block, "function_call_arguments.done", arguments=block.text)]
        if block.kind != "call":
            events.append(self._item_event(block, "content_part.done", part=self._part(block)))
        done = self._event("response.output_item.done", output_index=block.index, item=item)
        return [*events, done]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}

    def _item_event(self, block: Block, kind: str, **fields: object) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        item_id = self._item_id(block)
        return self._event(f"response.{kind}", item_id=item_id, output_index=block.index, **fields)

    def _response(self, status: str) -> Json:
        return self._header | {
            "status": status,
            "tools": iter(self._header["tools"]),
            "output": tuple(map(self._item, self._blocks)),
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _finished(self, result: Result) -> Json:
        if result.finish_reason == "length":
            response = self._response("incomplete")
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        prompt, output = len(result.prompt_token_ids), len(result.token_ids)
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": result.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens(self.jobs[0], result)},
            "total_tokens": prompt + output,
        }
        return response

    def _item(self, block: Block) -> Json:
        status = "incomplete" if block.is_cut_off else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": (self._part(block),)}
        if block.kind == "reasoning":
            if self._packs_reasoning:
                item["encrypted_content"] = reasoning.pack(block.text)
            return item | {"type": "reasoning", "summary": (), "content": (self._part(block),)}
        tool = self._tools[block.name]
        item |= {"call_id": f"call_{block.id}", "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            if not block.is_cut_off:
                del item["status"]  # the schema has none here, but a cut must not go unnoticed
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.entries(block.index, with_bytes=True)
        return {"type": "output_text", "text": block.text, "annotations": (), "logprobs": logprobs}

    def _item_id(self, block: Block) -> str:
        return f"{'ctc' if self._is_custom(block) else _ID_PREFIXES[block.kind]}_{block.id}"

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tools[block.name].is_custom
