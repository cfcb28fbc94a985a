"""The model's tensors. Those of Triton's vLLM backend keep its names and meanings."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import InputError, require_object
from mbuild_runtime.openai import wire
from mbuild_runtime.openai.request_fields import (
    MAX_TOP_LOGPROBS,
    TEXT_MAX_TOKENS,
    RequestFields,
    parse_json,
)
from mbuild_runtime.protocol.results import Delta, Result
from mbuild_runtime.protocol.sampling_params import SamplingParams

ON_REQUEST = {
    "finish_reason": "STRING",
    "cumulative_logprob": "FP32",
    "logprobs": "STRING",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
OUTPUTS = {
    "text_output": "STRING",
    "tool_calls": "STRING",
    "reasoning_content": "STRING",
} | ON_REQUEST
INPUTS = {
    **dict.fromkeys(["text_input", "messages", "tools", "tool_choice"], "STRING"),
    **dict.fromkeys(["image", "sampling_parameters"], "STRING"),
    **dict.fromkeys(["stream", "exclude_input_in_output"], "BOOL"),
    **{f"return_{name}": "BOOL" for name in ON_REQUEST},
}
_DTYPES = {"STRING": np.object_, "FP32": np.float32, "UINT32": np.uint32}
_TEXT_PARAMETERS = {"stop", "guided_regex", "guided_grammar", "user"}


class Inference:
    """One request: its jobs, and the tensors of each response. Each has an entry per choice."""

    def __init__(
        self,
        inputs: Mapping[str, NDArray[Any]],
        parameters: Mapping[str, Any],
        maker: InputProcessor,
    ) -> None:
        given = {name: _values(name, array) for name, array in inputs.items()}
        images = given.pop("image", [])
        one = {name: values[0] for name, values in given.items()}
        if ("text_input" in one) == ("messages" in one):
            raise InputError("a request takes one of text_input and messages")
        if images and "messages" in one:
            raise InputError("image goes with text_input: messages hold their own images")
        self._tokenizer, self._chat = maker.tokenizer, "messages" in one
        self._wanted = [name for name in ON_REQUEST if one.get(f"return_{name}")]

        fields = _fields(one, parameters)
        self.stream = fields.flag("stream")
        echo = not one.get("exclude_input_in_output", self.stream or self._chat)
        if echo and (self.stream or self._chat):
            raise InputError("exclude_input_in_output cannot be false with stream or messages")
        self._echo = one["text_input"] if echo else ""
        logprobs = fields.count("logprobs", MAX_TOP_LOGPROBS)
        if logprobs is None and {"logprobs", "cumulative_logprob"} & {*self._wanted}:
            logprobs = 0
        params = fields.sampling(
            max_tokens=None if self._chat else TEXT_MAX_TOKENS, logprobs=logprobs
        )
        if self._chat:
            job = maker.chat(
                parse_json("messages", one["messages"]), params, **fields.chat_options()
            )
        elif images:
            job = _about_images(maker, one["text_input"], images, params)
        else:
            job = maker.completion(one["text_input"], params)
        self.jobs = fields.choices([job])
        fields.finish()
        self._sums = [0.0] * len(self.jobs)
        self.results: dict[int, Result] = {}

    def add(self, index: int, delta: Delta) -> dict[str, NDArray[Any]] | None:
        """The response that is due now, if one is."""
        rows = zip(delta.token_ids, delta.logprobs or (), strict=False)
        self._sums[index] += sum(row[token] for token, row in rows)
        if delta.result:
            self.results[index] = delta.result
        if self.stream:
            nothing = Delta(token_ids=[], text="", logprobs=None)
            return self._tensors([delta if i == index else nothing for i in range(len(self.jobs))])
        return self._tensors([self.results[i] for i in sorted(self.results)]) if self.done else None

    @property
    def done(self) -> bool:
        return len(self.results) == len(self.jobs)

    def _tensors(self, parts: Sequence[Delta | Result]) -> dict[str, NDArray[Any]]:
        names = ["text_output", *self._wanted]
        names += ["tool_calls", "reasoning_content"] if self._chat else []
        tensors: dict[str, NDArray[Any]] = {}
        for name in names:
            values = [self._value(name, index, part) for index, part in enumerate(parts)]
            encoded = [value.encode() if isinstance(value, str) else value for value in values]
            tensors[name] = np.array(encoded, _DTYPES[OUTPUTS[name]])
        return tensors

    def _value(self, name: str, index: int, part: Delta | Result) -> str | float:
        match name:
            case "text_output":
                return self._echo + part.text
            case "reasoning_content":
                return part.reasoning_content
            case "tool_calls" if isinstance(part, Delta):
                return json.dumps(wire.call_deltas(part.tool_calls))
            case "tool_calls" if isinstance(part, Result):
                return json.dumps(wire.whole_calls(part.tool_calls))
            case "finish_reason":
                return wire.finish_reason(self.results[index]) if index in self.results else "None"
            case "cumulative_logprob":
                return self._sums[index]
            case "logprobs":
                return json.dumps([self._ranked(index, row) for row in part.logprobs or ()])
            case "num_input_tokens":
                return len(self.jobs[index].prompt)
        return len(part.token_ids)

    def _ranked(self, index: int, row: dict[int, float]) -> dict[int, wire.Json]:
        """A chosen token outside the most likely ones has no known rank."""
        return {
            token: {
                "logprob": wire.finite(logprob),
                "rank": rank if rank <= (self.jobs[index].params.logprobs or 0) else None,
                "decoded_token": wire.token_text(self._tokenizer, token),
            }
            for rank, (token, logprob) in enumerate(row.items(), 1)
        }


def _about_images(
    maker: InputProcessor, text: str, images: list[str], params: SamplingParams
) -> Job:
    """Text never becomes a control token, so the engine writes the turn around it."""
    content = [*({"type": "image", "image": image} for image in images), text]
    try:
        return maker.chat([{"role": "user", "content": content}], params)
    except InputError as error:
        raise InputError(str(error).replace("messages[0].content", "image", 1)) from None


def _values(name: str, array: NDArray[Any]) -> list[Any]:
    try:
        return [v.decode() if isinstance(v, bytes) else v for v in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8: {error}") from None


def _fields(inputs: Mapping[str, Any], parameters: Mapping[str, Any]) -> RequestFields:
    """A request parameter is a scalar, so numbers, lists and objects may come as JSON text."""
    content = {
        name: parse_json(name, value)
        if isinstance(value, str) and name not in _TEXT_PARAMETERS
        else value
        for name, value in parameters.items()
    }
    if text := inputs.get("sampling_parameters"):
        content |= require_object("sampling_parameters", parse_json("sampling_parameters", text))
    if text := inputs.get("tools"):
        content["tools"] = parse_json("tools", text)
    if text := inputs.get("tool_choice"):
        content["tool_choice"] = text if text.isalpha() else parse_json("tool_choice", text)
    if "stream" in inputs:
        content["stream"] = inputs["stream"]
    return RequestFields(content)
