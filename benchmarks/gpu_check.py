"""Everything that needs a GPU: parity, compute-sanitizer, and speed. Writes the results as JSON."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from mbuild_runtime import MbuildError
from mbuild_runtime.executors.choose import skus_for
from mbuild_runtime.executors.gpu.cuda import Gpu, find_gpu
from mbuild_runtime.folder.engine_folder import EngineFolder

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "tests/configs/Mistral-Small-3.1-24B-Instruct-2503-FP8-dynamic"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--gpu"]
EXECUTOR_TESTS = ["tests/gpu/test_executors.py", "tests/gpu/test_encoder.py"]
KERNEL_TESTS = ["tests/gpu", *(f"--ignore={path}" for path in EXECUTOR_TESTS)]


def outcome(command: list[str]) -> str:
    return "failed" if subprocess.run(command, cwd=ROOT).returncode else "passed"


def sanitize() -> str:
    if not shutil.which("compute-sanitizer"):
        return "skipped: compute-sanitizer is not on the PATH"
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=application-only"]
    return outcome([*sanitizer, *PYTEST, *KERNEL_TESTS])


def speed(gpu: Gpu, target: str) -> object:
    from gpu_speed import measure

    with tempfile.TemporaryDirectory() as work:
        command = [sys.executable, "-m", "mbuild", "compile", str(MODEL), "-o", work]
        subprocess.run([*command, "--no-weights", "--target", target], check=True)
        try:
            return measure(gpu, EngineFolder(Path(work)).spec, Path(work, "targets", target))
        except MbuildError as error:
            click.echo(error, err=True)
            return "failed"


@click.command(help=__doc__)
@click.option("--output", type=Path, required=True)
def main(output: Path) -> None:
    results: dict[str, Any] = {}

    def record(name: str, result: object) -> None:
        results[name] = result
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(results, indent=1))
        click.echo(f"{name}: {json.dumps(result, indent=1)}")

    try:
        gpu = find_gpu(0)
    except MbuildError as error:
        return record("skipped", f"no GPU: {error}")
    if not (targets := skus_for(gpu)):
        return record("skipped", f"mbuild has no target for {gpu.name}")
    record("gpu", {"name": gpu.name, "target": targets[0]})
    record("kernel parity", outcome([*PYTEST, *KERNEL_TESTS]))
    record("miniature parity", outcome([*PYTEST, *EXECUTOR_TESTS]))
    record("compute-sanitizer", sanitize())
    record("speed", speed(gpu, targets[0]))
    sys.exit("failed" in results.values())


if __name__ == "__main__":
    main()
