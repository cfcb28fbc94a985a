"""Benchmark results: their table, JSON and plot, and their comparison with a baseline."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from mbuild_runtime.errors import MbuildError, require_number
from mbuild_runtime.utils.json_file import read_json_object

OURS = "mbuild"
_TITLES = {
    "tokens_per_second": "tokens/s",
    "first_token_median_ms": "first token, median ms",
    "first_token_p95_ms": "first token, p95 ms",
    "first_token_p99_ms": "first token, p99 ms",
    "inter_token_median_ms": "inter-token, median ms",
    "inter_token_p99_ms": "inter-token, p99 ms",
}
_COMPARED = ("tokens_per_second", "first_token_median_ms", "inter_token_median_ms")
"""The figures that can fail a run. A few dozen requests make the others too noisy."""


@dataclass(frozen=True)
class Row:
    server: str
    concurrency: int
    tokens_per_second: float
    first_token_median_ms: float
    first_token_p99_ms: float
    inter_token_median_ms: float
    inter_token_p99_ms: float
    first_token_p95_ms: float | None = None
    """An older results.json lacks this."""


@dataclass(frozen=True)
class Results:
    workload: dict[str, Any]
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json_object(path)
        try:
            for row in content["rows"]:
                figures = asdict(Row(**row))
                for key in _TITLES:
                    if figures[key] is not None or key != "first_token_p95_ms":
                        require_number(key, figures[key], 0, float("inf"))
            return cls(dict(content["workload"]), [Row(**row) for row in content["rows"]])
        except (KeyError, TypeError, ValueError):
            raise MbuildError(f"{path} is not a results.json from `mbuild bench`") from None

    def write(self, folder: Path) -> None:
        (folder / "results.json").write_text(json.dumps(asdict(self), indent=1) + "\n")
        self._plot(folder / "results.png")

    def table(self) -> str:
        lines = [["server", "concurrency", *_TITLES.values()]]
        for row in self.rows:
            lines.append(
                [row.server, str(row.concurrency), *(f"{getattr(row, k):.1f}" for k in _TITLES)]
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

    def ours(self) -> dict[int, Row]:
        return {row.concurrency: row for row in self.rows if row.server == OURS}

    def regressions(self, baseline: "Results", tolerance: float) -> Iterator[str]:
        """Describes each figure of mbuild's that is worse than the baseline."""
        for concurrency, row in self.ours().items():
            for key in _COMPARED:
                now, before = getattr(row, key), getattr(baseline.ours()[concurrency], key)
                slower = (
                    now < before * (1 - tolerance)
                    if key == "tokens_per_second"
                    else now > before * (1 + tolerance)
                )
                if slower:
                    change = f"went from {before:.1f} to {now:.1f}"
                    yield f"{_TITLES[key]} at concurrency {concurrency} {change}"

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(12, 3.6), layout="constrained")
        panels = [("tokens_per_second", "Tokens per second")]
        panels += [("first_token_median_ms", "First token, ms (dotted: p99)")]
        panels += [("inter_token_median_ms", "Inter-token, ms (dotted: p99)")]
        levels = sorted({row.concurrency for row in self.rows})
        for axes, (key, title) in zip(figure.subplots(1, 3), panels, strict=True):
            for server in dict.fromkeys(row.server for row in self.rows):
                rows = sorted(
                    (r for r in self.rows if r.server == server), key=lambda r: r.concurrency
                )
                across = [row.concurrency for row in rows]
                [line] = axes.plot(across, [getattr(row, key) for row in rows], "o-", label=server)
                if "median" in key:
                    tail = [getattr(row, key.replace("median", "p99")) for row in rows]
                    axes.plot(across, tail, ".:", color=line.get_color())
            axes.set(title=title, xlabel="Concurrency", xscale="log", ylim=(0, None))
            axes.set_xticks(levels, list(map(str, levels)))
            axes.minorticks_off()
        figure.axes[0].legend()
        figure.savefig(path, dpi=80)
