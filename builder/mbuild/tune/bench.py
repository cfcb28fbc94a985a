"""Runs an op's tactics on the GPU, to compare them with the reference and to time them.

References run on the GPU if torch has CUDA, and otherwise on the CPU, which is far slower.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from mbuild.targets.stored_launches import target_config
from mbuild.tune.attention_case import attention_case, usual_spans
from mbuild.tune.cases import Case, gemm_case, image_attention_case, rowwise_case
from mbuild.tune.experts_case import experts_case
from mbuild_plugins import panels, reference
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.gpu.launch import Launch, Tactic
from mbuild_plugins.schemas import EXPERTS, SCHEMAS
from mbuild_runtime.executors.gpu.cuda import Device, Gpu
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.executors.gpu.weights import device_bytes, unpacker_name, upload_panels
from mbuild_runtime.executors.interface import MAX_PACKED_IMAGES
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.launches import Op

ERROR_LIMIT = 0.02
"""The limit on a row's relative error. BF16 costs under 0.01, and a wrong tile 0.05 or more."""
COLD_BYTES = 2**28
"""Timed runs cycle through this many bytes of operands, several times the L2 of any GPU."""
CACHED_TOKENS = 2**16
MIN_RUNS, ROUNDS = 4, 5


def torch_device(gpu: Gpu) -> torch.device:
    return torch.device(f"cuda:{gpu.index}" if torch.cuda.is_available() else "cpu")


class Bench:
    """A GPU with a target's kernels loaded, on which trials run."""

    def __init__(self, target: GpuTarget, *, overlap: bool = True) -> None:
        self.target, self.device = target, Device(target.gpu)
        self.device.load(target.launches.cubins, target.files, overlap=overlap)
        self.config = target_config(target.folder.spec, target.sku.name)
        self._torch_device = torch_device(target.gpu)

    def close(self) -> None:
        self.device.close()

    def usual_case(self, op: Op, shape: str) -> Case:
        rows, spec = int(shape.split()[0]), self.target.folder.spec
        if op.paged:
            token_bytes = KvGeometry(spec).bytes_for(1024) // 1024
            tokens = min(CACHED_TOKENS, self.target.gpu.memory // 6 // token_bytes)
            spans = usual_spans(rows, " " in shape, tokens)
            return attention_case(op, self.config, spans, COLD_BYTES)
        if op.kind in EXPERTS:
            return experts_case(op, rows)
        if "heads" in op.attributes:
            return image_attention_case(op, rows, MAX_PACKED_IMAGES)
        return (
            gemm_case(op, rows, COLD_BYTES) if op.kind.endswith("Gemm") else rowwise_case(op, rows)
        )

    @contextmanager
    def trial(
        self, op: Op, shape: str, make: Callable[[], Case] | None = None
    ) -> Iterator["Trial"]:
        with self.device.temporarily(), self._torch_device:
            case = make() if make else self.usual_case(op, shape)
            yield Trial(self.device, self.target.launches.helpers, op, shape, case)


class Trial:
    """One test case of an op, with its operands in GPU memory."""

    def __init__(
        self, device: Device, helpers: Mapping[str, Launch], op: Op, shape: str, case: Case
    ) -> None:
        self._device, self.case, self._kept = device, case, list[Tensor]()
        self._helpers, self._op = helpers, op
        rows, workspace = len(case.expected["out"]), max(t.workspace for t in op.tactics[shape])
        self._outputs = {
            role: torch.empty(rows, buffer.width, dtype=to_torch(buffer.dtype))
            for role, buffer in op.buffers.items()
            if role in case.expected or role == "out_scale"
        }
        self._outputs["workspace"] = torch.empty(workspace + 1, dtype=torch.uint8)
        self._values = case.counts | {
            role: self._place(role, each) for role, each in (case.inputs | self._outputs).items()
        }
        if case.pool is not None:
            self._values["kv_pool"] = self._upload(torch.tensor([self._upload(case.pool)]))
        self._variants = [
            self._values
            | {k: self._place(k, v) if torch.is_tensor(v) else v for k, v in variant.items()}
            for variant in case.turns
        ]

    def _place(self, role: str, tensor: Tensor) -> int:
        """Uploads an operand. A grouped format's tensors are unpacked as an engine's are."""
        layout = SCHEMAS[self._op.kind].in_panels.get(role)
        if layout is None or layout == panels.PAIRS:  # which become plain rows
            return self._upload(tensor)
        device, kind = self._device, self._op.weights[role]
        stored = panels.pack(tensor, layout).flatten().view(torch.uint8).cpu().numpy()
        address = device.allocate(device_bytes(kind, layout), "an op's operands")
        with device.temporarily():
            staging = device.allocate(stored.nbytes, "an op's operands")
            unpacker = self._helpers[unpacker_name(kind, layout)]
            upload_panels(device, unpacker, staging, stored, kind, layout, address)
        return address

    def _upload(self, tensor: Tensor) -> int:
        self._kept.append(tensor := tensor.contiguous())
        if tensor.is_cuda:
            return tensor.data_ptr()
        address = self._device.allocate(tensor.nbytes, "an op's operands")
        self._device.upload(address, tensor.flatten().view(torch.uint8).numpy())
        return address

    def _enqueue(self, tactic: Tactic, runs: int) -> None:
        for values in itertools.islice(itertools.cycle(self._variants), runs):
            for launch in tactic.launches:
                self._device.launch(launch, values)

    def error(self, tactic: Tactic) -> float:
        """Runs the tactic, and returns the largest relative error of any row."""
        for role, tensor in self._outputs.items():
            tensor.view(torch.uint8).fill_(0xFF)  # NaN in every float type
            if tensor.is_cuda:
                torch.cuda.synchronize(tensor.device)
            else:
                self._device.upload(self._values[role], tensor.view(torch.uint8).numpy())
        self._enqueue(tactic, 1)
        for role, tensor in self._outputs.items():
            if not tensor.is_cuda:
                self._device.download(tensor.view(torch.uint8).numpy(), self._values[role])
        self._device.wait()
        return max(self._distance(role, expected) for role, expected in self.case.expected.items())

    def _distance(self, role: str, expected: Tensor) -> float:
        ours = self._outputs[role].float()
        expected, rounding = expected[:, : ours.shape[1]], 0.0
        if role == "out" and "out_scale" in self._outputs:
            # A value near the edge of two codes may round either way, so only the excess counts.
            _, scale = reference.quantize(expected, self.case.inputs.get("input_scale"))
            if not torch.allclose(self._outputs["out_scale"], scale, rtol=ERROR_LIMIT, atol=0):
                return math.inf
            ours *= self._outputs["out_scale"]
            rounding = torch.maximum(expected.abs() / 16, scale / 1024)  # type: ignore[assignment]
        return max(worst_row(ours, expected, rounding) - self.case.allowance, 0)

    def timer(self, tactic: Tactic) -> Callable[[], float]:
        """Returns a function that measures the seconds of one run."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        runs = max(len(self._variants), MIN_RUNS)
        replay = self._device.capture(partial(self._enqueue, tactic, runs))
        return lambda: self._device.seconds(replay) / runs


def worst_row(ours: Tensor, expected: Tensor, rounding: Tensor | float = 0.0) -> float:
    excess = ((ours - expected).abs() - rounding).clamp(min=0)
    return float((excess.norm(dim=1) / expected.norm(dim=1)).nan_to_num(math.inf).max())


def median_seconds(timers: Sequence[Callable[[], float]]) -> list[float]:
    """Times in alternation, so that a GPU which is heating up slows every timer alike."""
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
