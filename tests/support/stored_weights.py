"""The weights that an engine would hold for a checkpoint, with no need to trace it."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

import torch

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.checkpoints.locate import locate
from mbuild.models.declared import declared_modules
from mbuild.models.linear import Linear

FIXTURES = Path(__file__).parents[1] / "quantized"
FIXTURE_NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))
FIXTURE_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 96,
    "num_hidden_layers": 2,
}


def opened(folder, *, weights=True, **options):
    return Checkpoint(locate(str(folder), weights=weights), **options)


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def held_tensors(checkpoint):
    slabs = defaultdict(list)
    for name, rows in checkpoint.stream():
        slabs[name].append(rows)
    return {name: torch.cat(rows) for name, rows in slabs.items()}


def dequantized(checkpoint):
    """Returns the matrices of a model with no encoder and its own head, by transformers' names."""
    tensors, weights = held_tensors(checkpoint), {}
    for name, module in declared_modules(checkpoint.spec).items():
        if isinstance(module, Linear):
            stacked = [
                gemm.format.dequantize(
                    *(tensors[f"{name}.{n}"] for n in gemm.tensor_names.values())
                )
                for gemm in module.gemms
            ]
            prefix = "" if name == "head" else "model."
            names = [prefix + each for each in HUGGING_FACE.stored_modules(name)]
            weights.update(zip(names, torch.cat(stacked).split(module.outputs), strict=True))
    return weights


def digest(weight):
    """Adding 0 turns -0 into 0."""
    return hashlib.sha256((weight.float() + 0).contiguous().numpy().tobytes()).hexdigest()
