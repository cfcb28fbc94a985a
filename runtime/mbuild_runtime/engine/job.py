"""A request that is ready for the step loop."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mbuild_runtime.chat.output_parser import OutputFormat
from mbuild_runtime.engine.token_bans import TokenBans
from mbuild_runtime.grammar.matcher import CompiledGrammar
from mbuild_runtime.images.placement import ImagePlacement
from mbuild_runtime.protocol.sampling_params import SamplingParams


@dataclass(frozen=True)
class Job:
    """A request that is tokenized and has passed every check."""

    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: frozenset[int]
    grammar: CompiledGrammar | None = None
    output_format: OutputFormat | None = None
    images: Sequence[ImagePlacement] = ()
    truncated: bool = False
    """Whether `truncate_prompt_tokens` has cut the prompt."""
    silent_stop_token: int | None = None
    """A stop token that is left out of the text even with `include_stop_str_in_output`."""
    bans: TokenBans | None = None
    compact_logprobs: bool = False
    """Whether the result's log-probabilities are a `LogprobTable` instead of a list."""

    @property
    def text_prompt(self) -> list[int]:
        """The prompt without its image tokens."""
        tokens, start = [], 0
        for placement in self.images:
            tokens += self.prompt[start : placement.start]
            start = placement.end
        return tokens + self.prompt[start:]

    @cached_property
    def salt(self) -> tuple[int, ...] | None:
        """The digest of `cache_salt`, as the scheduler takes it."""
        if self.params.cache_salt is None:
            return None
        return struct.unpack("8i", hashlib.sha256(self.params.cache_salt.encode()).digest())

    @cached_property
    def image_cells(self) -> dict[bytes, int]:
        """The number of cells in each distinct image, by the image's key."""
        return {placement.image.key: placement.image.cells for placement in self.images}
