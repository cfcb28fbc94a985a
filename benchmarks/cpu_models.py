"""Writes the engines and GGUF files that the CPU benchmarks compare, each only once."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import click
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

HERE = Path(__file__).parent
SMALL = HERE.parent / "tests/configs/Mistral-Small-3.1-24B-Instruct-2503/config.json"
COMMITS = {
    "360m": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "1.7b": "31b70e2e869a7173562077fd711b654946d38674",
}
HUB_NAMES = {size: f"HuggingFaceTB/SmolLM2-{size.upper()}-Instruct" for size in COMMITS}
MODELS = (*HUB_NAMES, "wide", "granite")
"""`wide` is two layers of Small 3.1, and `granite` is a Granite model written as a Mixtral."""
MBUILD = (sys.executable, "-m", "mbuild")

Command = list[str | Path]


def output(command: Command) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{command} failed: {done.stderr[-1000:]}")
    return done.stdout


def download(model: str, *patterns: str) -> str:
    return snapshot_download(
        HUB_NAMES[model], revision=COMMITS[model], allow_patterns=list(patterns)
    )


@dataclass(frozen=True)
class ModelFiles:
    model: str
    folder: Path
    peers: Path
    peer_python: str

    def peer_script(self, name: str) -> Command:
        return [self.peer_python, self.peers / name]

    @property
    def llama_extras(self) -> Command:
        return [self.peer_python, HERE / "llama_extras.py", self.peers]

    def checkpoint(self) -> str:
        if self.model in HUB_NAMES:
            return download(self.model, "*.json", "*.txt", "model*.safetensors")
        if not (path := self.folder / "checkpoint").exists():
            if self.model == "granite":
                output([sys.executable, self.peers / "granite_as_mixtral.py", path])
            else:
                write_wide_checkpoint(path)
        return str(path)

    def engine(self, weights: str) -> Path:
        if not (path := self.folder / weights).exists():
            flags = [] if weights == "bf16" else ["--quantize", weights]
            output([*MBUILD, "compile", self.checkpoint(), "-o", path, *flags])
        return path

    def gguf(self, precision: str) -> Path:
        if (path := self.folder / f"{precision}.gguf").exists():
            return path
        self.folder.mkdir(parents=True, exist_ok=True)
        if precision.startswith("Q"):
            output([*self.peer_script("quantize_gguf.py"), self.gguf("F16"), path, precision])
        else:
            output([*self.llama_extras, "convert", self.checkpoint(), path, precision])
        return path


def write_wide_checkpoint(folder: Path) -> None:
    """Writes two layers of Small 3.1 with random weights and SmolLM2's vocabulary."""
    shutil.copytree(
        download("360m", "*.json", "*.txt"), folder, ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = json.loads((folder / "config.json").read_bytes()) | {"num_hidden_layers": 2}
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
