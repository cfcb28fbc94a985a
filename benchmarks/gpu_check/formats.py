"""Checks and times the kernels of the grouped weight formats, which it compiles on the host."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from gpu_check.beside_torch import compare, gemm_settings
from gpu_check.kernels import assert_right_results
from gpu_check.layers import LooseLayers, checked_trials, weight_types
from mbuild.targets.gpu_graph import takes_fp8_input
from mbuild.tune import bench
from mbuild.tune.cases import Case, gemm_case, rowwise_case
from mbuild_plugins import schemas
from mbuild_plugins.gpu.launchers.call import TargetConfig
from mbuild_plugins.gpu.skus import Sku
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime.executors.gpu.buckets import LARGEST, Bucket
from mbuild_runtime.executors.gpu.cuda import Gpu
from mbuild_runtime.format.launches import Op, StoredLaunches
from mbuild_runtime.format.program import Buffer

FORMATS = (
    "int4_g32_u8_asym",  # --quantize int4
    "int8_g32_u8",  # --quantize int8
    "int4_g128_bf16",  # compressed-tensors' W4A16
    "int4_g128_f16_asym",  # AWQ and GPTQ
    "int8_channel_bf16",  # compressed-tensors' INT8
    "nvfp4",
    "fp8_g128_f32",
)
LAYERS = {
    "qkv": (6144, 5120),
    "out": (5120, 4096),
    "gate_up": (65536, 5120),
    "down": (5120, 32768),
}
"""The outputs and inputs of Small 3.1's linear layers."""
Layers = Mapping[str, tuple[int, int]]
_TIMED_ROWS = ("1", "16", "64", "512", "2048")


def launches_for(
    sku: Sku,
    formats: Iterable[str],
    layers: Layers = LAYERS,
    largest: Bucket = LARGEST,
) -> StoredLaunches:
    """Returns what a target would store for these layers, and for an embedding, in each format."""
    loose = LooseLayers()

    def add(op: str, name: str, layer: str, buffers: list[Buffer]) -> None:
        weight_format = WEIGHT_FORMATS[name]
        loose.add(
            op, buffers, weight_types(weight_format, *layers[layer]), weight_format.attributes
        )

    for name in formats:
        if name in schemas.EMBEDDING_FORMATS:  # a table with the shape of the first layer
            layer = next(iter(layers))
            add(schemas.INT8_EMBEDDING.name, name, layer, [Buffer("F32", layers[layer][1], False)])
        for layer, (outputs, inputs) in layers.items():
            op, reads = WEIGHT_FORMATS[name].op_name, [Buffer("BF16", inputs, False)]
            if sku.architecture.fp8 and takes_fp8_input(op, WEIGHT_FORMATS[name].attributes):
                op = schemas.BLOCK_W8A8_GEMM.name
                reads = [Buffer("F8_E4M3", inputs, False), Buffer("F32", 1, False)]
            if layer == "gate_up":
                op, outputs = schemas.GATED[op].name, outputs // 2
            add(op, name, layer, [*reads, Buffer("BF16", outputs, False)])
    return loose.launches(TargetConfig(sku, "BF16", 1), largest)


def check_formats(gpu: Gpu, sku: Sku, report: dict[str, Any], *, small: bool) -> None:
    sizes: Any = (FORMATS[:1], {"down": (64, 256)}, Bucket(1, 1)) if small else (FORMATS,)
    launches = launches_for(sku, *sizes)
    report["cubins"] = len(launches.kernels())

    def make_case(op: Op, shape: str) -> Case:
        if op.kind.endswith("Gemm"):
            return gemm_case(op, int(shape), cold_bytes=bench.COLD_BYTES * (not small))
        return rowwise_case(op, int(shape))

    def timed(op: Op) -> set[str]:
        return op.tactics.keys() & _TIMED_ROWS if op.kind.endswith("Gemm") else set()

    timings = report.setdefault("beside torch", [])
    for name, op, shape, trial in checked_trials(gpu, sku, launches, make_case, timed, report):
        timings.append({"op": name, "rows": shape} | _timing(trial, op, shape))
    assert_right_results(report)


def _timing(trial: bench.Trial, op: Op, shape: str) -> dict[str, Any]:
    """Times the fastest tactic beside torch's BF16 matmul."""
    timers = {tactic.name: trial.timer(tactic) for tactic in op.tactics[shape]}
    _, best = min(zip(bench.median_seconds([*timers.values()]), timers, strict=True))
    figures = compare(timers[best], partial(gemm_settings, trial.case))
    size = sum(each.nbytes for each in op.weights.values())
    return {"tactic": best, **figures, "GB/s of weights": size / figures["us"] / 1e3}
