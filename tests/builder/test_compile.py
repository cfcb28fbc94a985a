"""What `mbuild compile` reads, what it may replace, and how much memory it takes."""

import json
import math
import shutil
import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest
import torch
from safetensors.torch import load_file

from mbuild.graph.inject import inject_plugins
from mbuild.graph.join import join
from mbuild.graph.trace import trace_parts
from mbuild_runtime import Engine, MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder
from support.cli import compile_engine, mbuild, refusal
from support.layouts import edit_json, edit_tensors, save_hugging_face, save_native
from support.miniature import Miniature
from support.parity import GREEDY


def answer(folder):
    with Engine(folder) as engine:
        return engine.generate([5, 6, 7], GREEDY)


def test_of_two_layouts_the_native_one_is_read(
    windowed, checkpoint_copy, windowed_engine, tmp_path
):
    save_native(windowed, checkpoint_copy)
    edit_json(checkpoint_copy / "config.json", rope_theta=5)
    edit_tensors(checkpoint_copy, lambda tensors: tensors["lm_head.weight"].zero_())
    assert (
        "reading the native layout"
        in mbuild("compile", checkpoint_copy, "-o", tmp_path / "e").stderr
    )
    assert answer(tmp_path / "e") == answer(windowed_engine)

    (checkpoint_copy / "consolidated.safetensors").unlink()
    said = mbuild("compile", checkpoint_copy, "-o", tmp_path / "e").stderr
    assert "reading the Hugging Face layout" in said
    assert answer(tmp_path / "e") != answer(windowed_engine)


def test_each_stacked_projection_keeps_its_scale(tmp_path):
    def restate(tensors):
        for name, scale in (("q", 0.25), ("k", 0.5), ("v", 2.0)):
            module = f"model.layers.0.self_attn.{name}_proj"
            tensors[f"{module}.weight"].fill_(8.0)
            tensors[f"{module}.weight_scale_inv"] = torch.tensor([scale])

    folder = save_hugging_face(Miniature("devstral-2", num_hidden_layers=1), tmp_path / "hf")
    edit_tensors(folder, restate)
    stored = load_file(compile_engine(folder, tmp_path / "e") / "weights.safetensors")
    assert stored["layers.0.qkv.weight"].dtype == torch.float8_e4m3fn
    acting = stored["layers.0.qkv.weight"].float().mean() * stored["layers.0.qkv.scale"]
    assert acting.tolist() == [2.0] * 64 + [4.0] * 32 + [16.0] * 32


def test_the_trace_is_standard_onnx_and_injection_leaves_only_plugins(windowed_engine):
    spec = EngineFolder(windowed_engine).spec
    standard = join(trace_parts(spec))
    onnx.checker.check_model(ir.to_proto(standard), full_check=True)
    assert {node.domain for node in standard.graph} == {""}
    assert {node.domain for node in inject_plugins(standard, spec).graph} == {"mbuild"}

    next(node for node in standard.graph if node.op_type == "Sigmoid").op_type = "Tanh"
    with pytest.raises(MbuildError, match=r"missed {'SwiGlu': 1}"):
        inject_plugins(standard, spec)


def test_no_weights_needs_only_the_config(checkpoint_copy, tmp_path):
    (checkpoint_copy / "model.safetensors").unlink()
    folder = compile_engine(checkpoint_copy, tmp_path / "engine", "--no-weights")
    assert "compiled without weights" in mbuild("inspect", folder).stdout
    assert "compiled with --no-weights" in refusal("run", folder, "5")


def test_only_an_engine_is_ever_replaced(windowed_checkpoint, engine_copy, tmp_path):
    (tmp_path / "app").mkdir()
    for path in (tmp_path / "app/manifest.json", tmp_path / "file", engine_copy / "notes.txt"):
        path.write_text("{}")
        destination = path if path.name == "file" else path.parent
        assert "choose another -o" in refusal("compile", windowed_checkpoint, "-o", destination)
        assert path.read_text() == "{}"
    assert "not an engine" in refusal("compile", windowed_checkpoint, "-o", windowed_checkpoint)


def test_a_killed_compile_leaves_the_previous_engine(windowed_checkpoint, engine_copy, tmp_path):
    before = answer(engine_copy)
    arguments = ["compile", windowed_checkpoint, "-o", engine_copy, "--quantize", "fp8"]
    command = [sys.executable, "-m", "mbuild", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("tracing"))
        process.kill()
    assert answer(engine_copy) == before
    assert len(list(tmp_path.iterdir())) == 2

    mbuild(*arguments)
    assert answer(engine_copy) != before
    assert list(tmp_path.iterdir()) == [engine_copy]


def test_memory_does_not_grow_with_the_checkpoint(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    miniature = Miniature("llama", **sizes)
    with torch.device("meta"):
        shapes = {n: w.shape for n, w in miniature.build(miniature.config).named_parameters()}
    header, end = {}, 0
    for name, shape in shapes.items():
        span = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": span}
    (tmp_path / "config.json").write_text(json.dumps(miniature.config))
    with (tmp_path / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)

    script = (
        "import sys; from mbuild.cli import main; main(sys.argv[1:], standalone_mode=False)\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, "compile", tmp_path, "-o", tmp_path / "engine"]
    peak = int(subprocess.check_output(command)) * 1024
    shutil.rmtree(tmp_path / "engine")
    assert peak < 1.5 * 2**30 + 2 * max(2 * math.prod(shape) for shape in shapes.values()) < end
