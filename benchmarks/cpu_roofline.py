"""Measures this machine's peak bandwidth and FLOP rate, and each kernel's share of its roofline.

Kernels are timed in place, inside real steps of the engine in FOLDER. A shared machine's limits
drift, so they are measured again after each step, and a share is the median of the steps' shares.
"""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from mbuild_runtime import _core
from mbuild_runtime.executors.cpu import executor as cpu
from mbuild_runtime.executors.cpu.fusion import fuse_swiglu
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.program import Instruction, Program
from mbuild_runtime.utils import host
from processor import processor_name

FLAGS = {
    "amx": ["-mamx-tile", "-mamx-bf16", "-mavx512f"],
    "avx512_bf16": ["-mavx512bf16", "-mavx512vnni"],
    "avx512_vnni": ["-mavx512vnni"],
    "avx512": ["-mavx512bw"],
    "avx2_vnni": ["-mavxvnni"],
    "avx2": ["-mavx2"],
}
# Sequences, the tokens that each has behind it, and its rows in the step.
STEPS = {
    "decode_1": (1, 128, 1),
    "decode_1 at 4,096": (1, 4096, 1),
    "decode_16": (16, 128, 1),
    "prefill_512": (1, 0, 512),
    "prefill_512 at 4,096": (1, 3584, 512),
}
SHORT = 128
"""The most tokens that a step of `--short` has behind it."""
ATTENTION = "PagedWindowAttention"


class Rates(NamedTuple):
    bytes: float
    floats: float
    integers: float


class Limits:
    def __init__(self, kernels: str, threads: int) -> None:
        with tempfile.TemporaryDirectory() as work:
            source, library = Path(__file__).with_name("roofline.cpp"), f"{work}/roofline.so"
            compiler = [os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC", "-mfma"]
            subprocess.run([*compiler, *FLAGS[kernels], source, "-o", library], check=True)
            self._loops = ctypes.CDLL(library)
        self._loops.read_bytes.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
        for loop in (self._loops.multiply, self._loops.multiply_bytes):
            loop.argtypes, loop.restype = [ctypes.c_int64], ctypes.c_int64
        self._memory, self._threads = np.ones(2**30 + 64, np.uint8), threads

    def now(self) -> Rates:
        """Returns the best of a few rates of each kind, for each second."""
        time.sleep(0.01)  # until the engine's threads have stopped spinning
        return Rates(
            max(self._rate(partial(self._read, streams)) for streams in (1, 2, 4, 8)),
            max(self._rate(lambda _: self._loops.multiply(10**7)) for _ in range(2)),
            max(self._rate(lambda _: self._loops.multiply_bytes(10**7)) for _ in range(2)),
        )

    def _read(self, streams: int, thread: int) -> int:
        share, address = 2**30 // self._threads // 64 * 64, self._memory.ctypes.data
        self._loops.read_bytes(address + -address % 64 + thread * share, share, streams)
        return share

    def _rate(self, work: Callable[[int], int]) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            start = time.perf_counter()
            return sum(pool.map(work, range(self._threads))) / (time.perf_counter() - start)


@dataclass
class TimedEngine:
    folder: EngineFolder
    kernels: str
    threads: int

    def __post_init__(self) -> None:
        spec, self.weights = self.folder.spec, self.folder.weights()
        self.program = fuse_swiglu(Program.read(self.folder.target(cpu.TARGET, cpu.TARGET_VERSION)))
        self.geometry = KvGeometry(spec)
        pause = Instruction("Yield", [0], [], {}, [])
        paused = [one for each in self.program.instructions for one in (each, pause)]
        self.executor = cpu.CpuExecutor(
            spec,
            replace(self.program, instructions=paused),
            self.weights,
            kernels=self.kernels,
            threads=self.threads,
            pages=self.geometry.max_pages(8192),
            max_batch_tokens=512,
        )

    def steps(self, sequences: int, behind: int, rows: int) -> Iterator[list[float]]:
        """Yields the seconds of each instruction, in each step of that shape."""
        scheduler = _core.Scheduler(self.executor.pages, self.geometry.windows, 512, 16, False)
        for request in range(sequences):
            prompt = np.random.randint(100, 40000, behind + rows).tolist()
            scheduler.add(request, prompt, len(prompt) + 24)
        step = scheduler.plan()
        while len(step.tokens) != sequences * rows or step.positions[0] < behind:
            list(self.executor.forward_in_parts(step, None))
            spans = step.sample_spans()
            scheduler.commit([[7] * (request in spans) for request in step.requests])
            step = scheduler.plan()
        for _ in range(9 if rows == 1 else 5):
            times = [time.perf_counter()]
            times += (time.perf_counter() for _ in self.executor.forward_in_parts(step, None))
            yield [end - start for start, end in pairwise(times)]

    def work(self, each: Instruction, sequences: int, behind: int, rows: int) -> tuple[int, int]:
        """Returns the bytes that the instruction must read from memory, and its operations."""
        spec = self.folder.spec
        if each.op == ATTENTION:
            keys = min(behind + rows // 2, int(each.attributes["window"]) or 2**62)
            key_bytes = 2 * spec.kv_heads * spec.head_dim * (1 if spec.kv_dtype == "fp8" else 2)
            pairs = sequences * rows * keys
            return sequences * keys * key_bytes, 4 * pairs * spec.heads * spec.head_dim
        if not each.op.endswith("Gemm"):
            return 0, 0
        rows = 1 if self.program.buffers[each.buffers[0]].per_sample else rows
        size = sum(self.weights[name].nbytes for name in each.weights)
        return size, self.program.gemm_flops(each, sequences * rows)

    def peak(self, each: Instruction, floats: float, integers: float) -> float:
        """Without VNNI, a product with a whole byte takes two multiplications."""
        if "Int8" in each.op and self.kernels in ("avx2", "avx512"):
            return integers / 2
        return integers if each.op.endswith(("Int4Gemm", "Int8Gemm", "Nvfp4Gemm")) else floats

    def totals(
        self, shape: tuple[int, int, int], seconds: list[float], rates: Rates
    ) -> dict[str, list[float]]:
        """Returns the seconds that each kernel took in one step, and the fewest that it could."""
        totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
        timed = list(zip(self.program.instructions, seconds, strict=True))
        # The GEMMs prefetch, and so may read faster than the plain loop that measures bandwidth.
        gemms = [(self.work(i, *shape)[0], taken) for i, taken in timed if i.op.endswith("Gemm")]
        sizes, times = zip(*gemms, strict=True)
        bandwidth = max(rates.bytes, sum(sizes) / sum(times))
        for each, taken in timed:
            size, operations = self.work(each, *shape)
            peak = self.peak(each, rates.floats, rates.integers)
            for name in (self.label(each), "whole step"):
                totals[name][0] += taken
                totals[name][1] += max(size / bandwidth, operations / peak)
        return totals

    def label(self, each: Instruction) -> str:
        if each.op.endswith("Gemm"):
            return f"{each.op} {'x'.join(map(str, self.program.weights[each.weights[0]].shape))}"
        return each.op if each.op == ATTENTION else "the rest"


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--executor", type=click.Choice(list(FLAGS)))
@click.option("--short", is_flag=True, help="Leave out the steps with a long context.")
def main(folder: Path, executor: str | None, short: bool) -> None:
    shapes = {name: shape for name, shape in STEPS.items() if not short or shape[1] <= SHORT}
    kernels, threads = cpu.choose_kernels(executor), host.usable_threads()
    engine, cells = TimedEngine(EngineFolder(folder), kernels, threads), defaultdict(list)
    limits, seen = Limits(kernels, threads), []
    for shape in shapes.values():
        runs = []
        for seconds in engine.steps(*shape):
            seen.append(limits.now())
            runs.append(engine.totals(shape, seconds, seen[-1]))
        for name in runs[0]:
            taken = statistics.median(run[name][0] for run in runs)
            share = statistics.median(run[name][1] / run[name][0] for run in runs)
            cells[name].append(f"{taken * 1e3:.1f}" + (f" ({share:.0%})" if share else ""))
    bandwidth, flops, integer_ops = map(statistics.median, zip(*seen, strict=True))
    print(f"{processor_name()}: {bandwidth / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s, ", end="")
    print(f"{integer_ops / 1e9:.0f} billion integer operations a second\n")
    print(f"| Milliseconds (share of the roofline) | {' | '.join(shapes)} |")
    print("|---" * (len(shapes) + 1) + "|")
    for name in sorted(cells, key=str.islower):
        print(f"| {name} | {' | '.join(cells[name])} |")


if __name__ == "__main__":
    main()
