"""`SamplingParams` says how a request's tokens are sampled, and when its reply ends."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mbuild_runtime.errors import (
    InputError,
    brief_repr,
    in_field,
    require_at_most,
    require_integer,
    require_number,
    require_object,
    require_text,
)
from mbuild_runtime.protocol.json_schema import MAX_SCHEMA_BYTES

STRUCTURED_OUTPUT_FIELDS = ("json_schema", "regex", "choice", "grammar")
_LARGEST_FLOAT = 3e38
_MAX_TEXTS = {"stop": 256, "bad_words": 1024}
_MAX_TEXT_LENGTHS = {"stop": 1024, "bad_words": 128}
MAX_TOKEN_IDS = 2**18
"""The most entries that a list or mapping of token ids may have."""
_FLAGS = (
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
)
_NUMBER_RANGES = {
    "temperature": (0, _LARGEST_FLOAT),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
_OPTIONAL_INTEGER_RANGES: dict[str, tuple[int, float]] = {
    "max_tokens": (1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, math.inf),
    "prompt_logprobs": (0, math.inf),
    "thinking_token_budget": (0, math.inf),
    "truncate_prompt_tokens": (-1, math.inf),
}


class _DefaultFloat(float):
    """A value that the caller did not give. The type survives copying, pickling and `replace`."""


class _DefaultInt(int):
    """The same, for an integer."""


_DEFAULT_ZERO, _DEFAULT_ONE, _DEFAULT_TOP_K = _DefaultFloat(0), _DefaultFloat(1), _DefaultInt(0)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The sampling settings of one request.

    They are applied in this order: logit bias, penalties, temperature, top-k, top-p, min-p.
    Where `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` is not given, the engine
    uses the value in the checkpoint's generation_config.json, if that has one.
    """

    max_tokens: int | None = None
    """With None, the reply runs until a stop, or until the context or the KV cache is full."""
    min_tokens: int = 0
    """Until the reply has this many tokens, no stop token is sampled and no stop string ends it."""
    temperature: float = _DEFAULT_ONE
    """A temperature of 0 always takes the most likely token."""
    top_k: int = _DEFAULT_TOP_K
    """A value of 0 or -1 keeps every token."""
    top_p: float = _DEFAULT_ONE
    min_p: float = _DEFAULT_ZERO
    presence_penalty: float = 0.0
    """This is subtracted from the logit of each token that is already in the reply."""
    frequency_penalty: float = 0.0
    """This is subtracted from a token's logit once for each time that it is in the reply."""
    repetition_penalty: float = _DEFAULT_ONE
    """For tokens in the prompt or reply, this divides a positive logit and multiplies any other."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    """The token that would complete one of these is never sampled."""
    thinking_token_budget: int | None = None
    """Once a chat's reply has this many tokens inside [THINK], the next one is [/THINK]."""
    seed: int | None = None
    """The same seed gives the same tokens, whatever else the engine is doing."""
    logprobs: int | None = None
    """The number of most likely tokens to report at each position, besides the sampled one."""
    prompt_logprobs: int | None = None
    """The same for each token of the prompt, which is then computed even where it is cached."""
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    """Whether the text keeps the stop string, or the stop token, that ended it."""
    skip_special_tokens: bool = True
    """With False, the text has the names of control tokens, such as "[INST]"."""
    spaces_between_special_tokens: bool = True
    """As in vLLM with Mistral's tokenizers, no space is added in either case."""
    truncate_prompt_tokens: int | None = None
    """The number of the prompt's tokens to keep. With -1, it is one less than the context."""
    truncation_side: Literal["left", "right"] = "left"
    """The end of the prompt that truncation removes."""
    cache_salt: str | None = None
    """A request shares cached prompts and images only with requests that have the same salt."""

    # Structured output: at most one of these four constrains the reply's text.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """A grammar in GBNF, or in llguidance's dialect of Lark."""

    def __post_init__(self) -> None:
        self._check_scalars()
        with in_field(self.structured_output_field):
            self._check_structured_output()
        # These are copies, so that a caller's later change cannot reach a running request.
        object.__setattr__(self, "logit_bias", self._checked_logit_bias())
        for name in ("stop", "bad_words"):
            object.__setattr__(self, name, checked_texts(name, getattr(self, name), like=name))
        object.__setattr__(
            self, "stop_token_ids", _token_ids("stop_token_ids", self.stop_token_ids)
        )
        object.__setattr__(self, "allowed_token_ids", self._checked_allowed_token_ids())

    @property
    def structured_output_field(self) -> str | None:
        """The name of the field that constrains the reply's text, if one does."""
        return next(iter(self._structured_outputs()), None)

    def _structured_outputs(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in STRUCTURED_OUTPUT_FIELDS}
        return {name: value for name, value in values.items() if value is not None}

    def _check_scalars(self) -> None:
        for name, bounds in _NUMBER_RANGES.items():
            with in_field(name):
                require_number(name, getattr(self, name), *bounds)
        for name, (minimum, maximum) in _OPTIONAL_INTEGER_RANGES.items():
            if getattr(self, name) is not None:
                with in_field(name):
                    require_integer(name, getattr(self, name), minimum, maximum)
        with in_field("top_k"):
            require_integer("top_k", self.top_k, -1)
        if self.top_p == 0:
            raise InputError("top_p must be above 0", field="top_p")
        with in_field("min_tokens"):
            require_integer("min_tokens", self.min_tokens, 0)
            if self.max_tokens is not None and self.min_tokens > self.max_tokens:
                raise InputError(
                    f"min_tokens is {self.min_tokens}, and max_tokens is only {self.max_tokens}"
                )
        if self.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens must be -1 or at least 1"
            raise InputError(message, field="truncate_prompt_tokens")
        if self.truncation_side not in ("left", "right"):
            raise InputError("truncation_side must be 'left' or 'right'", field="truncation_side")
        with in_field("cache_salt"):
            if self.cache_salt is not None and not require_text("cache_salt", self.cache_salt):
                raise InputError("cache_salt must not be empty")
        for name in _FLAGS:
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(
                    f"{name} must be true or false, not {brief_repr(value)}", field=name
                )

    def _check_structured_output(self) -> None:
        outputs = self._structured_outputs()
        if len(outputs) > 1:
            raise InputError(f"{' and '.join(outputs)} each constrain the reply: keep one")
        for name, value in outputs.items():
            if name == "json_schema":
                require_object(name, value)
                continue
            if name == "choice" and (
                isinstance(value, str) or not _items(name, value, MAX_SCHEMA_BYTES)
            ):
                raise InputError("choice must be a list of at least one string")
            texts = value if name == "choice" else [value]
            if sum(len(require_text(name, text).encode()) + 1 for text in texts) > MAX_SCHEMA_BYTES:
                raise InputError(f"{name} is larger than {MAX_SCHEMA_BYTES:,} bytes")

    @in_field("logit_bias")
    def _checked_logit_bias(self) -> dict[int, float]:
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        require_at_most("logit_bias", self.logit_bias or (), MAX_TOKEN_IDS)
        biases = {}
        for key, bias in (self.logit_bias or {}).items():
            token = require_integer("each key of logit_bias", key, 0)
            biases[token] = require_number(f"logit_bias[{token}]", bias, -math.inf, _LARGEST_FLOAT)
        return biases

    @in_field("allowed_token_ids")
    def _checked_allowed_token_ids(self) -> tuple[int, ...] | None:
        if self.allowed_token_ids is None:
            return None
        if tokens := _token_ids("allowed_token_ids", self.allowed_token_ids):
            return tokens
        raise InputError("allowed_token_ids must hold at least one token id")


def with_defaults(params: SamplingParams, defaults: Mapping[str, int | float]) -> SamplingParams:
    """Fills each field that the caller did not give from a checkpoint's `defaults`."""
    values = {
        name: defaults.get(name, value.real)  # `real` is the plain number
        for name, value in vars(params).items()
        if isinstance(value, _DefaultFloat | _DefaultInt)
    }
    result = _with_values(params, values)
    result._check_scalars()
    return result


def with_seed(params: SamplingParams, seed: int) -> SamplingParams:
    return _with_values(params, {"seed": seed})


def _with_values(params: SamplingParams, values: Mapping[str, object]) -> SamplingParams:
    """Unlike `replace`, this does not check and copy the other fields, which may be large."""
    result = copy.copy(params)
    vars(result).update(values)
    return result


def checked_texts(name: str, values: object, *, like: str) -> tuple[str, ...]:
    """Checks a string or a list of them against the limits of the field `like`."""
    with in_field(name):
        items = (values,) if isinstance(values, str) else _items(name, values, _MAX_TEXTS[like])
        texts = tuple(require_text(f"{name}[{i}]", item) for i, item in enumerate(items))
        if "" in texts:
            raise InputError(f"{name} must not hold an empty string")
        if any(len(text) > _MAX_TEXT_LENGTHS[like] for text in texts):
            raise InputError(
                f"{name} takes strings of up to {_MAX_TEXT_LENGTHS[like]:,} characters"
            )
    return texts


def _token_ids(name: str, values: object) -> tuple[int, ...]:
    with in_field(name):
        tokens = _items(name, values, MAX_TOKEN_IDS)
        return tuple(require_integer(f"each of {name}", token, 0) for token in tokens)


def _items(name: str, values: object, limit: int) -> tuple[object, ...]:
    if not isinstance(values, Sequence | set | frozenset | None):
        raise InputError(f"{name} must be a list, not {brief_repr(values)}")
    require_at_most(name, values or (), limit)
    return tuple(values or ())
