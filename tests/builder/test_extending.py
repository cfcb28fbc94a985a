"""A new op or weight format needs one module and one table entry for each back end.

The modules are in tests/examples. `extended` makes the Python entries, and plugins/csrc/ops/all.h
has the C++ ones, which a development build compiles into the portable kernels.
"""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

import examples
from examples import int8_groups_gpu, soft_cap_gpu
from examples.int8_groups import INT8_GROUPS
from examples.soft_cap import SOFT_CAP
from mbuild.compiler.compile import compile_checkpoint
from mbuild.config.build import BuildConfig
from mbuild.graph import trace
from mbuild.graph.lowering import lower
from mbuild.graph.shard import degrees
from mbuild.models.decoder import Head
from mbuild.models.single_node import as_single_node
from mbuild.targets.gpu import layout
from mbuild.targets.plan_graph import plan_graph
from mbuild.targets.stored_launches import LaunchCollector, target_config
from mbuild_plugins import panels
from mbuild_plugins.gpu import kernels
from mbuild_plugins.gpu.launchers import LAUNCHERS
from mbuild_plugins.schemas import DOMAIN, SCHEMAS
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime import Engine, _core
from mbuild_runtime.executors.cpu.executor import CpuExecutor
from mbuild_runtime.format.engine_folder import EngineFolder
from support.cli import compile_engine, mbuild
from support.gpu_rig import skip_compiling
from support.layouts import edit_tensors, save_hugging_face
from support.miniature import Miniature
from support.parity import BF16_GAP, GREEDY, assert_agrees, mean_gap, random_prompts
from support.simulated_driver import SimulatedDriver

CAP = 0.5
PROMPTS, PARAMS = random_prompts(5), replace(GREEDY, max_tokens=4)


class CappedHead(Head):
    """The change to the model that uses the new op."""

    def forward(self, hidden, sample_rows):
        sampled = torch.nn.functional.embedding(sample_rows, self.norm(hidden))
        return self.head(as_single_node(SOFT_CAP, [sampled], width=sampled.shape[1], cap=CAP))


@pytest.fixture(scope="module", autouse=True)
def extended():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SCHEMAS, SOFT_CAP.name, SOFT_CAP)
        patch.setitem(LAUNCHERS, SOFT_CAP.name, soft_cap_gpu.launcher)
        patch.setitem(WEIGHT_FORMATS, INT8_GROUPS.name, INT8_GROUPS)
        patch.setitem(LAUNCHERS, INT8_GROUPS.op_name, int8_groups_gpu.launcher)

        # These two follow by themselves when the modules are in the package.
        patch.setitem(SCHEMAS, INT8_GROUPS.op_name, INT8_GROUPS.gemm)
        patch.setattr(kernels, "__path__", [*kernels.__path__, str(Path(examples.__file__).parent)])

        patch.setattr(trace, "Head", CappedHead)
        patch.setattr("mbuild.targets.gpu.compile_cubins", skip_compiling)
        yield


@pytest.fixture(scope="module")
def miniature():
    return Miniature("ministral-8b", num_hidden_layers=1)


@pytest.fixture(scope="module")
def checkpoint(miniature, tmp_path_factory):
    return save_hugging_face(miniature, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def reference(miniature):
    """transformers' model, with the dequantized weights and the cap."""
    model = copy.deepcopy(miniature.model)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = INT8_GROUPS.dequantize(**INT8_GROUPS.quantize(module.weight.data))
    model.model.norm.register_forward_hook(lambda _, __, x: torch.tanh(x / CAP) * CAP)
    return model


def build(checkpoint, folder, **options):
    compile_checkpoint(BuildConfig(model=str(checkpoint), **options), folder)
    return folder


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    destination = tmp_path_factory.mktemp("extended") / "engine"
    return build(checkpoint, destination, quantize=INT8_GROUPS.name, targets=("cpu", "h100"))


@pytest.mark.parametrize("executor", ["portable", "direct"])
def test_both_run_on_each_back_end(folder, miniature, reference, monkeypatch, executor):
    SimulatedDriver("NVIDIA H100", 90).install(monkeypatch.setattr)
    with Engine(folder, executor=executor, max_num_seqs=1, kv_cache_bytes=2**16) as engine:
        results = engine.generate(PROMPTS, PARAMS)
    assert_agrees(reference, results, BF16_GAP)
    assert mean_gap(miniature.model, results) > BF16_GAP


def test_onnx_runtime_runs_their_function_bodies(folder):
    assert "layers: all agree" in mbuild("verify", folder, "--executor", "portable").stdout


def test_tensorrt_gets_them_as_plugins(folder):
    spec, model = EngineFolder(folder).spec, ir.load(folder / "decoder.onnx")
    config = target_config(spec, "l40s")
    collector, step = LaunchCollector(config, spec.vocab_size), layout(spec, "decoder")
    graph = plan_graph(model, collector, step, w8a8=True).graph
    plugins = {node.op_type for node in graph if node.domain == DOMAIN}
    assert plugins == {"Int8GroupsGemm", "PagedWindowAttention", "SoftCap"}


def test_a_checkpoint_in_the_format_is_read_as_it_is(miniature, folder, tmp_path):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name], tensors[f"{name}_scale"] = INT8_GROUPS.quantize(tensors[name]).values()

    edit_tensors(stored := save_hugging_face(miniature, tmp_path / "checkpoint"), quantize)
    weights = compile_engine(stored, tmp_path / "engine") / "weights.safetensors"
    assert weights.read_bytes() == (folder / "weights.safetensors").read_bytes()


def test_group_scales_are_split_with_their_weights(checkpoint, tmp_path):
    halves = build(checkpoint, tmp_path / "engine", quantize=INT8_GROUPS.name, tp=2)
    assert "layers: all agree" in mbuild("verify", halves, "--executor", "portable").stdout
    # Four ranks would each take 42 of the MLP's channels, which cuts a group in two.
    spec = EngineFolder(halves).spec
    in_bf16 = replace(spec, layers=(type(spec.layers[0])(0),))
    assert (degrees(spec), degrees(in_bf16)) == ([1, 2], [1, 2, 4])


def test_a_program_can_have_several_outputs(folder):
    engine, graph = EngineFolder(folder), ir.load(folder / "decoder.onnx").graph
    [embedding] = [node.outputs[0] for node in graph if node.op_type == "Embedding"]
    graph.outputs.append(embedding)
    sizes = {"threads": 1, "pages": 4, "max_batch_tokens": 8}
    cpu = CpuExecutor(engine.spec, lower(graph), engine.weights(), kernels="portable", **sizes)
    scheduler = _core.Scheduler(4, engine.spec.groups.windows, 8, 1, False)
    scheduler.add(0, [3, 4, 3], 4)
    cpu.forward(scheduler.plan())

    # The embeddings' buffer would have been reused for the residual stream after them.
    first_panel = engine.weights()["embedding.weight"].reshape(-1, panels.WIDTH, 4)[:40]
    rows = torch.from_numpy(first_panel.copy()).view(torch.bfloat16).transpose(0, 1).flatten(1)
    assert np.array_equal(cpu.output(embedding.name), rows[[3, 4, 3]].float())
    assert cpu.output("logits").shape == (1, engine.spec.vocab_size)
