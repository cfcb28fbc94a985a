"""Stage 3: times the chosen tactic of each GEMM and attention against torch's kernel.

Both sides read the same operands, from memory and not from L2. torch gets its fastest setting.
mbuild's launches do not overlap here, since torch's cannot.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from mbuild.tune import bench
from mbuild.tune.attention_case import Span, attention_case
from mbuild.tune.cases import Case
from mbuild_plugins import reference, schemas
from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.format.launches import Op

Calls = list[Callable[[], object]]
ROWS = (1, 16, 64, 128, 256, 512, 2048, 8192)
STEPS: dict[str, list[Span]] = {
    "decode 1 x 2k": [(2047, 1)],
    "decode 1 x 32k": [(32767, 1)],
    "decode 16 x 2k": [(2047, 1)] * 16,
    "decode 128 x 512": [(511, 1)] * 128,
    "verify 8 rows at 32k": [(32760, 8)],
    "prefill 2k": [(0, 2048)],
    "prefill 512 at 32k": [(32256, 512)],
}


def torch_timer(calls: Calls) -> Callable[[], float]:
    calls = (calls * bench.MIN_RUNS)[: max(len(calls), bench.MIN_RUNS)]
    calls[0]()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()

    def seconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        for event in (start, end):
            graph.replay()
            event.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / len(calls)

    return seconds


def gemm_settings(case: Case) -> dict[str, Calls]:
    """Returns torch's ways to run a GEMM.

    They skip a gated GEMM's SwiGLU and write BF16 logits, which both favour torch. It has no kernel
    for a grouped format, and so multiplies by BF16 weights of the same shape.
    """
    if "output_scale" in case.inputs:
        x, outputs = case.inputs["x"].bfloat16(), len(case.inputs["weight"])
        wide = [torch.randn(outputs, x.shape[1], dtype=x.dtype) for _ in case.turns]
        return {"BF16 matmul": [partial(torch.mm, x, weight.T) for weight in wide]}
    x, weights = case.inputs["x"], [(case.inputs | turn)["weight"].T for turn in case.turns]
    if "x_scale" not in case.inputs:
        wide = [weight.bfloat16() for weight in weights]
        return {"matmul": [partial(torch.mm, x.bfloat16(), weight) for weight in wide]}
    scales = case.inputs["x_scale"], case.inputs["scale"][None]
    multiply = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
    return {
        f"_scaled_mm{', fast accumulation' * fast}": [
            partial(multiply, x, weight, *scales, use_fast_accum=fast) for weight in weights
        ]
        for fast in (False, True)
    }


def attention_settings(op: Op, spans: Sequence[Span], copies: int) -> dict[str, Calls]:
    """Returns torch's ways to run attention.

    They read a contiguous cache, and skip the RoPE, cache write and quantization that mbuild does.
    """
    (cached, rows), dim = spans[0], op.buffers["rotary"].width
    heads, kv_heads = int(op.attributes["heads"]), int(op.attributes["kv_heads"])
    shapes = (heads, rows), (kv_heads, cached + rows), (kv_heads, cached + rows)
    mask = causal_lower_right(rows, cached + rows) if rows > 1 else None
    operands = [
        [torch.randn(len(spans), *shape, dim, dtype=torch.bfloat16) for shape in shapes]
        for _ in range(copies)
    ]

    def attend(backend: SDPBackend, q: Any, k: Any, v: Any) -> object:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    backends = [
        SDPBackend.FLASH_ATTENTION,
        *[SDPBackend.CUDNN_ATTENTION] * (rows == 1 or not cached),
    ]
    return {f"SDPA {b.name}": [partial(attend, b, *each) for each in operands] for b in backends}


def compare(ours: Callable[[], float], settings: Callable[[], dict[str, Calls]]) -> dict[str, Any]:
    timers = {}
    for name, calls in settings().items() if torch.cuda.is_available() else ():
        with suppress(RuntimeError):  # this back end does not take this shape
            timers[name] = torch_timer(calls)
    own, *times = bench.median_seconds([ours, *timers.values()])
    figures: dict[str, Any] = {"us": own * 1e6}
    if times:
        best, name = min(zip(times, timers, strict=True))
        figures |= {"torch us": best * 1e6, "torch setting": name, "speed beside torch": best / own}
    return figures


def gemm_figures(tester: bench.Bench, name: str, op: Op, rows: int) -> dict[str, Any]:
    weight, tactic = op.weights["weight"], tester.target.tactic(name, str(rows))
    with tester.trial(op, str(rows)) as trial:
        figures = compare(trial.timer(tactic), partial(gemm_settings, trial.case))
        figures["error"] = trial.error(tactic)
        if "torch setting" in figures and op.kind not in schemas.QUANTIZED_GEMMS:
            theirs: Any = gemm_settings(trial.case)[figures["torch setting"]][0]()
            theirs = reference.swiglu(theirs.float()) if op.kind.startswith("Gated") else theirs
            figures["torch error"] = bench.worst_row(theirs, trial.case.expected["out"])
    flops, micros = 2 * rows * weight.shape[0] * op.buffers["x"].width, figures["us"]
    rates = {"TFLOP/s": flops / micros / 1e6, "GB/s of weights": weight.nbytes / micros / 1e3}
    return {"op": name, "rows": rows, "tactic": tactic.name, **figures, **rates}


def attention_figures(tester: bench.Bench, name: str, op: Op, spans: list[Span]) -> dict[str, Any]:
    bucket = Bucket.of(sum(rows for _, rows in spans), len(spans), len(spans))
    shape = op.shape(bucket.rows, bucket.sequences)
    tactic = tester.target.tactic(name, shape)
    make = partial(attention_case, op, tester.config, spans, bench.COLD_BYTES)
    with tester.trial(op, shape, make) as trial:
        settings = partial(attention_settings, op, spans, len(trial.case.turns))
        figures = compare(trial.timer(tactic), settings)
        return {"tactic": tactic.name, **figures, "error": trial.error(tactic)}


def run(
    target: GpuTarget, rows: Sequence[int] = ROWS, steps: dict[str, list[Span]] = STEPS
) -> Iterator[dict[str, Any]]:
    with closing(bench.Bench(target, overlap=False)) as tester:
        for name in dict.fromkeys(use.op for use in target.launches.graphs["decoder"] if use.op):
            op = target.launches.ops[name]
            if op.kind.endswith("Gemm"):
                yield from (gemm_figures(tester, name, op, n) for n in rows if str(n) in op.tactics)
            elif "kv_heads" in op.attributes:
                for step, spans in steps.items():
                    yield {"op": "attention", "step": step} | attention_figures(
                        tester, name, op, spans
                    )
