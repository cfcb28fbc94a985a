"""Measures each weight format's size, and how far it moves a model from float32.

Every engine and GGUF file reads the same page of prose, and transformers in float32 is the
reference. The gap is the mean absolute difference in the log-probability of each next token. The KL
divergence compares the whole distribution. With no FORMATS, all are measured.

Run it with PYTHONPATH=tests, which holds the writer of the compressed-tensors checkpoints.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cpu_models import HERE, HUB_NAMES, MBUILD, ModelFiles, output
from mbuild_runtime import _core
from mbuild_runtime.executors.cpu import executor as cpu
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import WEIGHTS
from mbuild_runtime.format.program import Program
from mbuild_runtime.utils import host

OURS = ("bf16", "fp8", "int8", "int4")
FP8_CACHE = "bf16-fp8-cache"
PUBLISHED = {"w4a16": "W4A16", "nvfp4": "NVFP4", "fp8-block": "FP8_BLOCK"}
"""compressed-tensors' presets. They are rounded to the nearest, with no calibration."""
GGUF = ("Q8_0", "Q4_K_M", "Q4_0")
FORMATS = (*OURS, FP8_CACHE, *PUBLISHED, *GGUF)
CONTEXT = 512
MEASURES = "Gap, in nats | KL divergence | Top-1 agreement"


def read_text(checkpoint: str) -> tuple[list[int], list[int]]:
    """Returns the tokens that a model reads, and the token that follows each."""
    text = (HERE / "quality_text.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(checkpoint).encode(text)
    return tokens[:-1], tokens[1:]


def measures(reference: torch.Tensor, logits: torch.Tensor, following: list[int]) -> str:
    exact, rounded = reference.log_softmax(-1), logits.log_softmax(-1)
    gap = (exact - rounded).gather(1, torch.tensor(following)[:, None]).abs().mean()
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
    agreement = (exact.argmax(-1) == rounded.argmax(-1)).double().mean()
    return f"{gap:.3f} | {divergence:.4f} | {agreement:.1%}"


def reference_logits(files: ModelFiles, tokens: list[int]) -> torch.Tensor:
    """The logits are saved, because computing them takes longer than measuring an engine."""
    path = files.folder / "float32.pt"
    if not path.exists() or torch.load(path)["tokens"] != tokens:
        model = AutoModelForCausalLM.from_pretrained(files.checkpoint(), dtype=torch.float32)
        with torch.inference_mode():
            torch.save({"tokens": tokens, "logits": model(torch.tensor([tokens])).logits[0]}, path)
    logits: torch.Tensor = torch.load(path)["logits"]
    return logits


def engine_in(files: ModelFiles, name: str) -> Path:
    if name in OURS or (files.folder / name).exists():
        return files.engine(name)
    command = [*MBUILD, "compile", "-o", str(files.folder / name)]
    if name == FP8_CACHE:
        output([*command, files.checkpoint(), "--kv-dtype", "fp8"])
    else:
        with TemporaryDirectory(dir=files.folder) as checkpoint:
            write_published(files.checkpoint(), PUBLISHED[name], Path(checkpoint))
            output([*command, checkpoint])
    return files.folder / name


def write_published(model: str, preset: str, folder: Path) -> None:
    from support.quantizers import save_compressed, scheme

    save_compressed(AutoModelForCausalLM.from_pretrained(model), folder, scheme(preset))
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def engine_logits(path: Path, tokens: list[int]) -> Any:
    folder = EngineFolder(path)
    limits = Limits(context=CONTEXT, sequences=1, max_batch_tokens=CONTEXT, kv_cache_bytes=None)
    kernels, threads = cpu.choose_kernels(None), host.usable_threads()
    executor = cpu.open_cpu_executor(folder, limits, kernels, threads, 0)
    # Passed as draft tokens, the text gets logits at every position in one step.
    scheduler = _core.Scheduler(executor.pages, KvGeometry(folder.spec).windows, CONTEXT, 1, False)
    scheduler.add(0, tokens[:1], CONTEXT)
    scheduler.propose(0, tokens[1:])
    executor.forward(scheduler.plan())
    logits = Program.read(folder.target(cpu.TARGET, cpu.TARGET_VERSION)).result
    return np.array(executor.core.buffer(logits))


def gguf_logits(files: ModelFiles, path: Path, tokens: list[int]) -> Any:
    with TemporaryDirectory() as folder:
        logits = Path(folder, "logits.npy")
        output([*files.llama_extras, "logits", path, json.dumps(tokens), logits])
        return np.load(logits)


@click.command(help=__doc__)
@click.argument("formats", nargs=-1, type=click.Choice(FORMATS))
@click.option("--peers", type=Path, help="The folder of the peers' scripts, which GGUF rows need.")
@click.option("--peer-python", default=sys.executable, help="A Python with the peers installed.")
@click.option("--work", type=Path, default="engines/peers", help="Where the models are written.")
@click.option("--model", type=click.Choice(list(HUB_NAMES)), default="1.7b", show_default=True)
def main(formats: tuple[str, ...], peers: Path, peer_python: str, work: Path, model: str) -> None:
    formats = formats or FORMATS
    if peers is None and set(formats) & set(GGUF):
        raise click.UsageError(f"{', '.join(GGUF)} need --peers")
    files = ModelFiles(model, work / model, peers, peer_python)
    files.folder.mkdir(parents=True, exist_ok=True)
    tokens, following = read_text(files.checkpoint())
    reference = reference_logits(files, tokens)

    print(f"| {len(tokens)} tokens | MB | {MEASURES} |")
    print("|---|---|---|---|---|")
    for name in formats:
        if name in GGUF:
            weights = files.gguf(name)
            logits = gguf_logits(files, weights, tokens)
        else:
            weights = engine_in(files, name) / WEIGHTS
            logits = engine_logits(weights.parent, tokens)
        measured = measures(reference, torch.from_numpy(logits), following)
        print(f"| {name} | {weights.stat().st_size / 1e6:,.0f} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
