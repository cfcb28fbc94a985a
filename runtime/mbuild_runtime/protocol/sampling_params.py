"""How a request's tokens are chosen, and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mbuild_runtime.errors import (
    InputError,
    require_flag,
    require_integer,
    require_number,
    require_object,
    require_text,
)
from mbuild_runtime.protocol.json_schema import MAX_SCHEMA_BYTES

STRUCTURED_OUTPUT_FIELDS = ("json_schema", "regex", "choice", "grammar")
_LARGEST_FLOAT = 3e38
_MAX_STOPS, _MAX_STOP_LENGTH = 256, 1024


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Applied in this order: logit bias, penalties, temperature, top-k, top-p, min-p."""

    max_tokens: int | None = None
    """None runs until a stop, or until the context or the KV cache is full."""
    temperature: float = 1.0
    """0 takes the most likely token."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    """Subtracted from the logit of a token that is in the output."""
    frequency_penalty: float = 0.0
    """Subtracted once for each time that a token is in the output."""
    repetition_penalty: float = 1.0
    """Divides a positive logit, and multiplies a negative one, of a token in prompt or output."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    """The same seed gives the same tokens, whatever else the engine is doing."""
    logprobs: int | None = None
    """Report this many of the most likely tokens, and the chosen one."""
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    # At most one of these four holds the reply's text to a form.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In llguidance's dialect of Lark."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            require_integer("max_tokens", self.max_tokens, 1)
        require_number("temperature", self.temperature, 0, _LARGEST_FLOAT)
        require_integer("top_k", self.top_k, -1)
        if require_number("top_p", self.top_p, 0, 1) == 0:
            raise InputError("top_p must be above 0")
        require_number("min_p", self.min_p, 0, 1)
        require_number("presence_penalty", self.presence_penalty, -2, 2)
        require_number("frequency_penalty", self.frequency_penalty, -2, 2)
        require_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if self.seed is not None:
            require_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.logprobs is not None:
            require_integer("logprobs", self.logprobs, 0)
        require_flag("ignore_eos", self.ignore_eos)
        self._check_form()
        # Copies, so that a caller's later change cannot reach a running request.
        object.__setattr__(self, "logit_bias", self._checked_logit_bias())
        object.__setattr__(self, "stop", self._checked_stop())
        object.__setattr__(self, "stop_token_ids", self._checked_stop_token_ids())

    def _check_form(self) -> None:
        forms = {
            name: form
            for name in STRUCTURED_OUTPUT_FIELDS
            if (form := getattr(self, name)) is not None
        }
        if len(forms) > 1:
            raise InputError(f"{' and '.join(forms)} each give the reply's form: keep one")
        for name, form in forms.items():
            if name == "json_schema":
                require_object(name, form)
                continue
            if name == "choice" and (isinstance(form, str) or not _items(name, form)):
                raise InputError("choice must be a list of at least one string")
            texts = form if name == "choice" else [form]
            if sum(len(require_text(name, text).encode()) + 1 for text in texts) > MAX_SCHEMA_BYTES:
                raise InputError(f"{name} is larger than {MAX_SCHEMA_BYTES:,} bytes")

    def _checked_logit_bias(self) -> dict[int, float]:
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        return {
            require_integer("logit_bias's key", token, 0): require_number(
                f"logit_bias[{token}]", bias, -float("inf"), _LARGEST_FLOAT
            )
            for token, bias in (self.logit_bias or {}).items()
        }

    def _checked_stop(self) -> tuple[str, ...]:
        stops = (self.stop,) if isinstance(self.stop, str) else _items("stop", self.stop)
        if "" in stops:
            raise InputError("stop must not hold an empty string")
        texts = tuple(require_text(f"stop[{i}]", stop) for i, stop in enumerate(stops))
        if len(texts) > _MAX_STOPS or any(len(text) > _MAX_STOP_LENGTH for text in texts):
            raise InputError(
                f"stop takes {_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters at most"
            )
        return texts

    def _checked_stop_token_ids(self) -> tuple[int, ...]:
        tokens = _items("stop_token_ids", self.stop_token_ids)
        return tuple(require_integer("stop_token_ids' entry", token, 0) for token in tokens)


def _items(name: str, values: object) -> tuple[object, ...]:
    if not isinstance(values, Sequence | set | frozenset | None):
        raise InputError(f"{name} must be a list, not {values!r}")
    return tuple(values or ())
