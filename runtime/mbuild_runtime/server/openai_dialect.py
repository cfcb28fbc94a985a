"""OpenAI's dialect: its two completion routes, its stream framing and its error body."""

from collections.abc import Callable, Iterable

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.openai.json_pieces import encode
from mbuild_runtime.openai.responses import (
    ChatResponseBuilder,
    OpenAiResponseBuilder,
)
from mbuild_runtime.openai.text_responses import TextResponseBuilder
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.dialect import Json, ResponseBuilder, reading

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class OpenAiDialect:
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, builder: type[OpenAiResponseBuilder]) -> None:
        self._builder = builder

    def prepare(
        self,
        content: Json,
        processor: InputProcessor,
        model: str,
        user_agent: str,
        check_choices: Callable[[int], None],
    ) -> ResponseBuilder:
        with reading(content) as body:
            return self._builder(body, processor, model, user_agent, check_choices)

    def frame(self, event: Json) -> Iterable[bytes]:
        return (f"data: {encode(event)}\n\n".encode(),)

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


def error_body(error: ApiError) -> Json:
    default = "server_error" if error.status >= 500 else "invalid_request_error"
    details = {
        "message": error.message,
        "type": _ERROR_TYPES.get(error.status, default),
        "param": error.field,
        "code": error.code,
    }
    return {"error": details}


CHAT_COMPLETIONS = OpenAiDialect(ChatResponseBuilder)
TEXT_COMPLETIONS = OpenAiDialect(TextResponseBuilder)
