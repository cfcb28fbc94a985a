"""Checks a request against the model and the caches, so that a bad one never joins the batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import ContextError, InputError, in_field, require_integer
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

    def check(self, prompt: Iterable[object], params: SamplingParams) -> Job:
        with in_field("prompt"):
            tokens = self._token_ids("the prompt", prompt)
            max_tokens = self._max_tokens(len(tokens), params)
        with in_field("logit_bias"):
            self._token_ids("logit_bias", params.logit_bias)
        with in_field("stop_token_ids"):
            stop_tokens = self._token_ids("stop_token_ids", params.stop_token_ids)
        if params.logprobs is not None:
            with in_field("logprobs"):
                require_integer("logprobs", params.logprobs, 0, self.spec.vocab_size)
        if not params.ignore_eos:
            stop_tokens += self.spec.eos_token_ids
        return Job(tokens, params, max_tokens, frozenset(stop_tokens))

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

    def _token_ids(self, name: str, values: Iterable[object]) -> list[int]:
        tokens = []
        for value in values:
            if type(value) is not int and (
                isinstance(value, bool) or not isinstance(value, Integral)
            ):
                raise InputError(f"{name} holds {value!r}, which is not a token id")
            token = int(value)
            if not 0 <= token < self.spec.vocab_size:
                raise InputError(
                    f"{name} holds the token id {token}, "
                    f"and this model's ids run from 0 to {self.spec.vocab_size - 1}"
                )
            tokens.append(token)
        return tokens

    def _max_tokens(self, prompt: int, params: SamplingParams) -> int:
        """Returns the maximum length of the reply to a prompt of `prompt` tokens."""
        if prompt == 0:
            raise InputError("the prompt is empty")
        if prompt >= self.context:
            raise ContextError(
                f"the prompt has {prompt} tokens, and the context is {self.context}, "
                "which must also hold the reply"
            )
        wanted = min(int(params.max_tokens or 1), self.context - prompt)
        # The last token is sampled but never cached.
        room = self.geometry.tokens_that_fit(self.pages, self.context - 1) + 1 - prompt
        if wanted > room:
            raise InputError(
                f"the prompt of {prompt} tokens and a reply of {wanted} need "
                f"{format_bytes(self.geometry.bytes_for(prompt + wanted - 1))} of KV cache, and "
                f"the engine has {format_bytes(self.pages * self.geometry.page_bytes)}: "
                "raise kv_cache_bytes"
            )
        return room if params.max_tokens is None else wanted
