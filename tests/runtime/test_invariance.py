"""A request's log-probabilities are the same bits, whatever else is going on."""

from dataclasses import replace

import pytest

from mbuild_runtime import Engine, SamplingParams
from mbuild_runtime.format.program import Program
from support.cli import compile_engine
from support.miniature import WINDOW
from support.parity import random_prompts

PROMPTS = random_prompts(1, 15, 16, 17, 3 * WINDOW, 200)
PARAMS = SamplingParams(max_tokens=40, temperature=0.8, seed=1, logprobs=5, ignore_eos=True)
PAGE_BYTES = 16 * 2 * 2 * 16 * 2  # tokens, keys and values, heads, head size, BF16


@pytest.fixture(scope="module", params=[(), ("--quantize", "fp8")], ids=["bf16", "fp8"])
def folder(request, windowed_checkpoint, tmp_path_factory):
    return compile_engine(windowed_checkpoint, tmp_path_factory.mktemp("engine"), *request.param)


@pytest.fixture
def solo(folder, kernels):
    with Engine(folder, executor=kernels, prefix_cache=False, threads=1) as engine:
        return [engine.generate(prompt, PARAMS)[0] for prompt in PROMPTS]


def test_batches_chunks_and_threads(folder, kernels, solo):
    for budget, threads in [(1, 2), (7, 3), (16, 2), (53, 1), (4096, 2)]:
        with Engine(folder, executor=kernels, max_batch_tokens=budget, threads=threads) as engine:
            assert engine.generate(PROMPTS, PARAMS) == solo, budget


def test_the_last_layer_computes_only_sampled_rows(folder, kernels, solo, monkeypatch, tmp_path):
    program = Program.read(folder / "targets/cpu")
    gemms = [each for each in program.instructions if each.op.endswith("Gemm")]
    sampled = [program.buffers[each.buffers[0]].per_sample for each in gemms]
    assert sampled == [False] * (len(gemms) - 4) + [True] * 4  # out, gate and up, down, head

    monkeypatch.setattr("mbuild.targets.cpu.gather_early", lambda program: program)
    every_token = compile_engine(folder, tmp_path / "engine")
    assert Program.read(every_token / "targets/cpu") != program
    with Engine(every_token, executor=kernels) as engine:
        assert engine.generate(PROMPTS, PARAMS) == solo


def test_the_prefix_cache(folder, kernels, solo):
    with Engine(folder, executor=kernels) as engine:
        engine.generate(PROMPTS, PARAMS)
        again = engine.generate(PROMPTS, PARAMS)
    assert [result.cached_tokens for result in again] == [0, 0, 0, 16, 64, 192]
    assert [replace(result, cached_tokens=0) for result in again] == solo


@pytest.mark.parametrize("cache", [False, True])
def test_preemption(folder, kernels, solo, cache):
    with Engine(
        folder, executor=kernels, kv_cache_bytes=26 * PAGE_BYTES, prefix_cache=cache
    ) as engine:
        assert engine.generate(PROMPTS, PARAMS) == solo
        assert engine.stats().preemptions > 0
