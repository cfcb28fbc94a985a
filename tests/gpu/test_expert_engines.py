"""Miniatures of Mixtral, Small 4 and Large 3 on GPU targets, against transformers."""

import functools
import json
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from mbuild.targets.fit import working_bytes
from mbuild.tune import bench
from mbuild_plugins.gpu.launch import Arena
from mbuild_runtime import Engine
from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.executors.gpu.cuda import find_gpu
from mbuild_runtime.executors.gpu.direct import place_activations
from mbuild_runtime.executors.gpu.executor import RESERVE_BYTES
from mbuild_runtime.executors.gpu.sampler import sampling_scratch
from mbuild_runtime.executors.gpu.step_inputs import StepLayout
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.launches import StoredLaunches
from mbuild_runtime.format.manifest import Manifest
from mbuild_runtime.format.program import Program
from support.cli import compile_engine, mbuild
from support.experts import ExpertsMiniature, assert_mostly_agrees, save_experts
from support.gpu_models import PARAMS
from support.miniature import published
from support.parity import BF16_GAP, FP8_GAP, mean_gap, random_prompts

TESTS = Path(__file__).parents[1]
PROMPTS = random_prompts(35, 3)
OPTIONS = {"max_num_seqs": 2, "max_batch_tokens": 16, "kv_cache_bytes": 2**18}
needs_tensorrt = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="no TensorRT-RTX")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Returns a function that gives a miniature, its stored model, and its engine."""

    @functools.cache
    def build(family, *flags, layers=1, weights=None, own_draft=False):
        sizes = {} if family == "mixtral" else {"n_routed_experts": 6, "num_experts_per_tok": 2}
        miniature = ExpertsMiniature(family, num_hidden_layers=layers, **sizes)
        work = tmp_path_factory.mktemp(family)
        model = save_experts(miniature, checkpoint := work / "checkpoint", weights=weights)
        flags += ("--draft", checkpoint) * own_draft
        return miniature, model, compile_engine(checkpoint, work / "engine", *flags)

    return build


def generate(folder, prompts=PROMPTS, **options):
    with Engine(folder, **OPTIONS | options) as engine:
        return engine.generate(prompts, PARAMS)


def test_mixtral(built, use_gpu, own_sku):
    driver, (miniature, model, folder) = use_gpu(own_sku), built("mixtral", "--target", own_sku)
    with Engine(folder, **OPTIONS) as engine:
        results = engine.generate(random_prompts(9, 3), PARAMS)
        if driver:  # Other tokens choose other experts, and replay the same graphs.
            before = len(driver.launched)
            engine.generate(random_prompts(9, 3, seed=1), replace(PARAMS, max_tokens=2))
            assert not any("experts" in kernel.function for kernel in driver.launched[before:])
    assert_mostly_agrees(model, results, BF16_GAP)
    assert mean_gap(miniature.altered(num_experts_per_tok=1), results) > BF16_GAP


def test_small_4_in_chunks_and_from_the_prefix_cache(built, use_gpu):
    use_gpu("l40s")
    miniature, model, folder = built("small-4", "--target", "l40s", weights="fp8")
    with Engine(folder, **OPTIONS) as engine:
        results = engine.generate(PROMPTS, PARAMS)
        results += engine.generate(PROMPTS[0], replace(PARAMS, max_tokens=2))
    assert results[-1].cached_tokens == 32
    assert_mostly_agrees(model, results, FP8_GAP)
    for control in (miniature.without_shared_experts(), miniature.altered(mscale_all_dim=1.0)):
        assert mean_gap(control, results) > 2 * FP8_GAP


@needs_tensorrt
def test_a_plan_has_both_ops_as_plugins(built, use_gpu, monkeypatch):
    from support.tensorrt import simulate_plans

    _, model, folder = built("small-4", "--target", "l40s", weights="fp8")
    layers = Manifest.read(folder).targets["l40s"]["plan"]["layers"]["decoder"]
    assert layers["plugin Fp8Experts"] == layers["plugin PagedLatentAttention"] == 1
    simulate_plans(monkeypatch, use_gpu("l40s", "simulated"), folder, "l40s")
    assert_mostly_agrees(model, generate(folder, PROMPTS[1:], executor="tensorrt"), FP8_GAP)


def test_the_tuners_trials_pass(built, use_gpu, monkeypatch):
    use_gpu("l40s")
    monkeypatch.setattr(bench, "CACHED_TOKENS", 256)
    folder = built("small-4", "--target", "l40s", weights="fp8")[2]
    target = GpuTarget(EngineFolder(folder), "l40s", find_gpu(0))
    ops = {op.kind: op for op in target.launches.ops.values()}
    with closing(bench.Bench(target)) as tester:
        for kind, shape in (("Fp8Experts", "2"), ("PagedLatentAttention", "2 decoding")):
            with tester.trial(ops[kind], shape) as trial:
                [tactic] = ops[kind].tactics[shape]
                assert trial.error(tactic) < bench.ERROR_LIMIT / 2
                assert trial.error(replace(tactic, launches=tactic.launches[1:])) > 0.5


@pytest.mark.clients
def test_large_3_speculates_with_an_fp8_cache(built, use_gpu, own_sku):
    use_gpu(own_sku)
    flags = "--target", own_sku, "--kv-dtype", "fp8"
    _, model, folder = built("large-3", *flags, layers=2, own_draft=True)
    results = generate(folder, random_prompts(14))
    assert results[0].accepted_tokens > 0
    assert_mostly_agrees(model, results, FP8_GAP)


@pytest.mark.clients
@pytest.mark.parametrize("family", ["mixtral", "small-4"])
def test_two_ranks(built, family, use_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("SIMULATED_HOST", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}/support/simulated_host:{TESTS}")
    use_gpu("h100", "NVIDIA H100").install(monkeypatch.setattr, tmp_path)
    _, model, folder = built(family, "--target", "h100", "--tp", 2)
    assert_mostly_agrees(model, generate(folder, random_prompts(9)), BF16_GAP)


@pytest.mark.clients
@needs_tensorrt
def test_int4_experts_in_both_executors(built, use_gpu, monkeypatch):
    from support.tensorrt import simulate_plans

    driver = use_gpu("l40s", "simulated")
    folder = built("mixtral", "--target", "l40s", "--quantize", "int4")[2]
    assert "layers: all agree" in mbuild("verify", folder, "--tokens", 8).stdout
    [direct] = generate(folder, PROMPTS[1:])
    simulate_plans(monkeypatch, driver, folder, "l40s")
    [planned] = generate(folder, PROMPTS[1:], executor="tensorrt")
    first = next(iter(direct.logprobs[0]))
    assert planned.logprobs[0][first] == pytest.approx(direct.logprobs[0][first], abs=BF16_GAP)


@pytest.mark.clients
@needs_tensorrt
def test_a_full_size_layer_gets_a_plan_and_fits_its_estimate(tmp_path):
    """Its gate and up weights have 2^31 elements, which is one too many for a TensorRT tensor."""
    (tmp_path / "params.json").write_text(
        json.dumps(published("small-4", "params.json") | {"n_layers": 1})
    )
    flags = "--no-weights", "--text-only", "--target", "rtx-pro-6000"
    folder = compile_engine(tmp_path, tmp_path.with_name("full_size_layer"), *flags)
    manifest, files = Manifest.read(folder), folder / "targets/rtx-pro-6000"
    assert manifest.targets["rtx-pro-6000"]["plan"]["layers"]["decoder"]["plugin Fp8Experts"] == 1

    step = StepLayout(Arena(), Bucket.largest(512, 256), 1, 1)
    sampling_scratch(arena := Arena(), 256, manifest.spec.vocab_size)
    place_activations(arena, Program.read(files), StoredLaunches.read(files), "decoder", step)
    assert arena.used < working_bytes(manifest.spec) - RESERVE_BYTES - 2**29
