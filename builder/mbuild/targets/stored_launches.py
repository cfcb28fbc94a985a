"""Works out every launch that a GPU target can make, for its launches.json."""

import json
from dataclasses import replace
from importlib.resources import files

from mbuild_plugins import schemas
from mbuild_plugins.gpu.launchers import LAUNCHERS
from mbuild_plugins.gpu.launchers.call import OpCall, TargetConfig, Tensor
from mbuild_plugins.gpu.launchers.sampling import sampling_launches
from mbuild_plugins.gpu.launchers.unpack import unpack
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime.executors.gpu.buckets import Bucket, Layout
from mbuild_runtime.executors.gpu.weights import unpacker_name
from mbuild_runtime.format.launches import Op, StoredLaunches, Use, shape_name
from mbuild_runtime.format.program import Instruction, Program
from mbuild_runtime.format.spec import DecoderSpec

_COLLECTIVES = (schemas.ALL_REDUCE.name, schemas.ALL_GATHER.name)
# These ops can add up the splits of the GEMM before them. The value is the input that it writes.
_ADDS_SPLITS = {
    schemas.ADD_RMS_NORM.name: 1,
    schemas.PAGED_WINDOW_ATTENTION.name: 0,
    schemas.PAGED_LATENT_ATTENTION.name: 1,
}
_ADDS_SPLITS |= {
    fused.name: _ADDS_SPLITS[name]
    for (name, _), fused in schemas.QUANTIZING.items()
    if name in _ADDS_SPLITS
}


def target_config(spec: DecoderSpec, target: str) -> TargetConfig:
    cache = "F8_E4M3" if spec.kv_dtype == "fp8" else "BF16"
    return TargetConfig(SKUS[target], cache, spec.groups.layers_per_group)


def _adds_splits_of(instruction: Instruction, following: Instruction | None) -> bool:
    if following is None or following.op not in _ADDS_SPLITS or len(instruction.outputs) > 1:
        return False
    return following.buffers[_ADDS_SPLITS[following.op]] == instruction.buffers[-1]


class LaunchCollector:
    """Gathers the tactics of each distinct op, at every step size."""

    def __init__(self, config: TargetConfig, vocabulary: int) -> None:
        self._config = config
        self.launches = StoredLaunches({}, {}, sampling_launches(config, vocabulary), {})
        measured = files("mbuild_plugins.gpu") / "measured" / f"{config.sku.name}.json"
        self._measured = json.loads(measured.read_bytes()) if measured.is_file() else {}

    def add_graph(self, name: str, program: Program, step: Layout) -> None:
        uses = self.launches.graphs[name] = []
        instructions = program.instructions
        for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
            if instruction.op in _COLLECTIVES:
                uses.append(Use(None))
            else:
                op_name = self.add_op(program, instruction, step)
                uses.append(Use(op_name, _adds_splits_of(instruction, following)))
        for weight, layout in program.weights_in_panels().items():
            kind = program.weights[weight]
            launch = unpack(self._config, layout, kind.dtype, kind.shape[1])
            self.launches.helpers[unpacker_name(kind, layout)] = launch

    def add_op(self, program: Program, instruction: Instruction, step: Layout) -> str:
        """Returns the name under which the instruction's launches are stored."""
        schema = schemas.SCHEMAS[instruction.op]
        buffers = zip((*schema.activations, *schema.outputs), instruction.buffers, strict=True)
        weights = zip(schema.weights, instruction.weights, strict=True)
        op = Op(
            instruction.op,
            {role: program.buffers[number] for role, number in buffers},
            {role: program.weights[weight] for role, weight in weights},
            {k: v for k, v in instruction.attributes.items() if k not in schemas.PLACE_ATTRIBUTES},
            tactics={},
            measured={},
        )
        name = self._name(op)
        op = self.launches.ops.setdefault(name, replace(op, measured=self._measured.get(name, {})))
        for bucket in step.buckets():
            if (shape := op.shape(bucket.rows, bucket.sequences)) not in op.tactics:
                op.tactics[shape] = LAUNCHERS[op.kind](self._call(op, bucket, shape))
        return name

    def _name(self, op: Op) -> str:
        """Returns a name such as `Bf16Gemm x=BF16[samples,5120] out=F32[samples,131072]`."""
        words = [op.kind]
        words += [
            f"{role}={b.dtype}[{schemas.SAMPLES if b.per_sample else schemas.TOKENS},{b.width}]"
            for role, b in op.buffers.items()
            if not role.endswith("scale")
        ]
        words += [f"scales={w.shape[0]}" for role, w in op.weights.items() if role == "input_scale"]
        words += [f"{key}={value:g}" for key, value in op.attributes.items() if value]
        if op.paged:
            words.append(f"cache={self._config.kv_dtype}")
        return " ".join(words)

    def _call(self, op: Op, bucket: Bucket, shape: str) -> OpCall:
        tensors = {role: Tensor.named(role, w.dtype, *w.shape) for role, w in op.weights.items()}
        for role, buffer in op.buffers.items():
            rows = bucket.sequences if buffer.per_sample else bucket.rows
            tensors[role] = Tensor.named(role, buffer.dtype, rows, buffer.width)
        return OpCall(self._config, tensors, op.attributes, shape == shape_name(bucket.rows, True))
