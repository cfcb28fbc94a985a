"""Mistral's /v1/fim/completions, which fills in the middle and answers in the shape of a chat."""

from msgspec import Struct

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import InputError
from mbuild_runtime.openai import translate
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.openai.responses import ChatResponseBuilder
from mbuild_runtime.protocol.requests import CompletionRequest
from mbuild_runtime.server.openai_dialect import OpenAiDialect


class _FimFields(Struct):
    prompt: str
    suffix: str = ""


class _FimResponseBuilder(ChatResponseBuilder):
    id_prefix = "cmpl"

    def _translate(self, body: RequestBody) -> tuple[int, int]:
        if self._fields.echo:
            raise InputError("echo cannot be used with fill-in-the-middle", field="echo")
        fields, n = body.read(_FimFields), translate.choice_count(body)
        params = translate.sampling_params(body, default_max_tokens=None, logprobs=None, choices=n)
        self._completion = CompletionRequest(fields.prompt, params, n, suffix=fields.suffix)
        self._role, self._echo, self._return_prompt_text = "assistant", "", False
        return 1, n

    def _process(self, processor: InputProcessor) -> list[Job]:
        return processor.process(self._completion)


FIM_COMPLETIONS = OpenAiDialect(_FimResponseBuilder)
