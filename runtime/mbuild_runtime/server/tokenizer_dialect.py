"""vLLM's /tokenize and /detokenize, which generate nothing."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from msgspec import Struct

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.prompt_encoder import require_tokenizer
from mbuild_runtime.errors import InputError, in_field, prompt_too_long, require_at_most
from mbuild_runtime.openai import translate, wire
from mbuild_runtime.openai.fields import PromptFields
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.protocol.requests import CompletionRequest, Request
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.dialect import FixedReply, Json, reading
from mbuild_runtime.server.openai_dialect import error_body
from mbuild_runtime.utils.cancellation import raise_if_cancelled

MAX_TOKENS = 2**20
"""The limit on the tokens that /tokenize returns, and that /detokenize takes."""
_TOKENS_PER_CHECK = 2**12


class _TokenizeFields(Struct):
    prompt: str | None = None
    messages: list[Any] | None = None
    return_token_strs: bool = False


class _DetokenizeFields(Struct):
    tokens: list[Any]


class _TokenizerDialect:
    end_of_stream = b""

    def __init__(self, answer: Callable[[RequestBody, InputProcessor], Json]) -> None:
        self._answer = answer

    def prepare(
        self,
        content: Json,
        processor: InputProcessor,
        model: str,
        user_agent: str,
        check_choices: Callable[[int], None],
    ) -> FixedReply:
        with reading(content) as body:
            return FixedReply(self._answer(body, processor))

    def frame(self, event: Json) -> Iterable[bytes]:
        return ()  # these routes never stream

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


def _tokenize(body: RequestBody, processor: InputProcessor) -> Json:
    tokenizer, fields = require_tokenizer(processor.tokenizer, "text"), body.read(_TokenizeFields)
    if (fields.prompt is None) == (fields.messages is None):
        raise InputError("the request must have either prompt or messages", field="prompt")
    request: Request
    if fields.prompt is None:
        request = translate.chat_request(body, fields.messages, logprobs=None)
    else:
        adds_start = body.read(PromptFields).add_special_tokens
        request = CompletionRequest(fields.prompt, SamplingParams(), add_special_tokens=adds_start)
    body.check_unread()
    tokens = processor.tokenize(request)
    if len(tokens) > MAX_TOKENS:
        raise prompt_too_long(f"it has {len(tokens):,} tokens, and the limit is {MAX_TOKENS:,}")
    names = map(tokenizer.token_name, _until_cancelled(tokens))
    return {
        "count": len(tokens),
        "max_model_len": processor.admission.context,
        "tokens": _until_cancelled(tokens),
        "token_strs": names if fields.return_token_strs else None,
    }


def _detokenize(body: RequestBody, processor: InputProcessor) -> Json:
    values = body.read(_DetokenizeFields).tokens
    body.check_unread()
    if (tokenizer := processor.tokenizer) is None:
        raise InputError("this engine has no tokenizer, so it cannot turn token ids into text")
    with in_field("tokens"):
        require_at_most("tokens", values, MAX_TOKENS)
        tokens = processor.admission.token_ids("tokens", _until_cancelled(values))
    text = wire.prompt_text(tokenizer, _until_cancelled(tokens), controls=True)
    return {"prompt": text.removeprefix(" ") if tokenizer.adds_leading_space else text}


def _until_cancelled(tokens: list[int]) -> Iterator[int]:
    def part(start: int) -> list[int]:
        raise_if_cancelled()
        return tokens[start : start + _TOKENS_PER_CHECK]

    return chain.from_iterable(map(part, range(0, len(tokens), _TOKENS_PER_CHECK)))


TOKENIZE, DETOKENIZE = _TokenizerDialect(_tokenize), _TokenizerDialect(_detokenize)
