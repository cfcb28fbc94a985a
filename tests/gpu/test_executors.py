"""Compiled GPU engines end to end, against transformers."""

import shlex
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from mbuild.verify.engine_run import summed_on_the_host
from mbuild_plugins.gpu.launch import Arena
from mbuild_runtime import Engine, InputError, MbuildError, _core
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.gpu.buckets import LARGEST, Bucket
from mbuild_runtime.executors.gpu.step_inputs import StepLayout
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.manifest import Manifest
from support.cli import compile_engine, mbuild, refusal
from support.gpu_rig import teach
from support.layouts import save_hugging_face
from support.miniature import WINDOW, Miniature
from support.parity import BF16_GAP, FP8_GAP, GREEDY, load_reference, mean_gap, random_prompts
from support.tensorrt import check_plugins

PARAMS = replace(GREEDY, max_tokens=6)
PROMPTS = random_prompts(2 * WINDOW + 5, 37)
SMALL = {"max_num_seqs": 2, "max_batch_tokens": 64, "kv_cache_bytes": 2**18}
# The family, its flags, the limit, and a wrong reference that must fail.
MODELS = {
    "windows": ("ministral-8b", [], BF16_GAP, {"layer_types": ["full_attention"] * 2}),
    "static fp8": ("ministral-3", ["--text-only"], FP8_GAP, {"factor": 1.0}),
    "dynamic fp8": ("small-3.1-fp8", ["--text-only"], FP8_GAP, {"rope_theta": 100.0}),
    "bias and fp8 cache": ("draft", ["--kv-dtype", "fp8"], FP8_GAP, {"rope_theta": 100.0}),
}
SIMULATED = [("windows", "h100"), ("static fp8", "l40s"), ("static fp8", "a100")]
SIMULATED += [("dynamic fp8", "h100"), ("bias and fp8 cache", "h100")]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = [(*case, "direct") for case in SIMULATED]
        if metafunc.config.getoption("--gpu"):
            cases = [(model, None, kind) for model in MODELS for kind in ("direct", "tensorrt")]
        metafunc.parametrize("case", cases, ids=str)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Compiles a model for a target once. Returns the miniature, its checkpoint and the engine."""
    cache = {}

    def build(model, target):
        if (model, target) not in cache:
            family, flags, *_ = MODELS[model]
            miniature, work = Miniature(family, num_hidden_layers=2), tmp_path_factory.mktemp("gpu")
            checkpoint = save_hugging_face(miniature, work / "checkpoint")
            engine = compile_engine(checkpoint, work / "engine", "--target", target, *flags)
            cache[model, target] = miniature, checkpoint, engine
        return cache[model, target]

    return build


def test_generation_agrees_with_transformers(case, built, use_gpu, own_sku):
    model, target, executor = case[0], case[1] or own_sku, case[2]
    driver = use_gpu(target)
    miniature, checkpoint, folder = built(model, target)
    if executor == "tensorrt" and not Manifest.read(folder).targets[target]["plan"]:
        pytest.skip(f"no TensorRT here builds for {target}")
    teach(driver, folder, target)
    with Engine(folder, executor=executor, **SMALL) as engine:
        results = engine.generate(PROMPTS, PARAMS)
    *_, limit, control = MODELS[model]
    assert mean_gap(load_reference(checkpoint), results) < limit
    assert mean_gap(miniature.altered(**control), results) > limit
    if driver:
        assert driver.graphs_captured < PARAMS.max_tokens
        assert driver.most_steps_queued == 2
        assert driver.allocations == driver.pinned == {}


def test_stops_cache_hits_and_preemption_while_running_ahead(built, use_gpu, own_sku):
    driver = use_gpu(own_sku)
    miniature, _, folder = built("windows", own_sku)
    teach(driver, folder, own_sku)
    prompts = random_prompts(14, 13)
    with Engine(folder, **SMALL | {"kv_cache_bytes": 5 * 2048}) as engine:
        results = engine.generate(prompts, PARAMS)
        assert engine.stats().preemptions > 0
        whole = results[1].prompt_token_ids + results[1].token_ids
        [again] = engine.generate(whole[:-2], replace(PARAMS, stop_token_ids=whole[-2:-1]))
    assert (again.token_ids, again.finish_reason, again.cached_tokens) == (whole[-2:-1], "stop", 16)
    assert mean_gap(miniature.model, [*results, again]) < BF16_GAP


def test_a_draft_is_verified_on_the_gpu(built, use_gpu, own_sku, tmp_path):
    miniature, checkpoint, _ = built("windows", own_sku)
    folder = compile_engine(checkpoint, tmp_path, "--target", own_sku, "--draft", checkpoint)
    teach(use_gpu(own_sku), folder, own_sku)
    with Engine(folder, **SMALL) as engine:
        results = engine.generate(random_prompts(3), replace(PARAMS, max_tokens=4))
    assert results[0].accepted_tokens > 0
    assert mean_gap(miniature.model, results) < BF16_GAP


def test_two_ranks_graphs_add_up(built, use_gpu, own_sku, tmp_path):
    """Both on one GPU, with the host in NCCL's place."""
    miniature, checkpoint, _ = built("windows", own_sku)
    folder = compile_engine(checkpoint, tmp_path, "--target", own_sku, "--tp", 2)
    teach(use_gpu(own_sku), folder, own_sku)
    [prompt], scheduler = random_prompts(5), _core.Scheduler(4, [0, WINDOW], 8, 1, False)
    scheduler.add(0, prompt, 6)
    step, limits = (
        scheduler.plan(),
        Limits(context=8, sequences=1, step_rows=8, kv_cache_bytes=2**14),
    )
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(closing(open_executor(EngineFolder(folder), limits, rank=n)))
            for n in range(2)
        ]
        for parts in zip(*(rank.forward_in_parts(step, None) for rank in ranks), strict=True):
            trips = [summed_on_the_host(r.device, p) for r, p in zip(ranks, parts, strict=True)]
            for first, second in zip(*trips, strict=True):
                first[:] = second[:] = first + second
        ranks[0].sample([ranks[0].sampler(prompt, PARAMS)], [None])
        [sample] = ranks[0].collect()
    result = SimpleNamespace(
        prompt_token_ids=prompt, token_ids=[sample.token], logprobs=[dict(sample.logprobs)]
    )
    assert mean_gap(miniature.model, [result]) < BF16_GAP


def test_verify_follows_the_layers_on_the_gpu(built, use_gpu, own_sku):
    driver, folder = use_gpu(own_sku), built("dynamic fp8", own_sku)[2]
    teach(driver, folder, own_sku)
    assert "layers: all agree on 40 tokens" in mbuild("verify", folder, "--tokens", 40).stdout


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")
@pytest.mark.parametrize("target", ["l40s", "a100"])
def test_the_tensorrt_plugins_submit_the_direct_executors_launches(built, target):
    check_plugins(
        built("static fp8", target)[2],
        target,
        "decoder",
        StepLayout(Arena(256), LARGEST, 1, 9),
        Bucket(16, 2),
    )


def test_with_no_gpu_the_advised_command_adds_the_cpu(built, real_gpu, tmp_path):
    if real_gpu:
        pytest.skip("this machine has a GPU")
    miniature, _, original = built("windows", "h100")
    folder = compile_engine(original, tmp_path / "engine")
    message = refusal("run", folder, "5")
    assert "built for h100 (sm90), and this machine has no GPU" in message
    mbuild(*shlex.split(message.split("`")[1])[1:])
    with pytest.warns(UserWarning, match="running on the CPU"), Engine(folder) as engine:
        assert mean_gap(miniature.model, engine.generate(PROMPTS, PARAMS)) < BF16_GAP
    with pytest.raises(MbuildError, match="no GPU"):
        Engine(folder, device="cuda")


@pytest.mark.parametrize(
    ("name", "sm", "advice"),
    [("NVIDIA GeForce RTX 4090", 89, "--target rtx4090`"), ("Tesla T4", 75, "--target cpu`")],
)
def test_the_wrong_gpu_is_named(built, use_gpu, name, sm, advice):
    use_gpu(None, name, sm)
    message = refusal("run", built("windows", "h100")[2], "5")
    assert f"built for h100 (sm90), and this machine's GPU is {name} (sm{sm})" in message
    assert advice in message


def test_a_plan_from_another_tensorrt_is_refused_before_loading(built, use_gpu, tmp_path):
    driver = use_gpu("l40s", "NVIDIA L40S")
    folder = compile_engine(built("static fp8", "l40s")[2], tmp_path / "engine")
    manifest = Manifest.read(folder)
    installed = manifest.targets["l40s"]["plan"]["version"]
    manifest.targets["l40s"]["plan"]["version"] = "1.0.0"
    manifest.write(folder)
    with pytest.raises(
        MbuildError, match=rf"1\.0\.0, and this machine has {installed}.*--target l40s"
    ):
        Engine(folder, executor="tensorrt")
    assert not driver.handles


def test_what_a_gpu_cannot_do_is_named(built, use_gpu):
    driver, folder = use_gpu("h100", "NVIDIA H100"), built("windows", "h100")[2]
    teach(driver, folder, "h100")
    with pytest.raises(MbuildError, match="has no TensorRT plan"):
        Engine(folder, executor="tensorrt")
    with pytest.raises(InputError, match="max_num_seqs must be an integer from 1 to 1024"):
        Engine(folder, max_num_seqs=2000)
    with pytest.raises(MbuildError, match=r"needs 20\.0 GiB for the KV cache"):
        Engine(folder, **SMALL | {"kv_cache_bytes": 20 * 2**30})
    assert driver.allocations == {}


def test_the_pool_takes_the_free_memory(built, use_gpu):
    driver, folder = use_gpu("h100", "NVIDIA H100"), built("windows", "h100")[2]
    teach(driver, folder, "h100")
    driver.memory = 2**30 + 150 * 2**20
    with Engine(folder):
        assert 2**30 <= driver.memory - sum(map(len, driver.allocations.values())) < 2**30 + 2048


def test_every_step_has_a_bucket_with_compiled_kernels():
    for limit_rows, limit_sequences in [(1, 256), (3, 256), (40, 7), (512, 256), (8192, 1024)]:
        known = set(Bucket.largest(limit_rows, limit_sequences).and_smaller())
        assert known <= set(LARGEST.and_smaller())
        for rows in {*range(1, min(limit_rows, 300)), limit_rows}:
            for sequences in range(1, min(rows, limit_sequences) + 1):
                bucket = Bucket.of(rows, sequences, sequences)
                assert bucket in known
                assert bucket.rows >= rows
                assert bucket.sequences >= sequences
                assert (bucket.rows == bucket.sequences) == (rows == sequences)
