"""Ctrl-C, a full disk and too little memory each end in one message, with nothing left behind."""

import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mbuild_runtime import Engine, SamplingParams
from mbuild_runtime.utils import host
from support.cli import refusal
from support.servers import MBUILD, eventually, running, serving


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupted(process):
    process.process.send_signal(signal.SIGINT)
    process.process.wait(60)
    assert "Traceback" not in process.log.read_text()
    return process.process.returncode


def test_ctrl_c_ends_an_answer(tekken_engine):
    with running(*MBUILD, "run", tekken_engine("v13"), "a", "--raw", "--threads", 1) as run:
        run.wait_for(run.log.read_bytes)
        assert interrupted(run) == 1


def test_ctrl_c_ends_a_server(tekken_engine):
    with serving(tekken_engine("v13")) as server:
        assert interrupted(server) == 0


def test_ctrl_c_during_a_compile_leaves_the_old_engine(windowed_checkpoint, engine_copy):
    before = files(engine_copy.parent)
    with running(*MBUILD, "compile", windowed_checkpoint, "-o", engine_copy) as build:
        build.wait_for(lambda: "tracing" in build.log.read_text())
        assert interrupted(build) == 1
    assert files(engine_copy.parent) == before


# Stands in for the tracing step of a compile, and presses Ctrl-C at one place in it.
PRESSING = """
import runpy, signal, sys, time, types

def press(*_):
    signal.raise_signal(signal.SIGINT)

def in_exec(*_):
    exec("press()")

def in_a_finalizer(*_):
    type("Garbage", (), {"__del__": press})()
    for _ in range(6000):
        time.sleep(0.01)

def in_a_library_that_hides_it(*_):
    try:
        press()
    except KeyboardInterrupt:
        pass
    raise ImportError("the extension did not load")

place = sys.argv.pop()
if place == "at_start_up":
    find_spec = lambda name, *_: name == "click" and press() or None
    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
else:
    compiler = types.SimpleNamespace(compile_checkpoint=globals()[place])
    sys.modules["mbuild.compiler.compile"] = compiler
runpy.run_module("mbuild", run_name="__main__")
"""


@pytest.mark.parametrize(
    "place", ["in_exec", "in_a_finalizer", "in_a_library_that_hides_it", "at_start_up"]
)
def test_ctrl_c_ends_the_same_way_wherever_it_lands(place, tmp_path):
    (tmp_path / "pressing.py").write_text(PRESSING)
    command = [sys.executable, "-m", "pressing", "compile", "model", "-o", "engine", place]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "\nAborted!\n")


def test_a_full_disk_leaves_the_old_engine(windowed_checkpoint, engine_copy):
    """A limit on a file's size stands for the disk, since filling one needs a mount."""
    before = files(engine_copy.parent)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, limits[1]))
    try:
        message = refusal("compile", windowed_checkpoint, "-o", engine_copy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"Error: cannot write {engine_copy}: File too large")
    assert files(engine_copy.parent) == before


def test_a_pool_larger_than_the_memory_is_refused(windowed_engine, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2**30)
    message = refusal("run", windowed_engine, "5 6", "--kv-cache-bytes", "2GiB")
    assert "kv_cache_bytes is 2.0 GiB, and 1.0 GiB of memory is free" in message


def test_weights_larger_than_the_memory_still_run_with_a_warning(windowed_engine, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2**18)
    with pytest.warns(match="256.0 KiB of memory is free"), Engine(windowed_engine) as engine:
        assert engine.generate([5] * 100, SamplingParams(max_tokens=2))[0].token_ids


def test_a_failed_allocation_is_one_message(windowed_engine):
    limited = ["sh", "-c", f'ulimit -v {2**21}; OPENBLAS_NUM_THREADS=1 exec "$@"', "sh", *MBUILD]
    flags = ["--kv-cache-bytes", "2GiB", "--threads", "1"]
    done = subprocess.run([*limited, "run", windowed_engine, "5", *flags], capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"Error: there is not enough memory\n")


def test_an_idle_engines_threads_all_sleep(windowed_engine):
    before = set(Path("/proc/self/task").iterdir())

    def switches_once_asleep():
        tasks = set(Path("/proc/self/task").iterdir()) - before
        states = [(task / "status").read_text() for task in sorted(tasks)]
        return all("S (sleeping)" in state for state in states) and [
            state.partition("voluntary_ctxt_switches")[2] for state in states
        ]

    with Engine(windowed_engine, threads=3) as engine:
        engine.generate([5] * 200, SamplingParams(max_tokens=4))

        def undisturbed():
            first = switches_once_asleep()
            time.sleep(0.5)
            return first == switches_once_asleep() and first

        assert len(eventually(undisturbed)) >= 3
