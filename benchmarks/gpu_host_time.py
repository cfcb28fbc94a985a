"""The host's time for a step of a full-size GPU engine, on a driver that does nothing.

Every rank is a real process with the real bindings, and all of them share this machine's cores. It
needs a build of torch without CUDA, since that one would load the real NCCL.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click

from mbuild.output.weights import stored_types
from mbuild_plugins import panels
from mbuild_runtime import Engine, SamplingParams
from mbuild_runtime.format.manifest import WEIGHTS, FileRecord, Manifest, rank_weights
from mbuild_runtime.format.tensor_file import TensorFile, TensorWriter

MODEL = Path(__file__).parents[1] / "tests/configs/Devstral-2-123B-Instruct-2512"


def attach_empty_weights(folder: Path) -> None:
    """Sparse files, which the driver never reads."""
    manifest = Manifest.read(folder)
    types, files = stored_types(manifest.spec), dict(manifest.files)
    for name in (WEIGHTS, *map(rank_weights, range(manifest.spec.tp))):
        with (folder / name).open("wb") as file:
            TensorWriter(file, types)
            size = file.truncate(file.tell() + sum(kind.nbytes for kind in types.values()))
        files[name] = FileRecord(size, "", TensorFile(folder / name).header_sha256)
    replace(manifest, files=files, weights_layout=panels.LAYOUT).write(folder)


def measure(folder: Path) -> None:
    print("| Streams | Host time for a step |\n|---|---|")
    with Engine(folder, max_model_len=8192) as engine:
        for streams in (1, 16, 256):
            times, tokens = [], 100 + 1000 // streams
            for _ in range(5):
                start = time.perf_counter()
                engine.generate([[5]] * streams, SamplingParams(max_tokens=tokens, ignore_eos=True))
                times.append((time.perf_counter() - start) / tokens)
            print(f"| {streams} | {statistics.median(times) * 1000:.2f} ms |")


@click.command(help=__doc__)
@click.option("--model", type=Path, default=MODEL)
@click.option("--tp", default="8")
@click.option("--engine", type=Path, hidden=True)
def main(model: Path, tp: str, engine: Path | None) -> None:
    if engine:
        return measure(engine)
    with tempfile.TemporaryDirectory() as work:
        folder, source = Path(work, "engine"), Path(__file__).with_name("null_driver.cpp")
        for library in ("libcuda.so.1", "libnccl.so.2"):
            subprocess.run(
                ["c++", "-shared", "-fPIC", source, "-o", Path(work, library)], check=True
            )
        flags = ["--no-weights", "--target", "h200", "--tp", tp]
        subprocess.run(
            [sys.executable, "-m", "mbuild", "compile", model, "-o", folder, *flags], check=True
        )
        attach_empty_weights(folder)
        environment = os.environ | {"LD_LIBRARY_PATH": work}
        subprocess.run([sys.executable, __file__, "--engine", folder], env=environment, check=True)


if __name__ == "__main__":
    main()
