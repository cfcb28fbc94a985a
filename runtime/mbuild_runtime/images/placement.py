"""Places images in a prompt.

Each row of an image is one [IMG] for each cell, and then [IMG_BREAK]. The last row has [IMG_END].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mbuild_runtime.errors import InputError

if TYPE_CHECKING:
    from mbuild_runtime.images.loader import InputImage

MAX_IMAGES = 64


@dataclass(frozen=True)
class ImageTokens:
    """The token ids of [IMG], [IMG_BREAK] and [IMG_END]."""

    cell: int
    row_end: int
    end: int


@dataclass(frozen=True)
class ImagePlacement:
    image: "InputImage"
    start: int
    """The position of the image's first token in the prompt."""

    @property
    def end(self) -> int:
        return self.start + self.image.rows * (self.image.columns + 1)

    def cells_before(self, position: int) -> int:
        """Returns how many of the image's cells come before this position in the prompt."""
        tokens = min(max(position, self.start), self.end) - self.start
        return tokens - tokens // (self.image.columns + 1)

    def fill(self, prompt: list[int], token: int) -> None:
        """Writes `token` over each of the image's cells in the prompt."""
        columns = self.image.columns
        for row in range(self.image.rows):
            first = self.start + row * (columns + 1)
            prompt[first : first + columns] = [token] * columns


def place(
    prompt: list[int], images: Sequence["InputImage"], ids: ImageTokens
) -> tuple[list[int], list[ImagePlacement]]:
    """Expands each [IMG] of the prompt into the whole grid of the next image."""
    if (marks := prompt.count(ids.cell)) != len(images):
        raise InputError(f"the prompt has {marks} [IMG] tokens for {len(images)} images")
    tokens: list[int] = []
    placed: list[ImagePlacement] = []
    for token in prompt:
        if token != ids.cell:
            tokens.append(token)
            continue
        image = images[len(placed)]
        placed.append(ImagePlacement(image, len(tokens)))
        tokens += ([ids.cell] * image.columns + [ids.row_end]) * image.rows
        tokens[-1] = ids.end
    return tokens, placed
