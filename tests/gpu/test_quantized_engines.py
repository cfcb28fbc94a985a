"""A checkpoint that mixes weight formats, in each executor and on two ranks."""

from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpu_check.kernels import covering_shapes
from mbuild.tune import bench
from mbuild_runtime import Engine
from mbuild_runtime.executors.gpu.cuda import find_gpu
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import Manifest
from mbuild_runtime.format.program import Program
from support.cli import compile_engine, mbuild
from support.gpu_models import PARAMS, SMALL
from support.layouts import save_hugging_face
from support.miniature import Miniature
from support.parity import FP8_GAP, assert_agrees, random_prompts

quantizers = pytest.importorskip("support.quantizers")

TESTS = Path(__file__).parents[1]
VOCABULARY = 500  # so that the last rank's share of the head is short
PROMPTS = random_prompts(9, vocabulary=VOCABULARY)
FORMATS = {
    "Embedding": "int8-a8",
    "re:.*q_proj": "int4-asym",
    "re:.*(k|v)_proj": "int8",
    "re:.*o_proj": "nvfp4",
    "re:.*(gate|up)_proj": "fp8-block",
    "re:.*down_proj": "int4-g128",
    "lm_head": "int4-asym",
}
FORMAT_OPS = ("Gemm", "Embedding", "Concat")


def miniature(family, **sizes):
    return Miniature(family, num_hidden_layers=1, **quantizers.WHOLE_GROUPS, **sizes)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Returns the checkpoint, and its model with the weights dequantized by compressed-tensors."""
    schemes = (quantizers.named_scheme(name, layers) for layers, name in FORMATS.items())
    model = miniature("mistral-7b-v0.3", vocab_size=VOCABULARY).model
    folder = quantizers.save_compressed(model, tmp_path_factory.mktemp("hf"), *schemes, ignore=[])
    return folder, quantizers.weights_only_reference(folder)


@pytest.fixture(scope="module")
def for_l40s(mixed, tmp_path_factory):
    return compile_engine(mixed[0], tmp_path_factory.mktemp("engine"), "--target", "l40s")


def generate(folder, **options):
    with Engine(folder, **SMALL | {"max_num_seqs": 1, "max_batch_tokens": 16}, **options) as engine:
        return engine.generate(PROMPTS, PARAMS)


def test_the_direct_executor(mixed, for_l40s, use_gpu):
    use_gpu("l40s")
    ops = {each.op for each in Program.read(for_l40s / "targets/l40s").instructions}
    assert {op for op in ops if op.endswith(FORMAT_OPS)} == {
        "Int8Embedding",
        "AsymmetricInt4Gemm",
        "Int8Gemm",
        "Concat",
        "Nvfp4Gemm",
        "GatedBlockW8A8Gemm",
        "Int4Gemm",
    }
    assert_agrees(mixed[1], generate(for_l40s), FP8_GAP)


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")
def test_a_plan_has_each_format_as_a_plugin(mixed, for_l40s, use_gpu, monkeypatch):
    from support.tensorrt import simulate_plans

    layers = Manifest.read(for_l40s).targets["l40s"]["plan"]["layers"]["decoder"]
    assert sum(count for kind, count in layers.items() if kind.endswith(FORMAT_OPS)) == len(FORMATS)
    simulate_plans(monkeypatch, use_gpu("l40s", "simulated"), for_l40s, "l40s")
    assert_agrees(mixed[1], generate(for_l40s, executor="tensorrt"), FP8_GAP)


def test_the_tuners_trials_pass_for_each_format(for_l40s, use_gpu, monkeypatch):
    use_gpu("l40s")
    monkeypatch.setattr(bench, "COLD_BYTES", 0)
    target = GpuTarget(EngineFolder(for_l40s), "l40s", find_gpu(0))
    with closing(bench.Bench(target)) as tester:
        for name, op in target.launches.ops.items():
            if op.kind.endswith(FORMAT_OPS):
                shape, [tactic] = next(iter(covering_shapes(op, largest_too=False).items()))
                with tester.trial(op, shape) as trial:
                    assert trial.error(tactic) < bench.ERROR_LIMIT / 2, name


@pytest.mark.clients
def test_two_ranks_share_the_groups_and_the_head(mixed, use_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("SIMULATED_HOST", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}/support/simulated_host:{TESTS}")
    use_gpu("h100", "NVIDIA H100").install(monkeypatch.setattr, tmp_path)
    folder = compile_engine(mixed[0], tmp_path / "engine", "--target", "h100", "--tp", 2)
    assert Program.read(folder / "targets/h100").weights["head.scale.shard"].shape == (256, 4)
    assert_agrees(mixed[1], generate(folder), FP8_GAP)


@pytest.mark.clients
@pytest.mark.parametrize(("family", "quantize"), [("small-3.1", "int4"), ("llama", "int8")])
def test_our_own_formats_with_an_int8_embedding(family, quantize, use_gpu, monkeypatch, tmp_path):
    """The first model takes images, and the second's head is tied to its embedding."""
    from support.tensorrt import simulate_plans

    driver, model = use_gpu("a100", "simulated"), miniature(family)
    if vision := model.config.get("vision_config"):
        vision["image_size"] = 56
    checkpoint = save_hugging_face(model, tmp_path / "hf")
    folder = compile_engine(checkpoint, tmp_path / "e", "--target", "a100", "--quantize", quantize)
    ops = [each.op for each in Program.read(folder / "targets/a100").instructions]
    assert any(op.startswith("Int8Embedding") for op in ops)
    assert "layers: all agree" in mbuild("verify", folder, "--tokens", 8).stdout
    [direct] = generate(folder)
    simulate_plans(monkeypatch, driver, folder, "a100")
    with pytest.warns(match="NVIDIA does not support"):
        [planned] = generate(folder, executor="tensorrt")
    first = next(iter(direct.logprobs[0]))
    assert planned.logprobs[0][first] == pytest.approx(direct.logprobs[0][first], abs=0.08)
