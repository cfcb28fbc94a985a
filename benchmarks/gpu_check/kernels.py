"""Stage 1: checks every cubin of a target against torch."""

from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from mbuild.tune import bench
from mbuild.tune.attention_case import Span, attention_case
from mbuild.tune.cases import noise
from mbuild_plugins import panels
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.gpu.launch import Launch, Tactic
from mbuild_plugins.schemas import BF16_GEMM
from mbuild_runtime import SamplingParams
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.gpu.sampler import GpuSampler, SamplingState
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.executors.gpu.weights import upload_weights
from mbuild_runtime.format.launches import Op
from mbuild_runtime.format.program import Instruction, Program
from mbuild_runtime.format.tensor_file import TensorType


def check_every_cubin(target: GpuTarget, report: dict[str, Any], *, largest_too: bool) -> None:
    launched, errors = set[str](), report.setdefault("worst error", {})
    with closing(bench.Bench(target)) as tester:
        launch = tester.device.launch

        def noting(each: Launch, *rest: Any) -> None:
            launched.add(each.kernel.key)
            launch(each, *rest)

        tester.device.launch = noting  # type: ignore[method-assign, assignment]
        for name, op in target.launches.ops.items():
            for shape, tactics in covering_shapes(op, largest_too).items():
                make = None
                if op.paged:
                    spans = ragged_spans(shape, 2**14 if largest_too else 300)
                    make = partial(attention_case, op, tester.config, spans, 0)
                with tester.trial(op, shape, make) as trial:
                    errors[name] = max(errors.get(name, 0), *map(trial.error, tactics))
        _check_unpacking(tester.device, target)
        _check_sampling(tester.device, target)
    report["cubins"] = len(launched)
    assert launched == {kernel.key for kernel in target.launches.cubins}, "a cubin did not run"
    assert_right_results(report)


def assert_right_results(report: dict[str, Any]) -> None:
    wrong = [name for name, error in report["worst error"].items() if error > bench.ERROR_LIMIT]
    assert not wrong, f"these give wrong results: {wrong}"


def covering_shapes(op: Op, largest_too: bool) -> dict[str, list[Tactic]]:
    """Returns the smallest shape that launches each of the op's kernels, and the largest."""
    uses = defaultdict(list)
    for shape in sorted(op.tactics, key=lambda shape: int(shape.split()[0])):
        for tactic in op.tactics[shape]:
            for launch in tactic.launches:
                uses[launch.kernel.key].append((shape, tactic))
    shapes: dict[str, dict[str, Tactic]] = defaultdict(dict)
    for each in uses.values():
        for shape, tactic in (each[0], each[-1 if largest_too else 0]):
            shapes[shape][tactic.name] = tactic
    return {shape: list(tactics.values()) for shape, tactics in shapes.items()}


def ragged_spans(shape: str, longest: int) -> list[Span]:
    """Returns one long sequence among short ones. A mixed step has draft tokens and a chunk."""
    rows = int(shape.split()[0])
    if " " in shape:
        return [(longest, 1), *((37 * (i % 5), 1) for i in range(rows - 1))]
    spans = [(longest + 3, min(rows // 2, 5)), (90, 1)]
    return [*spans, (longest // 4, rest)] if (rest := rows - spans[0][1] - 1) else spans


def _download(device: Device, address: int, like: torch.Tensor) -> torch.Tensor:
    device.download(raw := np.empty(like.nbytes, np.uint8), address)
    device.wait()
    return torch.from_numpy(raw).view(like.dtype).view(like.shape)


def _check_unpacking(device: Device, target: GpuTarget) -> None:
    """The unpacking of the other layouts is part of each trial."""
    helpers = target.launches.helpers
    for name, launch in helpers.items():
        if launch.kernel.function != "unpack.panels_to_rows":
            continue
        _, dtype, inputs, *_ = name.split()
        weight = noise(dtype, 37, int(inputs))
        gemm = Instruction(BF16_GEMM.name, [], ["w"], {}, [])
        program = Program([], {"w": TensorType(dtype, tuple(weight.shape))}, [gemm], {}, {})
        stored = {"w": panels.pack(weight).flatten().view(torch.uint8).numpy()}
        [array] = upload_weights(device, helpers, program, stored, 0).values()
        ours = _download(device, array.address, torch.empty_like(weight, dtype=to_torch(dtype)))
        assert torch.equal(ours.float(), weight.float()), f"{dtype} panels unpack wrongly"


def _check_sampling(device: Device, target: GpuTarget) -> None:
    vocabulary = target.folder.spec.vocab_size
    logits = torch.randn(2, vocabulary, generator=torch.Generator().manual_seed(0)) * 4
    device.upload(address := device.allocate(logits.nbytes, "logits"), logits.numpy())
    ranked = logits[1].argsort(descending=True)
    allowed = np.ones(-(-vocabulary // 32) * 32, bool)
    allowed[ranked[0]] = False
    settings = [
        SamplingParams(temperature=0, logprobs=2, logit_bias={int(ranked[1]): -100}),
        *(SamplingParams(top_k=50, top_p=0.9, seed=seed) for seed in range(4)),
    ]
    masks = [np.packbits(allowed, bitorder="little").view(np.int32), *[None] * 4]
    sampler = GpuSampler(device, target.launches.helpers, len(settings), vocabulary)
    sampler.start(address, [SamplingState([], p, vocabulary) for p in settings], masks, [1] * 5)
    greedy, *drawn = sampler.collect()

    logprobs = logits[1].log_softmax(0)
    assert greedy.token == ranked[2], "a mask or a bias was not applied"
    assert [token for token, _ in greedy.logprobs] == ranked[:3].tolist()
    assert all(abs(value - logprobs[token]) < 1e-3 for token, value in greedy.logprobs)
    top = logits[1, ranked[:50]].double().softmax(0)
    kept = torch.zeros(vocabulary, dtype=torch.float64)
    kept[ranked[:50]] = top * (top.cumsum(0) - top < 0.9)
    for params, each in zip(settings[1:], drawn, strict=True):
        uniform = SamplingState([], params, vocabulary).next_settings()[-1]
        assert each.token == torch.searchsorted(kept.cumsum(0), uniform * kept.sum(), right=True)

    planned = torch.tensor([7, -2], dtype=torch.int32)
    device.upload(address, planned.numpy())
    sampler.fill_in(address, 2)
    assert _download(device, address, planned).tolist() == [7, drawn[0].token]
