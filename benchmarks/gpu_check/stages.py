"""Runs one stage of the check in this process. Its findings are written even if it fails."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from mbuild_runtime import MbuildError
from mbuild_runtime.executors.choose import choose_gpu
from mbuild_runtime.executors.gpu.cuda import find_gpu
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.format.engine_folder import EngineFolder

Report = dict[str, Any]


def open_target(work: Path) -> GpuTarget:
    folder = EngineFolder(work / "engine")
    found = choose_gpu(folder, "cuda", None)
    assert found is not None
    return GpuTarget(folder, found[1], found[0])


def gpu(work: Path, small: bool, report: Report) -> None:
    try:
        report |= asdict(find_gpu(0))
    except MbuildError as error:
        report |= {"status": "skipped", "why": f"no GPU: {error}"}
        return
    target = open_target(work)
    report["target"] = target.sku.name
    report["cubins by triton"] = target.folder.manifest.targets[target.sku.name]["triton"]
    report["versions"] = {name: version(name) for name in ("torch", "triton", "transformers")}


def kernels(work: Path, small: bool, report: Report) -> None:
    from gpu_check.kernels import check_every_cubin

    check_every_cubin(open_target(work), report, largest_too=not small)


def main_job(work: Path, small: bool, report: Report) -> None:
    from gpu_check.main_job import compile_and_generate

    compile_and_generate(open_target(work).sku.name, work, report, small=small)


def tune(work: Path, small: bool, report: Report) -> None:
    from gpu_check import beside_torch
    from mbuild.cli import main

    main(["tune", str(work / "engine")], standalone_mode=False)
    target = open_target(work)
    report |= target.folder.manifest.targets[target.sku.name]["tuned"]
    sizes: Any = ([1], {"decode": [(20, 1)]}) if small else ()
    report["beside torch"] = rows = list[Report]()
    for row in beside_torch.run(target, *sizes):
        rows.append(row)
    assert not report["wrong"], "some tactics give wrong results"


def speed(work: Path, small: bool, report: Report) -> None:
    from gpu_check.speed import Workload, run

    workload = Workload((1, 2), 3, 4, (9,), max_batch_tokens=16, repeats=1) if small else Workload()
    report |= run(open_target(work), workload)


def formats(work: Path, small: bool, report: Report) -> None:
    from gpu_check.formats import check_formats

    target = open_target(work)
    check_formats(target.gpu, target.sku, report, small=small)


def experts(work: Path, small: bool, report: Report) -> None:
    from gpu_check.experts import check_experts

    target = open_target(work)
    check_experts(target.gpu, target.sku, report, small=small)


def sanitizer(work: Path, small: bool, report: Report) -> None:
    """Repeats stage 1 under compute-sanitizer, at each cubin's smallest shape.

    Every tensor gets an allocation of its own.
    """
    if not (tool := shutil.which("compute-sanitizer")):
        report |= {"status": "skipped", "why": "compute-sanitizer is not on the PATH"}
        return
    entries = {cubin.entry for cubin in open_target(work).launches.cubins.values()}
    ours = [f"--kernel-name=kne={entry}" for entry in sorted(entries)]
    check = [sys.executable, "-m", "gpu_check.stages", "kernels", str(work), "--small"]
    done = subprocess.run(
        [tool, "--error-exitcode=1", "--report-api-errors=no", "--padding=64", *ours, *check],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
    report["memcheck"] = done.stdout.splitlines()[-40:]
    done.check_returncode()


_STAGES = {
    stage.__name__: stage
    for stage in (gpu, kernels, main_job, tune, speed, formats, experts, sanitizer)
}


@click.command(help=__doc__)
@click.argument("stage", type=click.Choice(list(_STAGES)))
@click.argument("work", type=Path)
@click.option("--small", is_flag=True)
def run_stage(stage: str, work: Path, small: bool) -> None:
    report: Report = {}
    try:
        _STAGES[stage](work, small, report)
    except Exception as error:
        report["why"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        (work / f"{stage}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    run_stage()
