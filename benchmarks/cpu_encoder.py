"""Small 3.1's encoder and projector at full size, with random weights, beside transformers.

Each figure comes from a process of its own. Memory is its peak, less what it held beforehand.
Times are medians of three rounds, and the roofline is the best rate that is seen between them.
"""

import json
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch

from cpu_roofline import Limits
from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.locate import locate
from mbuild.graph.inject import inject_encoder_plugins
from mbuild.graph.join import join
from mbuild.graph.lowering import lower
from mbuild.graph.trace import trace_encoder_parts
from mbuild.output.weights import stored_types
from mbuild_runtime import _core
from mbuild_runtime.executors.cpu.encoder import CpuEncoder
from mbuild_runtime.executors.cpu.executor import choose_kernels
from mbuild_runtime.images.patches import cut_into_patches, pack
from mbuild_runtime.utils import host
from mbuild_runtime.utils.arrays import Floats
from processor import processor_name
from random_weights import random_weights

CONFIG = Path(__file__).parents[1] / "tests/configs/Mistral-Small-3.1-24B-Instruct-2503"
CELL = 28
Encode = Callable[[Floats], int]
"""Encodes an image. Only mbuild's returns the number of operations."""


def ours(layers: int, executor: str | None) -> Encode:
    spec = Checkpoint(locate(str(CONFIG), weights=False)).spec
    assert spec.vision is not None
    vision = replace(spec.vision, layers=layers)
    graph = inject_encoder_plugins(join(trace_encoder_parts(vision, spec.hidden_size)), vision)
    program = lower(graph.graph)
    shared = random_weights({name: stored_types(spec)[name] for name in program.weights})
    weights = {name: weight.copy() for name, weight in shared.items()}  # or they would stay cached
    core = _core.CpuExecutor(
        choose_kernels(executor), host.usable_threads(), 1, 1, 1, 16, False, [0], 1
    )
    encoder = CpuEncoder(core, program, weights, vision.cell_patches)
    return lambda image: sum(encoder.encode(pack([cut_into_patches(image, vision)])))


def theirs(layers: int, dtype: str) -> Encode:
    import transformers

    config = json.loads((CONFIG / "config.json").read_bytes())
    config["vision_config"]["num_hidden_layers"] = layers
    config["text_config"] |= {"num_hidden_layers": 0, "vocab_size": 16}
    classes: Any = transformers
    model = classes.Mistral3Model(classes.Mistral3Config(**config)).to(getattr(torch, dtype)).eval()

    @torch.inference_mode()
    def encode(image: Floats) -> int:
        pixels = torch.from_numpy(image)[None].to(model.dtype)
        model.get_image_features(pixels, image_sizes=torch.tensor([image.shape[1:]]))
        return 0

    return encode


def resident(key: str) -> float:
    found = re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else 0


class Run(NamedTuple):
    seconds: float
    mebibytes: float
    operations: int


def measure(make: Callable[..., Encode], options: tuple[Any, ...], size: tuple[int, int]) -> Run:
    encode, generator = make(*options), np.random.default_rng(0)
    encode(generator.standard_normal((3, CELL, 2 * CELL), np.float32))
    width, height = (-(-side // CELL) * CELL for side in size)
    image = generator.standard_normal((3, height, width), np.float32)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    operations = encode(image)
    return Run(time.perf_counter() - start, resident("VmHWM") - before, operations)


def alone(*arguments: Any) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


@click.command(help=__doc__)
@click.option("--layers", default=24, help="Fewer, where transformers' BF16 is very slow.")
@click.option("--dtype", default="bfloat16", show_default=True, help="transformers' type.")
@click.option("--executor")
@click.option("--memory", is_flag=True, help="Instead, show how memory grows with the image.")
def main(layers: int, dtype: str, executor: str | None, memory: bool) -> None:
    if memory:
        for side in (784, 1092, 1540):  # no layer keeps anything, so two show the peak
            run = alone(ours, (2, executor), (side, side))
            print(f"{(side // 14) ** 2:,} patches: {run.mebibytes:.0f} MiB", flush=True)
        return
    limits = Limits(choose_kernels(executor), host.usable_threads())
    runs, peers, peak = [], [], 0.0
    for _ in range(3):
        runs.append(alone(ours, (layers, executor), (1024, 768)))
        peak = max(peak, limits.now().floats)
        peers.append(alone(theirs, (layers, dtype), (1024, 768)))
    seconds, peer = (statistics.median(run.seconds for run in each) for each in (runs, peers))
    print(f"{processor_name()}, 1024 x 768, {layers} layers")
    print(f"mbuild: {seconds:.1f} s, {runs[0].operations / seconds / peak:.0%} of the roofline")
    print(f"transformers {dtype}: {peer:.1f} s ({peer / seconds:.2f}x)")


if __name__ == "__main__":
    main()
