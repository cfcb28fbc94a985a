"""Gathers what `make gpu-check` needs on a host with no network: wheels, and Small 3.1's cubins.

That host needs Python with torch, Triton, transformers, onnx, onnxscript and cuda-bindings.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import click

from gpu_check.__main__ import ROOT

MODEL = ROOT / "tests/configs/Mistral-Small-3.1-24B-Instruct-2503-FP8-dynamic"
MAX_BYTES = 64 * 2**20
_WHEELS = ("cachetools", "msgspec", "ruamel.yaml")


def build_wheel(python: str, wheels: Path) -> None:
    subprocess.run(
        [python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", wheels, ROOT], check=True
    )


@click.command(help=__doc__)
@click.argument("kit", type=Path)
@click.option("--target", default="h100", show_default=True, help="The host's GPU.")
@click.option("--python", default=sys.executable, help="One of the host's Python version.")
@click.option("--model", type=Path, default=MODEL, help="A folder with another config.")
def main(kit: Path, target: str, python: str, model: Path) -> None:
    shutil.rmtree(wheels := kit / "wheels", ignore_errors=True)
    subprocess.run([python, "-m", "pip", "download", "-q", "-d", wheels, *_WHEELS], check=True)
    build_wheel(python, wheels)
    build = ["compile", str(model), "-o", str(kit / "engine"), "--no-weights", "--target", target]
    subprocess.run([sys.executable, "-m", "mbuild", *build], check=True)
    size = sum(path.stat().st_size for path in kit.rglob("*"))
    if size > MAX_BYTES:
        raise click.ClickException(f"{kit} takes {size:,} bytes, and may take {MAX_BYTES:,}")
    click.echo(f"wrote {kit} ({size / 2**20:.0f} MiB)")


if __name__ == "__main__":
    main()
