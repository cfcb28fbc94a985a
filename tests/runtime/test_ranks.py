"""Tests tensor parallelism on the CPU, with a real process for every rank."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mbuild_plugins.step_inputs import STEP_INPUTS
from mbuild_runtime import Engine, MbuildError, SamplingParams, _core
from mbuild_runtime.distributed import heartbeat
from mbuild_runtime.distributed.rank import Rank
from mbuild_runtime.distributed.step_message import decode_step, encode_step
from mbuild_runtime.utils import host
from support.cli import compile_engine, mbuild, refusal
from support.images import IMAGE_GAP, IMG, asking, picture
from support.layouts import save_hugging_face
from support.miniature import WINDOW, Miniature
from support.parity import (
    BF16_GAP,
    FP8_GAP,
    GREEDY,
    assert_agrees,
    load_reference,
    mean_gap,
    prompt_gap,
    random_prompts,
)
from support.servers import ask, eventually, free_ports, patched, serving

PROMPTS = random_prompts(5 * WINDOW + 1, 30)
# The script has no __main__ guard, so a rank that imported it would start ranks of its own.
SCRIPT = """
import sys, torch.distributed as dist
from mbuild_runtime import Engine
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
engine = Engine(sys.argv[1])
print(len(engine.generate([5] * 2047)[0].token_ids), dist.get_world_size(), flush=True)
input()
"""


def ranks_under(pid):
    children = [
        c for f in Path(f"/proc/{pid}/task").glob("*/children") for c in f.read_text().split()
    ]
    return [
        int(c)
        for c in children
        if b"distributed.follower" in Path(f"/proc/{c}/cmdline").read_bytes()
    ]


def alive(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


@pytest.fixture(scope="module")
def two_ranks(windowed_checkpoint, tmp_path_factory):
    return compile_engine(windowed_checkpoint, tmp_path_factory.mktemp("tp"), "--tp", 2)


def test_every_ranks_pool_counts_against_the_memory(two_ranks, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 3 * 2**29)
    with pytest.raises(MbuildError, match=r"1\.0 GiB for each of 2 ranks, and 1\.5 GiB"):
        Engine(two_ranks, kv_cache_bytes=2**30)


def test_four_ranks_share_two_kv_heads(windowed, windowed_checkpoint, tmp_path):
    folder = compile_engine(
        windowed_checkpoint, tmp_path, "--tp", 4, "--draft", windowed_checkpoint
    )
    with Engine(folder, max_batch_tokens=50, prefix_cache=False) as engine:
        results, ranks = engine.generate(PROMPTS, GREEDY), ranks_under(os.getpid())
        assert engine.generate(PROMPTS[1], GREEDY)[0].logprobs == results[1].logprobs
        [scored] = engine.generate(PROMPTS[0], replace(GREEDY, max_tokens=1, prompt_logprobs=1))
        mapped = [Path(f"/proc/{pid}/maps").read_text() for pid in ranks]
    assert_agrees(windowed.model, results, BF16_GAP)
    assert mean_gap(windowed.altered(sliding_window=WINDOW + 1), results) > BF16_GAP
    assert results[0].accepted_tokens
    assert prompt_gap(windowed.model, scored) < BF16_GAP
    own = sorted([n for n in range(4) if f"weights.{n}.safetensors" in maps] for maps in mapped)
    assert own == [[1], [2], [3]]
    assert not any(map(alive, ranks))
    assert "layers: all agree" in mbuild("verify", folder, "--tokens", 40).stdout


@pytest.mark.parametrize(
    ("family", "ranks"), [("devstral-2", 2), ("small-3.1-fp8", 4), ("draft", 2)]
)
def test_scales_and_biases_are_split_with_their_rows(family, ranks, tmp_path):
    """`verify` runs the ranks' programs and weights in one process."""
    checkpoint = save_hugging_face(Miniature(family, num_hidden_layers=2), tmp_path / "checkpoint")
    folder = compile_engine(checkpoint, tmp_path / "engine", "--tp", ranks)
    assert "of transformers" in mbuild("verify", folder, "--against", "transformers").stdout
    if family == "devstral-2":
        with Engine(folder) as engine:
            assert_agrees(load_reference(checkpoint), engine.generate(PROMPTS, GREEDY), FP8_GAP)


def test_images_reach_every_rank(vision_model, tmp_path):
    small, chat = vision_model("small-3.1"), asking(picture(97, 61), "What?")
    with Engine(
        compile_engine(small.checkpoint, tmp_path, "--tp", 2), max_batch_tokens=7
    ) as engine:
        result = engine.chat(chat, replace(GREEDY, logit_bias={IMG: -100}))
    assert small.gap(small.miniature.model, [chat], [result]) < IMAGE_GAP


@pytest.mark.parametrize("busy", [True, False])
def test_when_a_rank_dies_requests_fail(two_ranks, busy):
    with Engine(two_ranks) as engine, ThreadPoolExecutor() as pool:
        [rank] = ranks_under(os.getpid())
        if busy:
            running = pool.submit(engine.generate, [[5]] * 200, SamplingParams(ignore_eos=True))
            eventually(lambda: engine.stats().running)
        os.kill(rank, signal.SIGKILL)
        if busy:
            assert "has died" in str(running.exception(60))
        eventually(lambda: engine._runner.loop.end)  # which /health reports
        with pytest.raises(MbuildError, match="has died"):
            engine.generate([5])
    assert not torch.distributed.is_initialized()


def test_a_step_that_waits_for_a_stopped_rank_fails(two_ranks, monkeypatch, caplog):
    monkeypatch.setattr(heartbeat, "SILENT_SECONDS", 3)
    with Engine(two_ranks) as engine:
        [rank] = ranks_under(os.getpid())
        os.kill(rank, signal.SIGSTOP)
        with pytest.raises(MbuildError, match="rank 1 has not responded"):
            engine.generate([5])
    assert not alive(rank)
    assert "Traceback" not in caplog.text


def test_a_stopped_rank_fails_health_while_idle_and_ends_with_the_server(two_ranks):
    impatient = "from mbuild_runtime.distributed import heartbeat\nheartbeat.SILENT_SECONDS = 3"
    with serving(two_ranks, command=patched(impatient)) as server:
        [rank] = ranks_under(server.process.pid)
        assert ask(server, "/health")[0] == 200
        os.kill(rank, signal.SIGSTOP)
        eventually(lambda: ask(server, "/health")[0] == 503)
        assert "rank 1 has not responded" in ask(server, "/health")[1]["error"]["message"]
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()
    assert not alive(rank)


def test_ranks_leave_the_callers_script_and_group_alone_and_end_with_it(two_ranks, tmp_path):
    (script := tmp_path / "caller.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, two_ranks], **pipes) as caller:
        try:
            assert caller.stdout.readline() == b"1 1\n"
            [rank] = ranks_under(caller.pid)
        finally:
            caller.kill()
    eventually(lambda: not alive(rank))


def listening_addresses(pid):
    """Returns the local address of each TCP socket that the process listens on, in hex."""
    sockets = {os.path.realpath(fd).rpartition(":")[2] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"[{row[9]}]" in sockets}


def test_local_ranks_listen_on_loopback_whatever_the_environment_says(two_ranks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    with Engine(two_ranks):
        [rank] = ranks_under(os.getpid())
        assert listening_addresses(rank) == {"0100007F"}
        assert os.environ["GLOO_SOCKET_IFNAME"] == "missing0"


@pytest.mark.parametrize("with_logits", [True, False])
def test_the_step_message_carries_every_array(with_logits):
    scheduler = _core.Scheduler(16, [0, 20], 64, 4, False)
    scheduler.add(0, [5] * 20, 30)
    scheduler.add(1, [6, _core.IMAGE_TOKEN, _core.IMAGE_TOKEN], 30)
    step, images = scheduler.plan(), np.arange(6, dtype=np.float32).reshape(2, 3)
    received, received_images = decode_step(encode_step(step, images, with_logits=with_logits))
    assert np.array_equal(received_images, images)
    for name in STEP_INPUTS.keys() - {"kv_pool"}:
        expected = list(getattr(step, name)) if with_logits or name != "sample_rows" else []
        assert list(getattr(received, name)) == expected


def test_under_torchrun(two_ranks, windowed_engine):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", "-m", "mbuild"]
    flags = ["5 6 7", "--max-tokens", "4"]
    done = subprocess.run(
        [*command, "run", two_ranks, *flags],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == mbuild("run", windowed_engine, *flags).stdout.split()


def test_a_closed_rank_leaves_no_gloo_thread(tmp_path):
    """One that is still running when Python exits can abort the process."""

    def gloo_threads():
        names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
        return sum(name.startswith("pt_gloo") for name in names)

    before = gloo_threads()
    rank = Rank(str(tmp_path / "store"), 0, 1, SimpleNamespace(pages=3), None)
    assert rank.start() == 3
    eventually(lambda: gloo_threads() > before)
    rank.close()
    eventually(lambda: gloo_threads() == before)


def test_a_degree_that_does_not_divide_is_refused(windowed_checkpoint, tmp_path):
    assert refusal("compile", windowed_checkpoint, "-o", tmp_path, "--tp", 3).endswith(
        "do: 1, 2, 4"
    )
