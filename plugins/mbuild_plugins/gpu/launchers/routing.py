"""How the rows of a GEMM are divided among experts, as far as that is known before the step."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from mbuild_plugins.gpu.launch import ceil_div


@dataclass(frozen=True)
class Routing:
    """The usual figures assume that each token chooses its experts uniformly at random."""

    tokens: int
    chosen: int
    experts: int

    @property
    def pairs(self) -> int:
        return self.tokens * self.chosen

    @property
    def usual_experts(self) -> float:
        """How many experts have at least one token."""
        return self.experts * (1 - (1 - self.chosen / self.experts) ** self.tokens)

    @property
    def usual_rows(self) -> int:
        """The rows of an expert that is somewhat busier than the mean."""
        mean = self.pairs / self.experts
        return min(math.ceil(mean + math.sqrt(mean)), self.tokens)

    def likely_tiles(self, height: int) -> range:
        """Returns the totals of tiles of `height` rows that are within a deviation of the mean."""
        mean, busy = self.pairs / self.experts, self.usual_experts
        rows = NormalDist(mean, math.sqrt(mean * (1 - self.chosen / self.experts)) or 1e-9)
        # The chance that an expert needs a second tile, a third, and so on.
        chances = [1 - rows.cdf(full + 0.5) for full in range(height, self.tokens, height)]
        tiles = busy + self.experts * sum(chances)
        variance = max(min(self.pairs, self.experts) - busy, 0)
        deviation = math.sqrt(variance + self.experts * sum(p * (1 - p) for p in chances))
        most = min(round(tiles + deviation), self.max_tiles(height))
        return range(min(max(round(tiles - deviation), 1), most), most + 1)

    def max_tiles(self, height: int) -> int:
        """Returns the most tiles that any choice needs. Each expert's last may have one row."""
        busy = min(self.experts, self.pairs)
        return min(busy + (self.pairs - busy) // height, busy * ceil_div(self.tokens, height))
