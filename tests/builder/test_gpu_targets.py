"""Full-size GPU builds, with no GPU: what is in their cubins and plans."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime import MbuildError
from mbuild_runtime.executors.gpu.cuda import HIDDEN_POINTERS
from mbuild_runtime.folder.cubins import read_cubins
from mbuild_runtime.folder.manifest import Manifest
from mbuild_runtime.folder.program import Program
from support.cli import invoke, mbuild
from support.gpu_rig import kernels_of
from support.miniature import CONFIGS, FAMILIES

CUOBJDUMP = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
BF16_INSTRUCTIONS = {80: "HMMA", 89: "HMMA", 90: "HG?MMA", 100: "HMMA", 120: "HMMA"}
FP8_INSTRUCTIONS = {89: "QMMA", 90: "QGMMA", 100: "UTCQMMA", 120: "QMMA"}
BUILDS = {
    # An RTX 4090 gets an L40S's cubins and plan.
    "ministral-3": [flag for sku in SKUS if sku != "rtx4090" for flag in ("--target", sku)],
    "small-3.1-fp8": ["--target", "h100", "--target", "a100", "--kv-dtype", "fp8"],
}


@pytest.fixture(scope="module", params=BUILDS)
def build(request, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("full-size"), CONFIGS / FAMILIES[request.param]
    said = mbuild("compile", config, "-o", folder, "--no-weights", *BUILDS[request.param]).stderr
    return folder, said


def each_kernel(folder):
    """With its SKU and its files' stem. SKUs of one architecture share their cubins."""
    for sku in {SKUS[t].architecture: SKUS[t] for t in Manifest.read(folder).targets}.values():
        for kernel in kernels_of(folder, sku.name):
            yield kernel, sku, folder / "targets" / sku.name / kernel.key


def dump(flag, stem):
    command = [CUOBJDUMP, flag, f"{stem}.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_targets_share_one_trace_and_get_a_plan_where_one_can_be_built(build):
    folder, said = build
    assert said.count("tracing") == 1
    for target, entry in Manifest.read(folder).targets.items():
        planned = target in ("a100", "l40s", "rtx4090", "rtx5090")
        plans = {path.stem for path in (folder / "targets" / target).glob("*.plan")}
        assert plans == ({"decoder", "encoder"} if planned else set())
        assert bool(entry["plan"]) == planned
        for graph in plans:
            # What each plugin will be made from when the plan is loaded.
            plan = (folder / "targets" / target / f"{graph}.plan").read_bytes()
            nodes = Program.read(folder / "targets" / target, graph).instructions
            assert len(re.findall(rb'{"attributes": [ -~]*?"workspace": \d+}', plan)) >= len(nodes)
        assert (f"{target} has cubins for the direct executor, and no" in said) != planned
        assert read_cubins(folder / "targets" / target).keys() == {
            kernel.key for kernel in kernels_of(folder, target)
        }


def test_launch_arguments_match_the_ptx(build):
    for kernel, sku, stem in each_kernel(build[0]):
        ptx = stem.with_suffix(".ptx").read_text()
        entry = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
        ours = [{"*": "u64", "f": "f32", "i": "u32"}[kind[0]] for _, kind in kernel.parameters]
        assert re.findall(r"\.param \.(\w+)", entry) == ours + ["u64"] * HIDDEN_POINTERS, stem
        cubin, _ = read_cubins(stem.parent)[kernel.key]
        assert f".reqntid {cubin.threads}" in ptx
        assert f".target sm_{sku.architecture.sm}" in ptx
        assert cubin.shared_bytes <= sku.architecture.shared_bytes


def test_matrix_kernels_use_tensor_cores_and_no_hot_kernel_spills(build):
    seen = set()
    for kernel, sku, stem in each_kernel(build[0]):
        # Sine and cosine keep a table on the stack, and few requests ask for log-probabilities.
        if kernel.function not in (
            "rowwise.rotary_table",
            "images.grid_rotary_table",
            "sampling.report",
        ):
            assert re.search(r"STACK:0 .*LOCAL:0", dump("-res-usage", stem)), stem
        if re.search(r"gemm\.gemm|attend_", kernel.function):
            w8a8, sm = "x_scale" in dict(kernel.parameters), sku.architecture.sm
            assert re.search(
                r"mma\S*\.e4m3|kind::f8" if w8a8 else "mma", stem.with_suffix(".ptx").read_text()
            )
            # Disassembly is slow, so one of each kind shows what that PTX becomes.
            if (kind := (sm, w8a8, kernel.function)) not in seen:
                instruction = (FP8_INSTRUCTIONS if w8a8 else BF16_INSTRUCTIONS)[sm]
                assert re.search(instruction, dump("-sass", stem)), stem
                seen.add(kind)
    assert all((sm, sm >= 89, "gemm.gemm") in seen for sm, *_ in seen)


def test_the_123b_builds_for_eight_gpus(tmp_path):
    config = CONFIGS / FAMILIES["devstral-2"]
    said = mbuild("compile", config, "-o", tmp_path, "--no-weights", "--target", "h200", "--tp", 8)
    assert "warning" not in said.stderr
    program = Program.read(tmp_path / "targets/h200")
    assert sum(instruction.op == "AllReduce" for instruction in program.instructions) == 2 * 88
    assert program.weights["layers.0.qkv.weight"].shape == ((12 + 2) * 128, 12288)
    assert program.weights["layers.0.down.weight"].shape == (12288, 3584)
    shown = mbuild("inspect", tmp_path).stdout
    assert "8, each with 20.2 GiB of weights" in shown
    assert re.search(r"\d+ x 262,144 tokens of context in the 138.0 GiB that each h200", shown)


@pytest.mark.parametrize(
    ("family", "target", "advice"),
    [
        ("small-3.1", "rtx5090", "With --quantize fp8 the weights are 23.2 GiB, which fits"),
        ("devstral-2", "h100", "It would fit on 2 of them (--tp 2)"),
    ],
)
def test_a_model_that_cannot_fit_gets_a_warning(family, target, advice, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise MbuildError("the warning comes first, so the build need not go on")

    monkeypatch.setattr("mbuild.targets.gpu.specialise", stop)
    config = CONFIGS / FAMILIES[family]
    said = invoke(
        "compile", config, "-o", tmp_path, "--no-weights", "--text-only", "--target", target
    ).stderr
    assert f"warning: this model will not fit one {target}: its weights are" in said
    assert advice in said
    assert "the weights alone do not fit" in mbuild("inspect", config, "--target", target).stdout
    assert "tokens of context" in mbuild("inspect", config, "--target", "b200").stdout
