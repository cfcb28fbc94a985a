"""`SamplingParams` says how a request's tokens are sampled, and when its reply ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mbuild_runtime.errors import (
    InputError,
    in_field,
    require_integer,
    require_number,
    require_object,
    require_text,
)
from mbuild_runtime.protocol.json_schema import MAX_SCHEMA_BYTES

STRUCTURED_OUTPUT_FIELDS = ("json_schema", "regex", "choice", "grammar")
_LARGEST_FLOAT = 3e38
_MAX_STOPS, _MAX_STOP_LENGTH = 256, 1024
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
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The sampling settings of one request.

    They are applied in this order: logit bias, penalties, temperature, top-k, top-p, min-p.
    """

    max_tokens: int | None = None
    """With None, the reply runs until a stop, or until the context or the KV cache is full."""
    temperature: float = 1.0
    """A temperature of 0 always takes the most likely token."""
    top_k: int = 0
    """A value of 0 or -1 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    """This is subtracted from the logit of each token that is already in the reply."""
    frequency_penalty: float = 0.0
    """This is subtracted from a token's logit once for each time that it is in the reply."""
    repetition_penalty: float = 1.0
    """For tokens in the prompt or reply, this divides a positive logit and multiplies any other."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    """The same seed gives the same tokens, whatever else the engine is doing."""
    logprobs: int | None = None
    """The number of most likely tokens to report at each position, besides the sampled one."""
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    # Structured output: at most one of these four constrains the reply's text.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """A grammar in llguidance's dialect of Lark."""

    def __post_init__(self) -> None:
        self._check_scalars()
        with in_field(self.structured_output_field):
            self._check_structured_output()
        # These are copies, so that a caller's later change cannot reach a running request.
        object.__setattr__(self, "logit_bias", self._checked_logit_bias())
        object.__setattr__(self, "stop", self._checked_stop())
        object.__setattr__(self, "stop_token_ids", self._checked_stop_token_ids())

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
        if not isinstance(self.ignore_eos, bool):
            message = f"ignore_eos must be true or false, not {self.ignore_eos!r:.200}"
            raise InputError(message, field="ignore_eos")

    def _check_structured_output(self) -> None:
        outputs = self._structured_outputs()
        if len(outputs) > 1:
            raise InputError(f"{' and '.join(outputs)} each constrain the reply: keep one")
        for name, value in outputs.items():
            if name == "json_schema":
                require_object(name, value)
                continue
            if name == "choice" and (isinstance(value, str) or not _items(name, value)):
                raise InputError("choice must be a list of at least one string")
            texts = value if name == "choice" else [value]
            if sum(len(require_text(name, text).encode()) + 1 for text in texts) > MAX_SCHEMA_BYTES:
                raise InputError(f"{name} is larger than {MAX_SCHEMA_BYTES:,} bytes")

    @in_field("logit_bias")
    def _checked_logit_bias(self) -> dict[int, float]:
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        biases = {}
        for key, bias in (self.logit_bias or {}).items():
            token = require_integer("each key of logit_bias", key, 0)
            biases[token] = require_number(f"logit_bias[{token}]", bias, -math.inf, _LARGEST_FLOAT)
        return biases

    @in_field("stop")
    def _checked_stop(self) -> tuple[str, ...]:
        stops = (self.stop,) if isinstance(self.stop, str) else _items("stop", self.stop)
        if "" in stops:
            raise InputError("stop must not hold an empty string")
        texts = tuple(require_text(f"stop[{i}]", stop) for i, stop in enumerate(stops))
        if len(texts) > _MAX_STOPS or any(len(text) > _MAX_STOP_LENGTH for text in texts):
            raise InputError(
                f"stop takes at most {_MAX_STOPS} strings, of up to {_MAX_STOP_LENGTH} characters"
            )
        return texts

    @in_field("stop_token_ids")
    def _checked_stop_token_ids(self) -> tuple[int, ...]:
        tokens = _items("stop_token_ids", self.stop_token_ids)
        return tuple(require_integer("each of stop_token_ids", token, 0) for token in tokens)


def _items(name: str, values: object) -> tuple[object, ...]:
    if not isinstance(values, Sequence | set | frozenset | None):
        raise InputError(f"{name} must be a list, not {values!r}")
    return tuple(values or ())
