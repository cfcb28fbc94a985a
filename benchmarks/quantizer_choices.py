"""Measures each choice that `--quantize int4` makes, by changing one at a time.

transformers runs the rounded weights in float32, so the figures leave out the engine's own rounding
of activations. The text and the measures are those of quality.py.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from unittest.mock import patch

import click
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.checkpoints.locate import locate
from mbuild.quantize.formats import INT4, INT8
from mbuild.quantize.rounding import quantize_rows
from mbuild_plugins.weight_formats.grouped import CODES, GroupedFormat, grouped_format
from quality import MEASURES, measures, read_text

Rounding = Callable[[Tensor, Tensor | None], tuple[Tensor, float]]
"""Given a matrix and its inputs' importance, returns it rounded, and its size in bytes."""


def searched(target: GroupedFormat, probed: bool = True, zero_point_steps: int = 8) -> Rounding:
    def rounding(weight: Tensor, importance: Tensor | None) -> tuple[Tensor, float]:
        with patch.dict(CODES, int4=replace(CODES["int4"], zero_point_steps=zero_point_steps)):
            tensors = quantize_rows(weight, target, importance if probed else None)
            return target.dequantize(**tensors), sum(each.nbytes for each in tensors.values())

    return rounding


def nearest(zero_points: bool) -> Rounding:
    """Covers each group's range with no search. Its scales are exact, and counted as a byte."""

    def rounding(weight: Tensor, _: Tensor | None) -> tuple[Tensor, float]:
        groups = weight.float().view(len(weight), -1, INT4.group_size)
        low, high = groups.aminmax(dim=2, keepdim=True)
        if zero_points:
            step = (high - low) / 15
        else:  # as in Q4_0, the largest weight gets the code -8
            low = torch.where(high > -low, high, low)
            step = low / -8
        rounded = ((groups - low) / step).round().clamp(0, 15) * step + low
        return rounded.flatten(1), weight.numel() / 2 + step.numel() * (1 + zero_points)

    return rounding


TO_INT4, TO_INT8 = searched(INT4), searched(INT8)


@dataclass(frozen=True)
class Choice:
    layers: Rounding = TO_INT4
    embedding: Rounding = TO_INT8
    in_int8: tuple[str, ...] = ()
    """The endings of the names of the layers' matrices that stay wider."""

    def rounding_of(self, name: str) -> Rounding:
        if not name.startswith("layers."):
            return self.embedding
        return TO_INT8 if name.endswith(self.in_int8) else self.layers


CHOICES = {
    "As built": Choice(),
    "No probe": Choice(searched(INT4, probed=False)),
    "No probe or search": Choice(nearest(zero_points=True)),
    "No probe, search or zero points": Choice(nearest(zero_points=False)),
    "Whole zero points": Choice(searched(INT4, zero_point_steps=1)),
    "Groups of 64": Choice(searched(grouped_format("int4", 64, "F32", asymmetric=True))),
    "The embedding in int4": Choice(embedding=TO_INT4),
    "V in int8": Choice(in_int8=("v_proj",)),
    "Down in int8": Choice(in_int8=("down_proj",)),
}


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@torch.inference_mode()
def main(model: str) -> None:
    checkpoint = Checkpoint(locate(model, weights=True), "int4")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens, following = read_text(model)
    reference = network(torch.tensor([tokens])).logits[0]
    matrices = {}
    for module in checkpoint.spec.weight_formats:
        for name in HUGGING_FACE.stored_modules(module):
            matrix = network.get_submodule(name if module == "head" else f"model.{name}").weight
            matrices[name] = module, matrix, matrix.bfloat16()

    @cache
    def rounded(name: str, rounding: Rounding) -> tuple[Tensor, float]:
        module, _, stored = matrices[name]
        return rounding(stored, checkpoint._probe.importance(module))

    print(f"| {len(tokens)} tokens | MB | {MEASURES} |")
    print("|---|---|---|---|---|")
    for title, choice in CHOICES.items():
        size = 0.0
        for name, (_, matrix, _) in matrices.items():
            values, nbytes = rounded(name, choice.rounding_of(name))
            matrix.copy_(values)
            size += nbytes
        measured = measures(reference, network(torch.tensor([tokens])).logits[0], following)
        print(f"| {title} | {size / 1e6:,.0f} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
