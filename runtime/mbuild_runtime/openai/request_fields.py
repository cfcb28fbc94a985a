"""A request's JSON fields, as the HTTP server and the Triton model both take them."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import InputError, require_flag, require_integer, require_object
from mbuild_runtime.protocol.sampling_params import STRUCTURED_OUTPUT_FIELDS, SamplingParams
from mbuild_runtime.utils.log import warn_once

MAX_CHOICES, MAX_TOP_LOGPROBS = 128, 20
TEXT_MAX_TOKENS = 16
"""The default for a plain prompt, as in OpenAI's API and in Triton's vLLM backend."""

_SAMPLING = ["temperature", "top_k", "top_p", "min_p", "stop", "stop_token_ids", "ignore_eos"]
_SAMPLING += ["presence_penalty", "frequency_penalty", "repetition_penalty"]
_CHAT = ("tools", "tool_choice", "parallel_tool_calls", "continue_final_message")
_VLLM_FORMS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}

_LABELS = {"user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key"}
"""They say nothing about the reply."""
_HINTS = {"prediction", "prompt_cache_retention", "reasoning_effort", "store", "verbosity"}
"""Agents send them to every model, and a reply is right without them."""
_ONLY: dict[str, object] = {
    "best_of": 1,
    "min_tokens": 0,
    "length_penalty": 1,
    "modalities": ["text"],
    "add_generation_prompt": True,
    "separate_reasoning": True,
    "skip_special_tokens": True,
    "stream_reasoning": True,
}
"""Other servers' fields, which routers and SDKs send with their default."""


def parse_json(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


class RequestFields:
    """Each field is taken once, and `finish` refuses what is left. Null counts as absent."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self._left = {name: value for name, value in content.items() if value is not None}
        self._spelled = {name: name for name in content}

    def take(self, name: str, default: Any = None, *, also: str = "") -> Any:
        if also in self._left:
            if self._left.setdefault(name, self._left[also]) != self._left.pop(also):
                raise InputError(f"{name} and {also} disagree: keep one")
            self._spelled[name] = also
        self._spelled.setdefault(name, name)
        return self._left.pop(name, default)

    def flag(self, name: str, default: bool = False) -> bool:
        return require_flag(name, self.take(name, default))

    def count(self, name: str, most: int) -> int | None:
        return None if (value := self.take(name)) is None else require_integer(name, value, 0, most)

    def chat_options(self) -> dict[str, Any]:
        self._spelled["prompt"] = "messages"
        options = {name: self.take(name) for name in _CHAT if name in self._left}
        if options.get("continue_final_message"):
            self.take("add_generation_prompt")  # vLLM needs it false beside that
        return options

    def sampling(self, *, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        bias: Mapping[Any, Any] = require_object("logit_bias", self.take("logit_bias", {}))
        return SamplingParams(
            max_tokens=self.take("max_tokens", max_tokens, also="max_completion_tokens"),
            seed=self.take("seed", also="random_seed"),
            logit_bias={
                int(t) if re.fullmatch(r"[0-9]{1,9}", t) else t: b for t, b in bias.items()
            },
            logprobs=logprobs,
            **{name: self.take(name) for name in _SAMPLING if name in self._left},
            **self._form(),
        )

    def choices(self, jobs: list[Job]) -> list[Job]:
        """Each job `n` times, with a seed of its own."""
        n = require_integer("n", self.take("n", 1), 1, MAX_CHOICES)
        if self._left.get("best_of") == n:
            self.take("best_of")
        return [_reseeded(job, offset) for job in jobs for offset in range(n)]

    def finish(self) -> None:
        for name, value in self._left.items():
            if name in _ONLY:
                if value != _ONLY[name]:
                    raise InputError(f"{name} can only be {json.dumps(_ONLY[name])}")
            elif name in _LABELS or value is False or value in ("", [], {}):
                continue  # it asks for nothing
            elif name in _HINTS:
                warn_once(f"a request's {name} has no effect")
            else:
                raise InputError(f"{name:.80} is not a field that this server supports")

    def at_fault(self, error: InputError) -> tuple[str | None, str]:
        """The field as the request spelled it, and a message that names it."""
        first = re.match(r"(?:the )?(\w*)", str(error))
        field = self._spelled.get(first[1]) if first else None
        return field, str(error) if not field or field in str(error) else f"{field}: {error}"

    def _form(self) -> dict[str, Any]:
        """What holds the reply's text, from OpenAI's field or either of vLLM's spellings."""
        asked = [(f"guided_{kind}", kind, self.take(f"guided_{kind}")) for kind in _VLLM_FORMS]
        structured = require_object("structured_outputs", self.take("structured_outputs", {}))
        asked += [("structured_outputs", kind, value) for kind, value in structured.items()]
        asked.append(("response_format", "json", _schema_of(self.take("response_format"))))
        match [form for form in asked if form[2] is not None and form[2] is not False]:
            case []:
                return {}
            case [(field, "json_object", True)]:
                name, value = "json_schema", {"type": "object"}
            case [(field, "json", str(text))]:
                name, value = "json_schema", parse_json(field, text)
            case [(field, kind, value)] if kind in _VLLM_FORMS:
                name = _VLLM_FORMS[kind]
            case several:
                raise InputError(
                    f"{several[0][0]} must give the reply one form: "
                    + ", ".join(STRUCTURED_OUTPUT_FIELDS)
                )
        self._spelled[name] = field
        return {name: value}


def _schema_of(response_format: object) -> object:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InputError(
        "response_format must be of type text or json_object, or of type json_schema with an "
        "object in json_schema.schema"
    )


def _reseeded(job: Job, offset: int) -> Job:
    if offset == 0 or job.params.seed is None:
        return job
    # A large odd stride, so that seed 1's second choice is not seed 2's first.
    seed = (job.params.seed + offset * 0x9E3779B97F4A7C15) % 2**64
    return replace(job, params=replace(job.params, seed=seed))
