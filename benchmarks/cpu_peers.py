"""Measures one model on mbuild, llama.cpp and OpenVINO in turn. The machine should be idle.

PEERS is a folder with to_gguf.py, llama_speed.py and openvino_speed.py. Each of the last two prints
its tokens per second as JSON.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import click
import torch
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from safetensors.torch import save_file

from mbuild_runtime import _core

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HERE = Path(__file__).parent
SMALL = HERE.parent / "tests/configs/Mistral-Small-3.1-24B-Instruct-2503/config.json"
LONG_CONTEXT = "4096"
WORKLOADS = ("decode_1", "prefill_512", "decode_16", f"decode_1_at_{LONG_CONTEXT}")
BF16_PEERS = ("llama.cpp BF16", "OpenVINO")
MBUILD = (sys.executable, "-m", "mbuild")

Command = list[str | Path]


def output(command: Command) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{command} failed: {done.stderr[-1000:]}")
    return done.stdout


def write_wide_checkpoint(folder: Path) -> None:
    """Writes four layers of Small 3.1 with random weights and SmolLM2's vocabulary."""
    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"]), folder)
    config = json.loads((folder / "config.json").read_bytes()) | {"num_hidden_layers": 4}
    widths = (
        "hidden_size",
        "intermediate_size",
        "head_dim",
        "num_attention_heads",
        "num_key_value_heads",
    )
    config |= {key: json.loads(SMALL.read_bytes())["text_config"][key] for key in widths}
    (folder / "config.json").write_text(json.dumps(config))

    from transformers import LlamaConfig, LlamaModel

    with torch.device("meta"):
        shapes = LlamaModel(LlamaConfig(**config)).state_dict()
    noise = (torch.randn(2**20 + 1) * 0.01).bfloat16()
    tensors = {
        f"model.{name}": noise.repeat(each.numel() // len(noise) + 1)[: each.numel()].view(
            each.shape
        )
        + (each.ndim == 1)
        for name, each in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")


def contenders(peers: Path, python: str, work: Path, wide: bool) -> list[tuple[str, Command]]:
    work.mkdir(parents=True, exist_ok=True)
    extras: Command = [python, HERE / "llama_extras.py", peers]
    model = str(work / "checkpoint") if wide else MODEL
    if wide and not Path(model).exists():
        write_wide_checkpoint(Path(model))
    convert: Command = [*extras, "convert"] if wide else [python, peers / "to_gguf.py"]
    for precision in ("BF16", "F16") if wide else ("BF16", "F16", "Q8_0"):
        if not (path := work / f"{precision}.gguf").exists():
            output([*convert, model, path, precision])
    for name, flags in {"bf16": [], **({} if wide else {"fp8": ["--quantize", "fp8"]})}.items():
        if not (work / name).exists():
            output([*MBUILD, "compile", model, "-o", work / name, *flags])

    ours: Command = [sys.executable, HERE / "cpu_workloads.py"]
    commands: list[tuple[str, Command]] = [
        ("llama.cpp BF16", [python, peers / "llama_speed.py", work / "BF16.gguf"]),
        ("OpenVINO", [python, peers / "openvino_speed.py", work / "F16.gguf"]),
        ("mbuild BF16", [*ours, work / "bf16"]),
    ]
    if wide:
        return commands
    commands += [
        ("llama.cpp BF16", [*extras, "long", work / "BF16.gguf", LONG_CONTEXT]),
        ("mbuild BF16", [*ours, work / "bf16", "--context", LONG_CONTEXT]),
        ("llama.cpp Q8_0", [python, peers / "llama_speed.py", work / "Q8_0.gguf"]),
        ("mbuild FP8", [*ours, work / "fp8"]),
    ]
    if "avx2" in _core.available_kernels()[1:]:
        commands.append(("mbuild BF16, held to AVX2", [*ours, work / "bf16", "--executor", "avx2"]))
    return commands


def first_token_seconds(engine: Path) -> float:
    start = time.perf_counter()
    command: Command = [*MBUILD, "run", engine, "Why is the sky blue?", "--max-tokens", "4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        assert process.stdout.read(1), "the engine gave no text"
        elapsed = time.perf_counter() - start
        process.communicate()
    return elapsed


def plot(ratios: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, workload in zip(figure.subplots(1, 4, sharey=True), WORKLOADS, strict=True):
        values = [each.get(workload, 0) for each in ratios.values()]
        colours = ["tab:orange" if "mbuild" in name else "silver" for name in ratios]
        bars = axes.barh(list(ratios), values, color=colours)
        axes.bar_label(bars, [f" {value:.2f}" if value else "" for value in values])
        axes.set(title=workload, xlim=(0, max(*values, 1) * 1.3))
    axes.invert_yaxis()
    figure.supxlabel("Speed, as a ratio to the faster BF16 peer")
    figure.savefig(path, dpi=80)


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.option("--peer-python", default=sys.executable, help="A Python with the peers installed.")
@click.option("--work", type=Path, default="engines/peers", help="Where the models are written.")
@click.option("--wide", is_flag=True, help="Four layers of Small 3.1, instead of SmolLM2-360M.")
@click.option("--rounds", default=3, show_default=True)
def main(peers: Path, peer_python: str, work: Path, wide: bool, rounds: int) -> None:
    commands = contenders(peers, peer_python, work / "wide" if wide else work, wide)
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, command in commands * rounds:
        figures = json.loads(output(command).splitlines()[-1])
        click.echo(f"{name}: {figures}", err=True)
        for workload, rate in figures.items():
            rates[name][workload].append(rate)

    medians = {
        name: {workload: statistics.median(runs) for workload, runs in own.items()}
        for name, own in rates.items()
    }
    best = {work: max(medians[peer].get(work, 0) for peer in BF16_PEERS) for work in WORKLOADS}
    ratios = {name: {w: rate / best[w] for w, rate in own.items()} for name, own in medians.items()}
    print(f"| Tokens/s (ratio to the faster BF16 peer) | {' | '.join(WORKLOADS)} |\n{'|---' * 5}|")
    for name, own in medians.items():
        cells = (f"{own[w]:.1f} ({ratios[name][w]:.2f})" if w in own else "" for w in WORKLOADS)
        print(f"| {name} | {' | '.join(cells)} |")
    if not wide:
        plot(ratios, work / "peers.png")
        start_up = statistics.median(first_token_seconds(work / "bf16") for _ in range(rounds))
        print(f"\nFrom the start of `mbuild run` to its first token: {start_up:.2f} s")


if __name__ == "__main__":
    main()
