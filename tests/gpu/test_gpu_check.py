"""`make gpu-check` must work on the day that someone has a GPU."""

import json

import pytest
from click.testing import CliRunner

from gpu_check import main
from gpu_speed import measure
from mbuild_runtime.executors.gpu.cuda import find_gpu
from mbuild_runtime.folder.engine_folder import EngineFolder
from support.cli import compile_engine
from support.gpu_rig import teach
from support.miniature import Miniature


def test_with_no_gpu_it_skips_with_a_reason(real_gpu, tmp_path):
    if real_gpu:
        pytest.skip("this machine has a GPU")
    assert CliRunner().invoke(main, ["--output", tmp_path / "out.json"]).exit_code == 0
    assert json.loads((tmp_path / "out.json").read_text())["skipped"].startswith("no GPU: ")


def test_the_speed_benchmark_covers_every_op(use_gpu, monkeypatch, tmp_path):
    driver = use_gpu("h100", "NVIDIA H100")
    monkeypatch.setattr("gpu_speed.REPEATS", 1)
    config = Miniature("small-3.1-fp8", num_hidden_layers=1).config
    config["vision_config"]["image_size"] = 56
    (tmp_path / "config.json").write_text(json.dumps(config))
    folder = compile_engine(tmp_path, tmp_path / "engine", "--no-weights", "--target", "h100")
    teach(driver, folder, "h100")
    spec = EngineFolder(folder).spec
    figures = measure(find_gpu(0), spec, folder / "targets/h100", batch=2, length=16)
    names = {row["kernel"] for row in figures["kernels"]}
    assert {"decode 2 x 16: PagedWindowAttention", "prefill x 16: W8A8Gemm [16, 336, 80]"} <= names
    assert figures["encoder"]["patches"] == 16
    assert list(figures["tokens/s"]) == ["1 streams", "2 streams"]
