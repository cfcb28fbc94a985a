"""An image's tokens: for each row of cells, an [IMG] a cell and then [IMG_BREAK], or [IMG_END]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mbuild_runtime.images.loader import InputImage

MAX_IMAGES = 64


@dataclass(frozen=True)
class ImageTokens:
    cell: int
    row_end: int
    end: int


@dataclass(frozen=True)
class ImagePlacement:
    picture: "InputImage"
    start: int
    """Its first token's position in the prompt."""

    @property
    def end(self) -> int:
        return self.start + self.picture.rows * (self.picture.columns + 1)

    def cells_before(self, position: int) -> int:
        tokens = min(max(position, self.start), self.end) - self.start
        return tokens - tokens // (self.picture.columns + 1)

    def fill(self, prompt: list[int], token: int) -> None:
        """Writes `token` over each of its cells."""
        columns = self.picture.columns
        for row in range(self.picture.rows):
            first = self.start + row * (columns + 1)
            prompt[first : first + columns] = [token] * columns


def place(
    prompt: list[int], pictures: Sequence["InputImage"], ids: ImageTokens
) -> tuple[list[int], list[ImagePlacement]]:
    """`prompt` has one [IMG] for each picture, which becomes its whole grid."""
    tokens: list[int] = []
    placed: list[ImagePlacement] = []
    for token in prompt:
        if token != ids.cell:
            tokens.append(token)
            continue
        picture = pictures[len(placed)]
        placed.append(ImagePlacement(picture, len(tokens)))
        tokens += ([ids.cell] * picture.columns + [ids.row_end]) * picture.rows
        tokens[-1] = ids.end
    return tokens, placed
