"""Tests tensor parallelism on simulated GPUs, with a real process for every rank."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from mbuild_runtime import Engine, MbuildError
from mbuild_runtime.format.program import Program
from support import simulated_nccl
from support.cli import compile_engine, mbuild
from support.gpu_models import PARAMS, SMALL
from support.layouts import save_hugging_face
from support.miniature import Miniature
from support.parity import BF16_GAP, assert_agrees, random_prompts
from support.servers import eventually

TESTS = Path(__file__).parents[1]
VOCABULARY = 500  # so that the last rank's share of the head is short


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    miniature = Miniature(
        "ministral-8b", num_hidden_layers=2, vocab_size=VOCABULARY, max_position_embeddings=2**22
    )
    checkpoint = save_hugging_face(miniature, tmp_path_factory.mktemp("checkpoint"))
    flags = "--target", "h100", "--tp", 2, "--draft", checkpoint
    return miniature, compile_engine(checkpoint, tmp_path_factory.mktemp("two_ranks"), *flags)


@pytest.fixture
def driver(use_gpu, monkeypatch, tmp_path):
    """Returns the leader's simulated driver. The follower's process installs its own."""
    monkeypatch.setenv("SIMULATED_HOST", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}/support/simulated_host:{TESTS}")
    return use_gpu("h100", "NVIDIA H100").install(monkeypatch.setattr, tmp_path)


def test_a_step_is_one_graph_and_runs_ahead(two_ranks, driver):
    """The simulated NCCL also fills a pipe with its log, and takes its memory late."""
    miniature, folder = two_ranks
    driver.memory = simulated_nccl.MEMORY + 2**30 + 200 * 2**20
    options = {"max_num_seqs": 2, "max_batch_tokens": 32}
    with Engine(folder, speculate="off", **options) as engine:
        assert 2**30 <= driver.free_memory() < 2**30 + 2**20
        warming_up = len(driver.nccl.queued)
        results = engine.generate(random_prompts(27, 3, vocabulary=VOCABULARY), PARAMS)
    assert_agrees(miniature.model, results, BF16_GAP)
    assert driver.max_steps_queued == 2
    # The one graph that was captured later is the prefill's.
    names = ["broadcast", *["reduce"] * 4, "gather"]
    assert driver.nccl.queued[warming_up:] == [(name, True) for name in names]
    weights = Program.read(folder / "targets/h100").weights
    assert [w.shape for name, w in weights.items() if "head" in name] == [(256, 80)]


def test_every_rank_pads_a_speculative_step_alike(two_ranks, driver):
    miniature, folder = two_ranks
    with Engine(folder, **SMALL) as engine:
        [result] = engine.generate(
            random_prompts(3, vocabulary=VOCABULARY), replace(PARAMS, max_tokens=8)
        )
    assert result.accepted_tokens >= 2
    assert_agrees(miniature.model, [result], BF16_GAP)


@pytest.mark.clients
def test_steps_are_timed_on_every_rank(two_ranks, driver):
    miniature, folder = two_ranks
    with Engine(folder, speculate="ngram", **SMALL | {"max_batch_tokens": 2}) as engine:
        assert [*engine._runner.loop._speculator._cost._sizes[:-1]] == [1, 2]
        prompts = random_prompts(2, vocabulary=VOCABULARY)
        results = engine.generate(prompts, replace(PARAMS, max_tokens=2))
    assert_agrees(miniature.model, results, BF16_GAP)


def test_when_a_rank_dies_its_step_gives_no_token(two_ranks, driver):
    with Engine(two_ranks[1], speculate="off", **SMALL) as engine, ThreadPoolExecutor() as pool:
        [follower] = engine._runner.loop._executor._followers
        os.kill(follower.pid, signal.SIGSTOP)
        running = pool.submit(engine.generate, [5], replace(PARAMS, max_tokens=1))
        eventually(lambda: driver.nccl.waiting)
        follower.kill()
        with pytest.raises(MbuildError, match="has died"):
            running.result(60)


def test_verify_joins_the_ranks(two_ranks, driver):
    assert "layers: all agree" in mbuild("verify", two_ranks[1], "--tokens", 8).stdout
