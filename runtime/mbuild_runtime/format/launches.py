"""launches.json, which lists a GPU target's kernels and every launch that its executor can make."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from mbuild_plugins import gpu
from mbuild_plugins.gpu.launch import Kernel, Launch, Tactic
from mbuild_plugins.schemas import SCHEMAS
from mbuild_runtime.format.program import Buffer
from mbuild_runtime.format.tensor_file import TensorType

LAUNCHES = "launches.json"
GPU_TARGET_VERSION = 2
"""Increase this when the format of launches.json changes, or the meaning of a symbol."""


@cache
def kernel_fingerprint() -> str:
    """Hashes the kernels and launchers, so that a target from before a fix is never run."""
    root = Path(gpu.__file__).parent
    sources = sorted([*root.glob("kernels/*.py"), *root.glob("launchers/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def shape_name(rows: int, decoding: bool = False) -> str:
    return f"{rows} decoding" if decoding else str(rows)


@dataclass(frozen=True)
class Cubin:
    """What launching a compiled kernel needs to know about it."""

    entry: str
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Op:
    """What all the instructions of one op, size and setting share, such as every layer's `down`."""

    kind: str
    buffers: dict[str, Buffer]
    weights: dict[str, TensorType]
    """The buffers and the weights are keyed by their names in the schema."""
    attributes: dict[str, int | float]
    tactics: dict[str, list[Tactic]]
    """The candidate tactics, by shape name."""
    measured: dict[str, str]
    """The tactic that was fastest on the target's SKU, by shape name, where that is known."""

    @property
    def paged(self) -> bool:
        """Whether it is an attention that uses the KV cache."""
        return "kv_pool" in SCHEMAS[self.kind].step

    def shape(self, rows: int, sequences: int) -> str:
        """Returns the name of the op's shape in a step of this size."""
        if self.buffers["out"].per_sample:
            return shape_name(sequences)
        return shape_name(rows, rows == sequences and self.paged)


class Use(NamedTuple):
    """The name of one instruction's op, which is None for a collective."""

    op: str | None
    next_adds_splits: bool = False
    """Whether the next instruction adds up the partial sums if this one is a split GEMM."""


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
        """Each kernel is written once, and a launch refers to it by its key."""
        kernels = {k.key: [asdict(k), asdict(cubin)] for k, cubin in self.cubins.items()}
        content = {**vars(self), "cubins": kernels}
        text = json.dumps(
            content,
            separators=(",", ":"),
            default=lambda value: value.key if isinstance(value, Kernel) else vars(value),
        )
        (folder / LAUNCHES).write_text(text)

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = msgspec.json.decode((folder / LAUNCHES).read_bytes())
        cubins = {k: (_kernel(**a), Cubin(**b)) for k, (a, b) in stored["cubins"].items()}
        by_shape = (each for op in stored["ops"].values() for each in op["tactics"].values())
        launches = (each for tactics in by_shape for t in tactics for each in t["launches"])
        for launch in (*launches, *stored["helpers"].values()):
            launch["kernel"] = cubins[launch["kernel"]][0]
        return replace(msgspec.convert(stored | {"cubins": {}}, cls), cubins=dict(cubins.values()))


def _kernel(parameters: Any, constants: Any, **rest: Any) -> Kernel:
    return Kernel(
        parameters=tuple(map(tuple, parameters)), constants=tuple(map(tuple, constants)), **rest
    )
