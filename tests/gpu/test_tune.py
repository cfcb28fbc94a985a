"""`mbuild tune`, and which tactic an engine then runs."""

import json
import shutil
from dataclasses import replace

import pytest

from mbuild.tune import bench
from mbuild_plugins.gpu.launch import Tactic
from mbuild_plugins.gpu.launchers import gemm
from mbuild_runtime.executors.gpu.cuda import find_gpu
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.launches import StoredLaunches
from support.cli import compile_engine, mbuild, refusal
from support.miniature import Miniature

OP, SHAPE = "Bf16Gemm x=BF16[tokens,64] out=BF16[tokens,80]", "1"


@pytest.fixture(scope="module")
def untuned(tmp_path_factory):
    """A miniature's GEMMs have one tactic each, so this gives one shape a choice of three."""
    work, best_few, calls = tmp_path_factory.mktemp("untuned"), gemm.best_few, []

    def three_at_first(tactics, multiprocessors, weight_bytes):
        [best] = best_few(tactics, multiprocessors, weight_bytes)
        calls.append(weight_bytes)
        if weight_bytes == 2 * 64 * 80 and calls.count(weight_bytes) == 1:
            return [best, *(tactic for tactic in tactics if tactic != best)][:3]
        return [best]

    (work / "config.json").write_text(
        json.dumps(Miniature("ministral-8b", num_hidden_layers=1).config)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm, "best_few", three_at_first)
        return compile_engine(work, work / "engine", "--no-weights", "--target", "h100")


@pytest.fixture
def folder(untuned, tmp_path):
    return shutil.copytree(untuned, tmp_path / "engine")


@pytest.fixture
def driver(use_gpu):
    return use_gpu("h100", "NVIDIA H100")


@pytest.fixture
def names(untuned):
    """The names of the three tactics, with the default first."""
    return [t.name for t in StoredLaunches.read(untuned / "targets/h100").ops[OP].tactics[SHAPE]]


def open_target(folder):
    return GpuTarget(EngineFolder(folder), "h100", find_gpu(0))


def rig_tactics(monkeypatch, seconds, broken=()):
    """Sets each tactic's time. A broken one sums only half of its inputs."""
    error = bench.Trial.error

    def error_of_what_runs(trial, tactic):
        [launch] = tactic.launches
        short = replace(launch, arguments=(*launch.arguments[:-1], 32))
        return error(trial, replace(tactic, launches=(short,)) if tactic.name in broken else tactic)

    monkeypatch.setattr(bench.Trial, "error", error_of_what_runs)
    monkeypatch.setattr(bench.Trial, "timer", lambda _, tactic: lambda: seconds[tactic.name])


def test_the_winner_is_stored_for_this_gpu_alone(folder, driver, names, monkeypatch):
    assert "h100 (cubins; not tuned)" in mbuild("inspect", folder).stdout
    default = open_target(folder).tactic(OP, SHAPE).name
    winner = next(name for name in names if name != default)
    rig_tactics(monkeypatch, dict.fromkeys(names, 3.0) | {winner: 2.0})
    assert "1 of 1 shapes changed, 1.50x as fast" in mbuild("tune", folder).stdout
    assert "h100 (cubins; tuned on NVIDIA H100)" in mbuild("inspect", folder).stdout
    assert open_target(folder).tactic(OP, SHAPE).name == winner
    driver.name = "NVIDIA H200"
    assert open_target(folder).tactic(OP, SHAPE).name == default
    assert driver.allocations == {}


def test_a_wrong_tactic_is_reported_and_never_chosen(folder, driver, names, monkeypatch):
    default = open_target(folder).tactic(OP, SHAPE).name
    rig_tactics(monkeypatch, dict.fromkeys(names, 3.0) | {default: 1.0}, broken=[default])
    assert f"wrong, and never to be chosen: {default} for {OP}" in mbuild("tune", folder).stdout
    for driver.name in ("NVIDIA H100", "NVIDIA H200"):
        assert open_target(folder).tactic(OP, SHAPE).name != default


def test_with_no_right_tactic_nothing_is_stored(folder, driver, names, monkeypatch):
    before = (folder / "manifest.json").read_bytes()
    rig_tactics(monkeypatch, {}, broken=names)
    assert f"every tactic for {OP} at 1 rows gives a wrong result" in refusal("tune", folder)
    assert (folder / "manifest.json").read_bytes() == before


def test_a_tuning_that_dies_as_it_stores_leaves_a_whole_engine(folder, driver, monkeypatch):
    def fail(_):
        raise OSError("the disk has gone")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fail)
        patch.setattr(bench, "COLD_BYTES", 0)
        assert "the disk has gone" in refusal("tune", folder)
    assert "not tuned" in mbuild("inspect", folder).stdout
    mbuild("compile", folder)


def test_the_default_follows_the_drivers_sm_count(untuned, driver):
    def chosen(multiprocessors):
        driver.multiprocessors = multiprocessors
        target = open_target(untuned)
        op = target.launches.ops[OP]
        op.tactics[SHAPE] = [
            Tactic("one wave of 132", (), tiles=132, tile_seconds=1.0),
            Tactic("small tiles", (), tiles=456, tile_seconds=0.3),
            Tactic("measured", (), tiles=132, tile_seconds=9.0),
        ]
        by_model = target.tactic(OP, SHAPE).name
        op.measured[SHAPE] = "measured"
        return by_model, target.tactic(OP, SHAPE).name

    assert chosen(132) == ("one wave of 132", "measured")
    assert chosen(114) == ("small tiles", "small tiles")


def test_a_cpu_engine_has_nothing_to_tune(windowed_engine, driver):
    driver.multiprocessors = 132
    assert "--target h100`" in refusal("tune", windowed_engine)
    assert "only a GPU target" in refusal("tune", windowed_engine, "--device", "cpu")
