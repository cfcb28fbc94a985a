"""Usage: nightly.py RECIPE FOLDER

Benchmarks RECIPE against its baseline in FOLDER. The first run of a workload becomes its baseline,
and no later run replaces that, so small slowdowns add up until they fail.
"""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

from mbuild.bench.run import workload
from mbuild.config.recipe import read_recipe

RESULTS = Path("bench-results")


def baseline_for(path: Path, folder: Path) -> Path:
    """Serving options and peers are no part of a workload, so a change to them is measured."""
    recipe = read_recipe(path)
    build = recipe.build
    model = [build.model, build.revision, build.draft, build.quantize, build.kv_dtype, build.tp]
    model += [build.lora] if build.lora else []
    settings = [model, workload(recipe.bench), sorted(set(recipe.bench.concurrency))]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return folder / f"{path.stem}-{digest[:12]}.json"


def run(recipe: Path, folder: Path) -> int:
    baseline = baseline_for(recipe, folder)
    command = [sys.executable, "-m", "mbuild", "bench", str(recipe), "-o", str(RESULTS)]
    if baseline.exists():
        return subprocess.call([*command, "--baseline", str(baseline)])
    if (status := subprocess.call(command)) == 0:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(RESULTS / "results.json", baseline)
        print(f"::warning::This workload had no baseline, so this run is now {baseline}")
    return status


if __name__ == "__main__":
    sys.exit(run(*map(Path, sys.argv[1:])))
