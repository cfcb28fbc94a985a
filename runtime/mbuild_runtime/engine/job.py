"""A request that is ready for the step loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mbuild_runtime.chat.output_parser import OutputFormat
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

    @property
    def text_prompt(self) -> list[int]:
        """The prompt without its image tokens."""
        tokens, start = [], 0
        for placement in self.images:
            tokens += self.prompt[start : placement.start]
            start = placement.end
        return tokens + self.prompt[start:]

    @cached_property
    def image_cells(self) -> dict[bytes, int]:
        """The number of cells in each distinct image, by the image's key."""
        return {placement.image.key: placement.image.cells for placement in self.images}
