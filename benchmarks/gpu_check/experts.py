"""Checks and times experts and latent attention, which it compiles on the host."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gpu_check.kernels import assert_right_results, ragged_spans
from gpu_check.layers import LooseLayers, checked_trials, weight_types
from mbuild.targets.gpu_graph import takes_fp8_input
from mbuild.tune import bench
from mbuild.tune.attention_case import attention_case
from mbuild.tune.cases import Case
from mbuild.tune.experts_case import experts_case
from mbuild_plugins import schemas
from mbuild_plugins.gpu.launchers.call import TargetConfig
from mbuild_plugins.gpu.skus import Sku
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime.executors.gpu.buckets import LARGEST, Bucket
from mbuild_runtime.executors.gpu.cuda import Gpu
from mbuild_runtime.format.launches import Op, StoredLaunches
from mbuild_runtime.format.program import Buffer
from mbuild_runtime.format.tensor_file import TensorType


class Mixture(NamedTuple):
    weight_format: str
    hidden: int
    size: int
    experts: int
    chosen: int


class Latent(NamedTuple):
    heads: int
    size: int
    rotary: int
    plain: int
    value: int
    interleaved: int = 1


MIXTURES = {
    "Mixtral 8x7B at tp 2": Mixture("bf16", 4096, 7168, 8, 2),
    "Mixtral 8x7B in int4": Mixture("int4_g32_u8_asym", 4096, 14336, 8, 2),
    "Small 4 at tp 2": Mixture("fp8", 4096, 1024, 128, 4),
    "Large 3 at tp 8": Mixture("fp8_g128_f32", 7168, 512, 128, 4),
}
LATENTS = {
    "Small 4": Latent(32, 256, 64, 64, 128),
    "Small 4 at tp 8": Latent(4, 256, 64, 64, 128),
    "Large 3 at tp 8": Latent(16, 512, 64, 128, 128),
}
_TIMED_SHAPES = ("1", "16", "128", "2048", "1 decoding", "16 decoding")


def launches_for(
    config: TargetConfig,
    mixtures: Iterable[Mixture] = (),
    latents: Iterable[Latent] = (),
    largest: Bucket = LARGEST,
) -> StoredLaunches:
    layers = LooseLayers()
    for name, hidden, size, experts, chosen in mixtures:
        weight_format, x = WEIGHT_FORMATS[name], Buffer("BF16", hidden, False)
        op, attributes = weight_format.experts.name, dict[str, float](weight_format.attributes)
        attributes |= {"chosen": chosen, "expert_size": size, "routed_scale": 1.25}
        if config.sku.architecture.fp8 and takes_fp8_input(op, attributes):
            attributes["quantize_input"] = 1
        weights = weight_types(weight_format, experts * 2 * size, hidden)
        weights += weight_types(weight_format, experts * hidden, size)
        layers.add(op, [x, Buffer("F32", experts, False), x], weights, attributes)
    for heads, size, rotary, plain, value, interleaved in latents:
        widths = heads * (plain + rotary), size + rotary, heads * value
        q, kv, out = (Buffer("BF16", width, False) for width in widths)
        weights = [TensorType("F32", (size,))]
        weights += [TensorType("BF16", s) for s in ((heads * size, plain), (heads * value, size))]
        attributes = {"heads": heads, "interleaved": interleaved, "epsilon": 1e-6}
        attributes |= {"softmax_scale": (plain + rotary) ** -0.5}
        attributes |= {"query_scale_beta": 0.1, "query_scale_length": 256}
        buffers = [q, kv, Buffer("F32", rotary, False), out]
        layers.add(schemas.PAGED_LATENT_ATTENTION.name, buffers, weights, attributes)
    return layers.launches(config, largest)


def check_experts(gpu: Gpu, sku: Sku, report: dict[str, Any], *, small: bool) -> None:
    bf16, fp8 = (TargetConfig(sku, cache, 1) for cache in ("BF16", "F8_E4M3"))
    if small:
        tiny = [Mixture("fp8", 64, 32, 4, 2)], [Latent(2, 32, 16, 16, 16)]
        _check(gpu, bf16, launches_for(bf16, *tiny, Bucket(1, 1)), 40, report)
    else:
        _check(gpu, bf16, launches_for(bf16, MIXTURES.values(), LATENTS.values()), 2**14, report)
        _check(gpu, fp8, launches_for(fp8, latents=LATENTS.values()), 2**14, report)
    assert_right_results(report)


def _check(
    gpu: Gpu, config: TargetConfig, launches: StoredLaunches, context: int, report: dict[str, Any]
) -> None:
    """Attention's steps have one sequence of `context` tokens among shorter ones."""

    def make_case(op: Op, shape: str) -> Case:
        if op.paged:
            return attention_case(op, config, ragged_spans(shape, context), 0)
        return experts_case(op, int(shape))

    timings = report.setdefault("times", [])
    for name, op, shape, trial in checked_trials(
        gpu, config.sku, launches, make_case, lambda op: op.tactics.keys() & _TIMED_SHAPES, report
    ):
        timings.append({"op": name, "shape": shape} | _timing(trial, op, shape))


def _timing(trial: bench.Trial, op: Op, shape: str) -> dict[str, Any]:
    """Returns each tactic's time, and the rate at which the fastest reads the chosen experts."""
    seconds = bench.median_seconds([trial.timer(tactic) for tactic in op.tactics[shape]])
    figures: dict[str, Any] = {
        "us": {tactic.name: 1e6 * s for tactic, s in zip(op.tactics[shape], seconds, strict=True)}
    }
    if not op.paged:
        logits = trial.case.inputs["router_logits"]
        busy = len({*logits.topk(int(op.attributes["chosen"])).indices.flatten().tolist()})
        size = sum(each.nbytes for each in op.weights.values()) * busy / logits.shape[1]
        figures["GB/s of weights"] = size / min(seconds) / 1e9
    return figures
