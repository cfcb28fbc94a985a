"""Translates a Triton request's tensors into a typed request, and its output into tensors."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.errors import InputError
from mbuild_runtime.openai import translate, wire
from mbuild_runtime.openai.fields import UNSUPPORTED, TopLogprobs
from mbuild_runtime.openai.json_input import parse_json
from mbuild_runtime.openai.logprobs import ranked
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.protocol.messages import ImagePart, Message
from mbuild_runtime.protocol.requests import ChatRequest, Request
from mbuild_runtime.protocol.results import Delta, Result
from mbuild_runtime.triton import tensorrt_llm
from mbuild_runtime.triton.parameters import request_body, sampling_parameters
from mbuild_runtime.triton.tensors import LIST_INPUTS, OPTIONAL_OUTPUTS, OUTPUTS

_DTYPES = {"STRING": np.object_, "FP32": np.float32, "UINT32": np.uint32}
_LOGPROB_OUTPUTS = {"logprobs", "cumulative_logprob", "cum_log_probs"}


class _TritonFields(msgspec.Struct):
    stream: bool = False
    logprobs: TopLogprobs | None = None


class Inference:
    """The jobs of one request, and its responses. An output tensor has an entry for each job."""

    def __init__(
        self,
        tensors: Mapping[str, NDArray[Any]],
        parameters: Mapping[str, Any],
        processor: InputProcessor,
    ) -> None:
        decoded = {name: _decode(name, array) for name, array in tensors.items()}
        images = decoded.pop("image", [])
        inputs: dict[str, Any] = {
            n: values if n in LIST_INPUTS else values[0] for n, values in decoded.items()
        }
        if ("text_input" in inputs) == ("messages" in inputs):
            raise InputError("a request needs exactly one of text_input and messages")
        if images and "messages" in inputs:
            raise InputError("image can be used only with text_input: put images inside messages")
        self._tokenizer, self._chat = processor.tokenizer, "messages" in inputs
        self._optional_outputs = [n for n in OPTIONAL_OUTPUTS if inputs.get(f"return_{n}")]

        body = request_body(inputs, parameters)
        options = tensorrt_llm.translate_inputs(body, processor)
        if options.return_log_probs:
            self._optional_outputs += ["cum_log_probs", "output_log_probs"]
        fields = body.read(_TritonFields)
        self.stream = fields.stream
        echo = not inputs.get("exclude_input_in_output", self.stream or self._chat)
        if echo and (self.stream or self._chat):
            raise InputError("exclude_input_in_output cannot be false with stream or messages")
        self._echo = inputs["text_input"] if echo else ""
        logprobs = fields.logprobs
        if logprobs is None and _LOGPROB_OUTPUTS.intersection(self._optional_outputs):
            logprobs = 0
        request = _translate(body, inputs, images, logprobs)
        body.check_unread(UNSUPPORTED | tensorrt_llm.UNSUPPORTED)
        # Only the vLLM backend has sampling_parameters, so bad_words elsewhere is TensorRT-LLM's.
        request = replace(request, exact_bad_words="bad_words" not in sampling_parameters(inputs))
        self.jobs = [
            replace(job, compact_logprobs=True, silent_stop_token=options.end_id)
            for job in processor.process(request)
        ]
        self._cumulative_logprobs = [0.0] * len(self.jobs)
        self.results: dict[int, Result] = {}

    def add(self, index: int, delta: Delta) -> dict[str, NDArray[Any]] | None:
        """Records a delta of `jobs[index]`. Returns a response's tensors, if one is due."""
        positions = zip(delta.token_ids, delta.logprobs or (), strict=False)
        self._cumulative_logprobs[index] += sum(logprobs[token] for token, logprobs in positions)
        if delta.result:
            self.results[index] = delta.result
        if self.stream:
            nothing = Delta(token_ids=[], text="", logprobs=None)
            return self._tensors([delta if i == index else nothing for i in range(len(self.jobs))])
        return self._tensors([self.results[i] for i in sorted(self.results)]) if self.done else None

    @property
    def done(self) -> bool:
        return len(self.results) == len(self.jobs)

    def _tensors(self, outputs: Sequence[Delta | Result]) -> dict[str, NDArray[Any]]:
        names = ["text_output", *self._optional_outputs]
        names += ["tool_calls", "reasoning_content"] if self._chat else []
        tensors: dict[str, NDArray[Any]] = {}
        for name in names:
            if name == "output_log_probs":
                tensors[name] = _sampled_logprobs(outputs)
                continue
            values = [self._value(name, index, output) for index, output in enumerate(outputs)]
            encoded = [value.encode() if isinstance(value, str) else value for value in values]
            tensors[name] = np.array(encoded, _DTYPES[OUTPUTS[name]])
        return tensors

    def _value(self, name: str, index: int, output: Delta | Result) -> str | float:
        match name:
            case "text_output":
                return self._echo + output.text
            case "reasoning_content":
                return output.reasoning_content
            case "tool_calls" if isinstance(output, Delta):
                return json.dumps(wire.tool_call_deltas(output.tool_calls))
            case "tool_calls" if isinstance(output, Result):
                return json.dumps(wire.tool_calls(output.tool_calls))
            case "finish_reason":
                return wire.finish_reason(self.results[index]) if index in self.results else "None"
            case "cumulative_logprob" | "cum_log_probs":
                return self._cumulative_logprobs[index]
            case "logprobs":
                count, text = (
                    self.jobs[index].params.logprobs or 0,
                    partial(wire.token_text, self._tokenizer),
                )
                positions = zip(output.logprobs or (), output.token_ids, strict=False)
                return json.dumps([ranked(row, token, count, text) for row, token in positions])
            case "num_input_tokens":
                return len(self.jobs[index].prompt)
        return len(output.token_ids)


def _sampled_logprobs(outputs: Sequence[Delta | Result]) -> NDArray[np.float32]:
    """Returns a row for each output. A row that is shorter than the longest ends with zeros."""
    table = np.zeros((len(outputs), max(len(each.token_ids) for each in outputs)), np.float32)
    for row, output in zip(table, outputs, strict=True):
        positions = zip(output.token_ids, output.logprobs or (), strict=True)
        row[: len(output.token_ids)] = [logprobs[token] for token, logprobs in positions]
    return table


def _translate(
    body: RequestBody, inputs: Mapping[str, Any], images: list[str], logprobs: int | None
) -> Request:
    if "messages" in inputs:
        return translate.chat_request(body, parse_json("messages", inputs["messages"]), logprobs)
    text = inputs["text_input"]
    [request] = translate.completion_requests(body, [text], logprobs)
    parts = [ImagePart(f"image[{i}]", data) for i, data in enumerate(images)]
    if not images or "[IMG]" in text:
        return replace(request, images=parts)
    # The text does not say where the images go, so they and the text become a user message.
    message = Message("user", [*parts, text] if text else [*parts])
    return ChatRequest([message], request.params, request.n)


def _decode(name: str, array: NDArray[Any]) -> list[Any]:
    try:
        return [v.decode() if isinstance(v, bytes) else v for v in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8: {error}") from None
