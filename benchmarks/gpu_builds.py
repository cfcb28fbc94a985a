"""Measures the time and memory of `--no-weights` builds of each config, from a cold kernel cache.

Memory is the peak of the whole process tree, sampled ten times a second.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click

from mbuild_plugins.gpu.skus import SKUS

CONFIGS = Path(__file__).parents[1] / "tests/configs"
EXPERT_BUILDS = (
    ("Mixtral-8x7B-Instruct-v0.1", "a100", "2"),
    ("Mistral-Small-4-119B-2603", "h200", "1"),
    ("Mistral-Small-4-119B-2603", "rtx5090", "8"),
    ("Mistral-Large-3-675B-Instruct-2512", "h200", "8"),
)


def tree_bytes(pid: int | str) -> int:
    with suppress(OSError):  # it has just ended
        process = Path(f"/proc/{pid}")
        children = [c for f in process.glob("task/*/children") for c in f.read_text().split()]
        own = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return own + sum(map(tree_bytes, children))
    return 0


def build(config: Path, target: str, tp: str) -> str:
    with tempfile.TemporaryDirectory() as work:
        command = [sys.executable, "-m", "mbuild", "compile", str(config), "-o", f"{work}/engine"]
        environment = {**os.environ, "TRITON_CACHE_DIR": f"{work}/cache"}
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(
            [*command, "--no-weights", "--target", target, "--tp", tp],
            env=environment,
            stderr=subprocess.DEVNULL,
        ) as process:
            while process.poll() is None:
                peak = max(peak, tree_bytes(process.pid))
                time.sleep(0.1)
        if process.returncode:
            raise click.ClickException(f"{config.name} does not build for {target}")
        return f"{time.perf_counter() - start:.0f} s, {peak / 2**30:.1f} GiB"


@click.command(help=__doc__)
@click.option("--target", "targets", multiple=True, default=list(SKUS))
@click.option("--model", default="", help="Only the configs with this in their names.")
@click.option("--tp", default="1")
@click.option("--experts", is_flag=True, help="Instead, the usual builds of models with experts.")
def main(targets: list[str], model: str, tp: str, experts: bool) -> None:
    if experts:
        print("| Model | Target | `--tp` | Build |\n|---|---|---|---|")
        for name, target, ranks in EXPERT_BUILDS:
            if model in name and target in targets:
                figures = build(CONFIGS / name, target, ranks)
                print(f"| {name} | `{target}` | {ranks} | {figures} |", flush=True)
        return
    print(f"| Model | {' | '.join(targets)} |\n|---|{'---|' * len(targets)}")
    for config in sorted(
        path for path in CONFIGS.glob(f"*{model}*" if model else "*") if path.is_dir()
    ):
        print(
            f"| {config.name} | {' | '.join(build(config, t, tp) for t in targets)} |", flush=True
        )


if __name__ == "__main__":
    main()
