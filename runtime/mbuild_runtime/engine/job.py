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
    """A request that has passed every check."""

    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: frozenset[int]
    grammar: CompiledGrammar | None = None
    output_format: OutputFormat | None = None
    images: Sequence[ImagePlacement] = ()

    @property
    def text_prompt(self) -> list[int]:
        """Without its images."""
        edges = [0, *(edge for image in self.images for edge in (image.start, image.end)), None]
        return [t for a, b in zip(edges[::2], edges[1::2], strict=True) for t in self.prompt[a:b]]

    @cached_property
    def image_cells(self) -> dict[bytes, int]:
        """By each different image's key."""
        return {image.picture.key: image.picture.cells for image in self.images}
