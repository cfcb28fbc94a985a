"""Compiled GPU engines end to end, against transformers."""

import shlex
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from mbuild.graph import trace
from mbuild_plugins import gpu
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime import Engine, InputError, MbuildError
from mbuild_runtime.executors.choose import skus_for
from mbuild_runtime.executors.gpu.buckets import LARGEST, Bucket
from mbuild_runtime.executors.gpu.cuda import find_gpu
from mbuild_runtime.format.launches import kernel_fingerprint
from mbuild_runtime.format.manifest import Manifest
from mbuild_runtime.format.program import Program
from support.cli import compile_engine, mbuild, refusal
from support.gpu_models import MODELS, PARAMS, PROMPTS, SMALL
from support.layouts import save_hugging_face
from support.miniature import Miniature
from support.parity import BF16_GAP, assert_agrees, load_reference, mean_gap, random_prompts

SIMULATED = [("windows", "h100"), ("static fp8", "l40s"), ("static fp8", "a100")]
SIMULATED += [("dynamic fp8", "h100"), ("bias and fp8 cache", "h100")]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = [(*case, "direct") for case in SIMULATED]
        if metafunc.config.getoption("--gpu"):
            cases = [(model, None, kind) for model in MODELS for kind in ("direct", "tensorrt")]
        metafunc.parametrize("case", cases, ids=str)


def test_generation_agrees_with_transformers(case, built, use_gpu, own_sku):
    model, target, executor = case[0], case[1] or own_sku, case[2]
    driver = use_gpu(target)
    miniature, checkpoint, folder = built(model, target)
    if executor == "tensorrt" and not Manifest.read(folder).targets[target]["plan"]:
        pytest.skip(f"no TensorRT here builds for {target}")
    with Engine(folder, executor=executor, **SMALL) as engine:
        at_start_up = driver and driver.graphs_captured
        results = engine.generate(PROMPTS, PARAMS)
    *_, limit, control = MODELS[model]
    assert_agrees(load_reference(checkpoint), results, limit)
    assert mean_gap(miniature.altered(**control), results) > limit
    if driver:
        assert driver.graphs_captured - at_start_up == 2  # for the two steps that prefill
        assert at_start_up == 5  # decodes of 1, 2, 4, 8 and 16
        assert driver.max_steps_queued == 2
        assert driver.allocations == driver.pinned == {}


def test_stops_cache_hits_and_preemption_while_running_ahead(built, use_gpu, own_sku):
    use_gpu(own_sku)
    miniature, _, folder = built("windows", own_sku)
    prompts = random_prompts(14, 13)
    with Engine(folder, **SMALL | {"kv_cache_bytes": 5 * 2048}) as engine:
        results = engine.generate(prompts, PARAMS)
        assert engine.stats().preemptions > 0
        whole = results[1].prompt_token_ids + results[1].token_ids
        [again] = engine.generate(whole[:-2], replace(PARAMS, stop_token_ids=whole[-2:-1]))
    assert (again.token_ids, again.finish_reason, again.cached_tokens) == (whole[-2:-1], "stop", 16)
    assert_agrees(miniature.model, [*results, again], BF16_GAP)


@pytest.fixture(scope="module")
def own_draft(tmp_path_factory, own_sku):
    """A model with a very long context, which is its own draft."""
    miniature = Miniature("ministral-8b", num_hidden_layers=2, max_position_embeddings=2**22)
    work = tmp_path_factory.mktemp("draft")
    checkpoint = save_hugging_face(miniature, work / "checkpoint")
    flags = "--target", own_sku, "--draft", checkpoint
    return miniature, compile_engine(checkpoint, work / "engine", *flags)


def test_a_draft_is_verified_on_the_gpu(own_draft, use_gpu, own_sku):
    miniature, folder = own_draft
    use_gpu(own_sku)
    with Engine(folder, **SMALL) as engine:
        results = engine.generate(random_prompts(3), replace(PARAMS, max_tokens=4))
    assert results[0].accepted_tokens > 0
    assert_agrees(miniature.model, results, BF16_GAP)


def test_a_large_draft_leaves_the_model_its_share_of_memory(own_draft, use_gpu):
    """The draft's four contexts would take more than the GPU has."""
    use_gpu("h100", "NVIDIA H100").memory = 2**30 + 400 * 2**20
    with Engine(own_draft[1], max_num_seqs=2) as engine:
        draft = engine._runner.loop._speculator._proposer._executor
        assert 0.5 < engine.stats().total_pages / draft.pages < 2


def test_a_weight_only_checkpoint_keeps_its_activations_in_bf16(use_gpu, own_sku, tmp_path):
    miniature = Miniature("small-3.1-fp8", num_hidden_layers=1)
    miniature.config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    checkpoint = save_hugging_face(miniature, tmp_path / "checkpoint")
    folder = compile_engine(checkpoint, tmp_path / "engine", "--target", own_sku, "--text-only")
    use_gpu(own_sku)
    ops = {each.op for each in Program.read(folder / "targets" / own_sku).instructions}
    assert {op for op in ops if "Fp8" in op or "W8A8" in op} == {"Fp8Gemm", "GatedFp8Gemm"}
    with Engine(folder, **SMALL) as engine:
        results = engine.generate(PROMPTS[1], PARAMS)
    # With FP8 activations the gap is 0.07.
    assert_agrees(load_reference(checkpoint), results, 0.03)


def test_verify_follows_the_layers_on_the_gpu(built, use_gpu, own_sku):
    use_gpu(own_sku)
    folder = built("dynamic fp8", own_sku)[2]
    assert "layers: all agree on 40 tokens" in mbuild("verify", folder, "--tokens", 40).stdout


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")
@pytest.mark.parametrize(
    ("model", "target"),
    [("static fp8", "l40s"), ("static fp8", "a100"), ("bias and fp8 cache", "l40s")],
)
def test_a_plans_graph_agrees_with_transformers(
    built, use_gpu, monkeypatch, recwarn, model, target
):
    from support.tensorrt import simulate_plans

    driver, (miniature, checkpoint, folder) = use_gpu(target, "simulated"), built(model, target)
    contexts = simulate_plans(monkeypatch, driver, folder, target)
    with Engine(folder, executor="tensorrt", **SMALL) as engine:
        results = engine.generate(PROMPTS, PARAMS)
    assert any("NVIDIA does not support" in str(w.message) for w in recwarn) == (target == "a100")
    *_, limit, control = MODELS[model]
    assert_agrees(load_reference(checkpoint), results, limit)
    assert mean_gap(miniature.altered(**control), results) > limit
    assert sum(len(context.captured_shapes) == 1 for context in contexts) == driver.graphs_captured


def test_a_build_exports_as_often_for_three_targets_as_for_one(built, monkeypatch, tmp_path):
    checkpoint, export, exported = built("windows", "h100")[1], trace.export_module, []

    def counted(module, *positional, **named):
        exported.append(type(module))
        return export(module, *positional, **named)

    monkeypatch.setattr(trace, "export_module", counted)
    compile_engine(checkpoint, tmp_path / "one")
    for_one = exported.copy()
    exported.clear()
    compile_engine(checkpoint, tmp_path / "three", "--target=cpu", "--target=h100", "--target=b200")
    assert exported == for_one != []


def test_with_no_gpu_the_advised_command_adds_the_cpu(built, real_gpu, tmp_path):
    if real_gpu:
        pytest.skip("this machine has a GPU")
    miniature, _, original = built("windows", "h100")
    folder = compile_engine(original, tmp_path / "engine")
    message = refusal("run", folder, "5")
    assert "built for h100 (sm90), and this machine has no GPU" in message
    mbuild(*shlex.split(message.split("`")[1])[1:])
    with pytest.warns(UserWarning, match="running on the CPU"), Engine(folder) as engine:
        assert_agrees(miniature.model, engine.generate(PROMPTS, PARAMS), BF16_GAP)
    with pytest.raises(MbuildError, match="no GPU"):
        Engine(folder, device="cuda")


@pytest.mark.parametrize(
    ("name", "sm", "advice"),
    [("NVIDIA GeForce RTX 4090", 89, "--target rtx4090`"), ("Tesla T4", 75, "--target cpu`")],
)
def test_the_wrong_gpu_is_named(built, use_gpu, name, sm, advice):
    use_gpu(None, name, sm).multiprocessors = 128
    message = refusal("run", built("windows", "h100")[2], "5")
    assert f"built for h100 (sm90), and this machine's GPU is {name} (sm{sm})" in message
    assert advice in message


@pytest.mark.parametrize("sku", SKUS.values(), ids=SKUS)
def test_a_gpu_is_known_by_its_sms_and_memory(use_gpu, sku):
    driver = use_gpu(sku.name, "any name")
    driver.multiprocessors, driver.memory = sku.multiprocessors, (sku.memory_gib - 0.4) * 2**30
    assert skus_for(find_gpu(0))[0] == sku.name


def edited_target(original, folder, **changes):
    manifest = Manifest.read(compile_engine(original, folder))
    manifest.targets["h100"].update(changes)
    manifest.write(folder)
    return folder


@pytest.mark.parametrize("change", [{"kernels": "before a fix"}, {"version": 1}], ids=str)
def test_a_stale_target_is_refused_with_a_command_that_works(built, use_gpu, tmp_path, change):
    driver = use_gpu("h100", "NVIDIA H100")
    folder = edited_target(built("windows", "h100")[2], tmp_path / "engine", **change)
    message = refusal("run", folder, "5")
    assert not driver.handles
    assert "h100 (stale" in mbuild("inspect", folder).stdout
    mbuild(*shlex.split(message.split("`")[1])[1:])
    Engine(folder, **SMALL).close()


def test_the_fingerprint_follows_the_kernels_source(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(gpu.__file__).parent, tmp_path / "gpu")
    before, fingerprint = kernel_fingerprint(), kernel_fingerprint.__wrapped__
    monkeypatch.setattr(gpu, "__file__", str(copy / "__init__.py"))
    (copy / "tiles.py").write_text("# a target stores its launches, so retuning leaves it valid")
    assert fingerprint() == before
    kernel = copy / "kernels/attention.py"
    kernel.write_text(kernel.read_text().replace("distance < window", "distance <= window"))
    assert fingerprint() != before


def test_a_driver_too_old_for_the_cubins_is_named(built, use_gpu):
    use_gpu("h100", "NVIDIA H100").version = 12020
    message = refusal("run", built("windows", "h100")[2], "5")
    assert "driver for CUDA 12.3 or later, and this machine's is for CUDA 12.2" in message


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
    with pytest.raises(MbuildError, match="has no TensorRT plan"):
        Engine(folder, executor="tensorrt")
    with pytest.raises(InputError, match="max_num_seqs must be an integer from 1 to 1024"):
        Engine(folder, max_num_seqs=2000)
    with pytest.raises(MbuildError, match=r"needs 20\.0 GiB for the KV cache"):
        Engine(folder, **SMALL | {"kv_cache_bytes": 20 * 2**30})
    assert driver.allocations == {}


def test_the_pool_takes_the_free_memory(built, use_gpu):
    driver, folder = use_gpu("h100", "NVIDIA H100"), built("windows", "h100")[2]
    driver.memory = 2**30 + 100 * 2**20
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
