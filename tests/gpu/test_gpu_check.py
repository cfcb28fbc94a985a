"""`make gpu-check` must work on the day that someone has a GPU, on a host with few packages."""

import json
import os
import subprocess
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from gpu_check import kit as gpu_kit
from gpu_check.__main__ import ROOT, STAGES
from mbuild_runtime import _core
from support.environments import linked_environment, with_dependencies
from support.miniature import Miniature

HOST_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "onnx",
    "onnxscript",
    "onnxruntime",
    "cuda-bindings",
)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """An environment with links to the host's packages, and no others."""
    folder = tmp_path_factory.mktemp("host")
    # The host has no pydantic, which only the newest versions of transformers' CLI bring.
    linked_environment(folder, with_dependencies(HOST_PACKAGES, without=["pydantic"]))
    return folder / "bin"


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    def wheel_of_what_is_built(_, wheels):
        """test_install.py builds a real one, which takes a minute."""
        with zipfile.ZipFile(wheels / "mbuild_engines.whl", "w") as wheel:
            wheel.write(_core.__file__, f"mbuild_runtime/{Path(_core.__file__).name}")
            metadata = distribution("mbuild-engines").read_text("METADATA")
            wheel.writestr("mbuild_engines-0.dist-info/METADATA", metadata)

    work, config = (
        tmp_path_factory.mktemp("kit"),
        Miniature("small-3.1-fp8", num_hidden_layers=1).config,
    )
    config["vision_config"]["image_size"] = 56
    (work / "config.json").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_kit, "build_wheel", wheel_of_what_is_built)
        gpu_kit.main([str(work / "kit"), "--model", str(work)], standalone_mode=False)
    return work / "kit"


def gpu_check(host, kit, work, **environment):
    settings = [f"PYTHON={host}/python", f"KIT={kit}", f"RESULTS={work}/out.json", "FLAGS=--small"]
    offline = {"PIP_NO_INDEX": "1", "PATH": os.defpath}
    done = subprocess.run(
        ["make", "gpu-check", *settings],
        cwd=ROOT,
        env=os.environ | offline | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((work / "out.json").read_text())


def test_with_no_gpu_it_skips_with_a_reason(host, kit, real_gpu, tmp_path):
    if real_gpu:
        pytest.skip("this machine has a GPU")
    [(stage, result)] = gpu_check(host, kit, tmp_path).items()
    assert (stage, result["status"], result["why"][:8]) == ("gpu", "skipped", "no GPU: ")


def test_a_rehearsal_on_the_simulated_driver(host, kit, tmp_path):
    for hidden in (
        "mistral_common",
        "llguidance",
        "pydantic",
        "tensorrt_rtx",
        "compressed_tensors",
        "mbuild",
    ):
        assert subprocess.run(
            [host / "python", "-c", f"import {hidden}"], capture_output=True
        ).returncode
    simulated = {
        "PYTHONPATH": f"{ROOT}/tests/support/simulated_host",
        "SIMULATED_HOST": str(tmp_path),
    }
    results = gpu_check(host, kit, tmp_path, **simulated)
    assert list(results) == ["gpu", *STAGES]
    assert [results[stage]["status"] for stage in STAGES] == [*["passed"] * 6, "skipped"]
    assert results["kernels"]["cubins"] == len(list(kit.rglob("*.cubin")))
    assert list(results["main_job"]["mean log-probability gap"]) == [
        "batch",
        "prefix cache",
        "image",
        "speculation",
    ]
    assert len(results["tune"]["beside torch"]) == 6  # five GEMMs and attention
    assert [row["rows"] for row in results["formats"]["beside torch"]] == ["1"]
    assert [row["shape"] for row in results["experts"]["times"]] == ["1", "1 decoding"]
    assert list(results["speed"]["decode tokens/s"])[:2] == ["1 streams", "2 streams"]
    assert results["speed"]["encoder"]["patches"] == 16
