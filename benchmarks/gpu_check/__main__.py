"""Runs the stages, the most valuable first, and writes the results as JSON after each.

This module imports only the standard library. Each stage is a process of its own, which has the
kit's wheels and this tree's sources on its path, so that a crash or a hang loses that stage alone.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
STAGES = ("kernels", "main_job", "tune", "speed", "formats", "experts", "sanitizer")
STAGE_SECONDS = 8 * 60
_PACKAGES = ("builder/mbuild", "plugins/mbuild_plugins", "runtime/mbuild_runtime")


def unpack(kit: Path, work: Path) -> dict[str, str]:
    """Unpacks the kit into `work`, and returns the environment variables of a stage."""
    site = work / "site"
    for wheel in (kit / "wheels").glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    for package in _PACKAGES:
        shutil.copytree(ROOT / package, site / Path(package).name, dirs_exist_ok=True)
    shutil.copytree(kit / "engine", work / "engine")  # since tuning changes it
    paths = [site, ROOT / "benchmarks", ROOT / "tests", *filter(None, [os.getenv("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}


def run_stage(stage: str, work: Path, environment: dict[str, str], small: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", "gpu_check.stages", stage, str(work), *["--small"] * small]
    start = time.monotonic()
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            status = "failed" if process.wait(STAGE_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    report = work / f"{stage}.json"
    figures = json.loads(report.read_bytes()) if report.is_file() else {}
    return {"status": status, "seconds": round(time.monotonic() - start), **figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kit", type=Path, required=True, help="What `make gpu-kit` wrote.")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--stage", choices=STAGES, action="append", help="Only these.")
    parser.add_argument("--small", action="store_true", help="Tiny sizes, for a rehearsal.")
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as work:
        environment = unpack(options.kit, Path(work))
        for stage in ("gpu", *(options.stage or STAGES)):
            result = results[stage] = run_stage(stage, Path(work), environment, options.small)
            options.output.write_text(json.dumps(results, indent=1))
            print(
                f"{stage}: {result['status']} in {result['seconds']} s",
                result.get("why", ""),
                flush=True,
            )
            if stage == "gpu" and result["status"] != "passed":
                break
    return any(result["status"] not in ("passed", "skipped") for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
