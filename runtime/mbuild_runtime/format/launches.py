"""launches.json: a GPU target's kernels, and every launch that its executor can make."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from mbuild_plugins import gpu
from mbuild_plugins.gpu.launch import Kernel, Launch, Symbol, Tactic
from mbuild_runtime.format.program import Buffer
from mbuild_runtime.format.tensor_file import TensorType

LAUNCHES = "launches.json"
GPU_TARGET_VERSION = 2
"""Raised when this file's format changes, or the meaning of a symbol."""


@cache
def kernel_fingerprint() -> str:
    """A hash of the kernels and launchers, so that a target from before a fix is never run."""
    root = Path(gpu.__file__).parent
    sources = sorted([*root.glob("kernels/*.py"), *root.glob("launchers/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def shape_name(rows: int, decoding: bool = False) -> str:
    return f"{rows} decoding" if decoding else str(rows)


@dataclass(frozen=True)
class Cubin:
    entry: str
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Op:
    """What all the instructions of one op, size and setting share, such as every layer's `down`."""

    kind: str
    buffers: dict[str, Buffer]
    weights: dict[str, TensorType]
    """Both by their names in the schema."""
    attributes: dict[str, float]
    tactics: dict[str, list[Tactic]]
    """By shape name."""
    measured: dict[str, str]
    """By shape name, the tactic that was fastest on the target's SKU, where that is known."""

    def shape(self, rows: int, sequences: int) -> str:
        """The name of its shape in a step of this size."""
        if self.buffers["out"].per_sample:
            return shape_name(sequences)
        return shape_name(rows, rows == sequences and "kv_heads" in self.attributes)


class Use(NamedTuple):
    """One instruction's op. A collective has none."""

    op: str | None
    next_adds_splits: bool = False


@dataclass(frozen=True)
class StoredLaunches:
    ops: dict[str, Op]
    graphs: dict[str, list[Use]]
    helpers: dict[str, Launch]
    """The launches outside the graphs, which sample and unpack weights."""
    cubins: dict[Kernel, Cubin]

    def kernels(self) -> list[Kernel]:
        tactics = (t for op in self.ops.values() for each in op.tactics.values() for t in each)
        launches = [*(launch for t in tactics for launch in t.launches), *self.helpers.values()]
        return list({launch.kernel.key: launch.kernel for launch in launches}.values())

    def write(self, folder: Path) -> None:
        def launch(each: Launch) -> list[Any]:
            return [each.kernel.key, each.grid, each.arguments]

        content = {
            "kernels": {k.key: [asdict(k), asdict(cubin)] for k, cubin in self.cubins.items()},
            "ops": self.ops,
            "graphs": self.graphs,
            "helpers": self.helpers,
        }
        text = json.dumps(
            content,
            separators=(",", ":"),
            default=lambda value: launch(value) if isinstance(value, Launch) else vars(value),
        )
        (folder / LAUNCHES).write_text(text)

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = json.loads((folder / LAUNCHES).read_bytes())
        kernels = {key: _kernel(**kernel) for key, (kernel, _) in content["kernels"].items()}

        def launch(key: str, grid: list[Any], arguments: list[Any]) -> Launch:
            return Launch(kernels[key], _with_symbols(grid), _with_symbols(arguments))

        def tactic(launches: list[Any], **rest: Any) -> Tactic:
            return Tactic(launches=tuple(launch(*each) for each in launches), **rest)

        def op(buffers: Any, weights: Any, tactics: Any, **rest: Any) -> Op:
            return Op(
                buffers={role: Buffer(**buffer) for role, buffer in buffers.items()},
                weights={r: TensorType(w["dtype"], tuple(w["shape"])) for r, w in weights.items()},
                tactics={shape: [tactic(**t) for t in each] for shape, each in tactics.items()},
                **rest,
            )

        return cls(
            {name: op(**fields) for name, fields in content["ops"].items()},
            {graph: [Use(*use) for use in uses] for graph, uses in content["graphs"].items()},
            {name: launch(*each) for name, each in content["helpers"].items()},
            {kernels[key]: Cubin(**cubin) for key, (_, cubin) in content["kernels"].items()},
        )


def _kernel(parameters: Any, constants: Any, **rest: Any) -> Kernel:
    pairs: Any = (tuple(map(tuple, each)) for each in (parameters, constants))
    return Kernel(parameters=next(pairs), constants=next(pairs), **rest)


def _with_symbols(stored: list[Any]) -> tuple[Any, ...]:
    return tuple(Symbol(*each) if isinstance(each, list) else each for each in stored)
