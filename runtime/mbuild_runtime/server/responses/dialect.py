"""The dialects of /v1/responses and /v1/responses/input_tokens."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.blocks.reply import frame
from mbuild_runtime.server.dialect import FixedReply, Json, ResponseBuilder, reading
from mbuild_runtime.server.openai_dialect import error_body
from mbuild_runtime.server.responses.reply import ResponsesReply
from mbuild_runtime.server.responses.request import read_request


@dataclass(kw_only=True)
class ResponsesDialect:
    only_counts: bool
    """Whether the route counts the prompt's tokens, and generates nothing."""
    end_of_stream = b""

    def prepare(
        self,
        content: Json,
        processor: InputProcessor,
        model: str,
        user_agent: str,
        check_choices: Callable[[int], None],
    ) -> ResponseBuilder:
        with reading(content) as body:
            request = read_request(body)
            if self.only_counts:
                tokens = len(processor.tokenize(request.chat))
                return FixedReply({"object": "response.input_tokens", "input_tokens": tokens})
            [job] = processor.process(request.chat)
        assert processor.tokenizer is not None  # it has encoded the chat
        job = replace(job, compact_logprobs=True)
        return ResponsesReply(request, job, processor.tokenizer, model, body.spelling)

    def frame(self, event: Json) -> Iterable[bytes]:
        return frame(event)

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


RESPONSES = ResponsesDialect(only_counts=False)
INPUT_TOKENS = ResponsesDialect(only_counts=True)
