import onnx

from mbuild.targets.gpu_graph import specialise
from mbuild.targets.plan import describe_nodes
from mbuild_plugins.gpu.launch import Arena
from mbuild_plugins.gpu.tensorrt_plugins import Binding, bound_to, node_fields, register_plugins
from mbuild_plugins.schemas import SCHEMAS
from mbuild_runtime.executors.gpu.direct import LaunchList
from mbuild_runtime.executors.gpu.executor import setup_for
from mbuild_runtime.executors.gpu.weights import place_weights
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.program import Program


def check_plugins(folder, target, name, step, bucket):
    """Each node's plugin, made as a plan makes it, submits the direct executor's launches."""
    import tensorrt_rtx as trt

    setup, program = (
        setup_for(EngineFolder(folder).spec, target),
        Program.read(folder / "targets" / target, name),
    )
    arena = Arena(2**20)
    weights = place_weights(program, arena)
    direct = LaunchList(setup, program, weights, step, arena)
    graph = specialise(onnx.load(folder / f"{name}.onnx"), w8a8=target != "a100").graph

    def descriptions(arrays):
        tensors = [trt.PluginTensorDesc() for _ in arrays]
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.dims = trt.Dims(array.shape)
        return tensors

    submitted = []
    for instruction, node in zip(program.instructions, describe_nodes(graph, 0), strict=True):
        with bound_to(Binding(setup, lambda launch, stream: submitted.append((launch, stream)))):
            creator, fields = (
                register_plugins(trt)[instruction.op],
                node_fields(trt, node.to_json()),
            )
            saved = creator.create_plugin(
                "", fields, trt.TensorRTPhase.BUILD
            ).get_fields_to_serialize()
            plugin = creator.create_plugin("", saved, trt.TensorRTPhase.RUNTIME).clone()
        schema = SCHEMAS[instruction.op]
        buffers = [direct.buffer(number, bucket) for number in instruction.buffers]
        inputs, outputs = buffers[: len(schema.activations)], buffers[len(schema.activations) :]
        inputs += [weights[name] for name in instruction.weights]
        inputs += [step.arrays(bucket)[name] for name in schema.step]
        addresses = ([array.address for array in arrays] for arrays in (inputs, outputs))
        workspace = arena.address + arena.used
        plugin.enqueue(descriptions(inputs), descriptions(outputs), *addresses, workspace, 7)
    expected = [launch for i in program.instructions for launch in direct.launches(i, bucket)]
    assert submitted == [(launch, 7) for launch in expected]
