"""Checks a request against the model and the caches, so that a bad one never joins the batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import (
    InputError,
    brief_repr,
    in_field,
    past_context,
    prompt_too_long,
    require_integer,
)
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.units import format_bytes


@dataclass(frozen=True)
class Admission:
    """The limits of one engine, and the checks of a request against them."""

    spec: DecoderSpec
    context: int
    geometry: KvGeometry
    pages: int
    image_cells: int
    """The number of embeddings that the image cache holds."""

    def check_params(self, params: SamplingParams) -> None:
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            with in_field(name):
                self.token_ids(name, getattr(params, name) or ())
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name)) is not None:
                with in_field(name):
                    require_integer(name, count, 0, self.spec.vocab_size)

    def check_images(self, job: Job) -> None:
        cells = sum(job.image_cells.values())
        if cells > self.image_cells:
            needed, size = (
                format_bytes(n * self.spec.hidden_size * 4) for n in (cells, self.image_cells)
            )
            raise InputError(
                f"messages has images whose embeddings take {needed}, and the image cache holds "
                f"{size}: raise image_cache_bytes",
                field="messages",
            )

    def token_ids(self, name: str, values: Iterable[object]) -> list[int]:
        tokens = []
        for value in values:
            if type(value) is not int and (
                isinstance(value, bool) or not isinstance(value, Integral)
            ):
                raise InputError(f"{name} holds {brief_repr(value)}, which is not a token id")
            token = int(value)
            if not 0 <= token < self.spec.vocab_size:
                raise InputError(
                    f"{name} holds the token id {token}, "
                    f"and this model's ids run from 0 to {self.spec.vocab_size - 1}"
                )
            tokens.append(token)
        return tokens

    @in_field("prompt")
    def check_length(self, prompt: int) -> None:
        """Raises unless the context has room for a prompt of this many tokens, and a reply."""
        if prompt == 0:
            raise InputError("the prompt is empty")
        if prompt >= self.context:
            raise past_context(prompt, self.context)

    @in_field("prompt")
    def max_tokens(self, prompt: int, params: SamplingParams) -> int:
        """Returns the maximum length of the reply to a prompt of `prompt` tokens."""
        self.check_length(prompt)
        wanted = min(int(params.max_tokens or params.min_tokens or 1), self.context - prompt)
        # The last token is sampled but never cached.
        capacity = self.geometry.tokens_that_fit(self.pages, self.context - 1) + 1
        if prompt + wanted > capacity:
            raise prompt_too_long(
                f"its {prompt} tokens and a reply of {wanted} need "
                f"{format_bytes(self.geometry.bytes_for(prompt + wanted - 1))} of KV cache, and "
                f"the engine has {format_bytes(self.pages * self.geometry.page_bytes)}, so "
                "shorten them or raise kv_cache_bytes",
                capacity,
            )
        return capacity - prompt if params.max_tokens is None else wanted
