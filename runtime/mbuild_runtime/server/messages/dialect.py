"""The dialects of /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.blocks.reply import frame
from mbuild_runtime.server.dialect import FixedReply, Json, ResponseBuilder, reading
from mbuild_runtime.server.messages.errors import bad_request, error_body
from mbuild_runtime.server.messages.reply import MessagesReply
from mbuild_runtime.server.messages.request import read_request


@dataclass(kw_only=True)
class MessagesDialect:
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
        with reading(content, bad_request) as body:
            request = read_request(body, processor.tokenizer)
            if self.only_counts:
                return FixedReply({"input_tokens": len(processor.tokenize(request.chat))})
            [job] = processor.process(request.chat)
        return MessagesReply(request, job, model, body.spelling)

    def frame(self, event: Json) -> Iterable[bytes]:
        return frame(event)

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


MESSAGES = MessagesDialect(only_counts=False)
COUNT_TOKENS = MessagesDialect(only_counts=True)
