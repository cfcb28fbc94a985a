"""The launches of a mixture of experts, against the torch reference."""

import numpy as np
import pytest
import torch

from gpu_check.formats import FORMATS
from mbuild.targets.gpu_graph import takes_fp8_input
from mbuild.tune.bench import worst_row
from mbuild.tune.cases import random_weight
from mbuild_plugins import reference
from mbuild_plugins.gpu.launchers import gemm
from mbuild_plugins.gpu.launchers.routing import Routing
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from support import interpreter
from support.tensors import noise

BF16_ROUNDING, FP8_ROUNDING = 0.015, 0.05
"""A row's relative error, with the rows between the two GEMMs in BF16, and in FP8."""


class Layer:
    """Experts with random weights on the rig's GPU."""

    def __init__(self, rig, name, *, hidden, size, experts, chosen):
        torch.manual_seed(0)
        self.rig, self.format, self.hidden = rig, WEIGHT_FORMATS[name], hidden
        self.attributes = {"chosen": chosen, "expert_size": size, "routed_scale": 1.25}
        self.attributes |= self.format.attributes
        self.w8a8 = rig.config.sku.architecture.fp8
        self.w8a8 &= takes_fp8_input(self.format.experts.name, self.attributes)
        self.weights, self.arrays = [], {}
        for stack, shape in {"gate_up": (2 * size, hidden), "down": (hidden, size)}.items():
            tensors = random_weight(self.format, experts * shape[0], shape[1])
            self.weights += tensors.values()
            placed = rig.put_weight(self.format, tensors)
            self.arrays |= {f"{stack}_{role}": array for role, array in placed.items()}

    def results(self, logits, padding=0, keep=lambda tactics: tactics[:1]):
        """Yields the output of each tactic that `keep` returns. Padding rows hold NaN."""
        rig, rows = self.rig, len(logits)
        inputs = {"x": noise(rows, self.hidden).bfloat16(), "router_logits": logits}
        arrays = {
            role: rig.put(torch.nn.functional.pad(each, (0, 0, 0, padding), value=torch.nan))
            for role, each in inputs.items()
        }
        arrays |= self.arrays | {"out": rig.empty("BF16", rows + padding, self.hidden)}
        arrays["sequence_offsets"] = rig.put(torch.tensor([0, rows, rows], dtype=torch.int32))
        attributes = self.attributes | {"quantize_input": self.w8a8}
        for tactic in keep(rig.tactics(self.format.experts.name, arrays, attributes)):
            [out] = rig.run(tactic.launches, arrays, arrays["out"], sequences=2)
            assert not out[rows:].any()
            yield out[:rows].float()

    def check(self, logits, **options):
        x = noise(len(logits), self.hidden).bfloat16().float()
        if self.w8a8:
            codes, scales = reference.quantize(x)
            x = codes.float() * scales
        expected = self.format.mix_experts(x, logits, *self.weights, **self.attributes)
        errors = [worst_row(out, expected) for out in self.results(logits, **options)]
        assert max(errors) < (FP8_ROUNDING if self.w8a8 else BF16_ROUNDING)


def cases(targets, formats, usual):
    return [
        pytest.param(*case, marks=() if case in usual else pytest.mark.clients)
        for case in ((target, name) for target in targets for name in formats)
    ]


@pytest.mark.parametrize(
    ("target", "name"),
    cases(
        ("a100", "h100"),
        ("bf16", "fp8", *FORMATS),
        [("a100", "fp8"), ("a100", "int4_g32_u8_asym"), ("h100", "fp8"), ("h100", "fp8_g128_f32")],
    ),
)
def test_each_format(rig_for, target, name):
    """An expert's rows start within a panel, and the number of experts is no power of two."""
    layer = Layer(rig_for(target), name, hidden=136, size=36, experts=5, chosen=3)
    layer.check(noise(6, 5), padding=2)


@pytest.mark.parametrize(
    ("target", "name"),
    cases(("l40s", "h100", "b200"), ("bf16", "fp8", "fp8_g128_f32", "int4_g32_u8_asym"), []),
)
def test_every_tile(rig_for, monkeypatch, target, name):
    monkeypatch.setattr(gemm, "best_few", lambda tactics, *_: tactics)
    layer = Layer(rig_for(target), name, hidden=128, size=128, experts=3, chosen=1)
    for rows in (20, 140):
        layer.check(noise(rows, 3) + torch.tensor([3, 0, 0]), keep=list)


def test_both_gemms_split(rig, monkeypatch):
    monkeypatch.setattr(gemm, "best_few", lambda tactics, *_: [t for t in tactics if t.splits == 2])
    Layer(rig, "bf16", hidden=512, size=512, experts=2, chosen=1).check(noise(1, 2), padding=1)


def test_the_grid_covers_the_most_uneven_choice(rig):
    """The tile has 16 rows. One expert has a row too many for it, and the others have one row."""
    choices = torch.tensor([2] * 17 + [0, 1, 3])
    layer = Layer(rig, "bf16", hidden=32, size=16, experts=4, chosen=1)
    assert Routing(len(choices), 1, 4).max_tiles(16) == 5
    layer.check(torch.eye(4)[choices])


@pytest.mark.clients
def test_more_pairs_than_are_listed_at_once(rig):
    Layer(rig, "bf16", hidden=32, size=16, experts=3, chosen=2).check(noise(1100, 3))


def test_in_a_tie_the_lower_number_wins(rig):
    logits = torch.tensor([[1.0, 2, 1, 1], [0, 0, 0, 0], [-torch.inf, 5, -torch.inf, -torch.inf]])
    Layer(rig, "bf16", hidden=32, size=16, experts=4, chosen=2).check(logits)


def test_a_token_with_nan_logits_harms_no_other(rig):
    layer, logits = Layer(rig, "bf16", hidden=32, size=16, experts=4, chosen=2), noise(3, 4)
    [before] = layer.results(logits)
    logits[1] = torch.nan
    [after] = layer.results(logits)
    assert torch.equal(after[::2], before[::2])


def test_only_the_chosen_experts_are_read_and_each_once(rig, monkeypatch):
    if not rig.driver:
        pytest.skip("only the interpreter's loads can be watched")
    layer = Layer(rig, "bf16", hidden=64, size=32, experts=6, chosen=2)
    rig.device.wait()
    accessed, check = [], interpreter._checked_indices

    def noting(addresses, *rest):
        accessed.append(addresses.astype(np.int64).ravel())
        return check(addresses, *rest)

    monkeypatch.setattr(interpreter, "_checked_indices", noting)
    layer.check(torch.eye(6)[torch.tensor([[1, 4], [4, 1], [5, 4]])].sum(1), padding=1)
    addresses = np.concatenate(accessed)
    for array in layer.arrays.values():
        offsets = addresses[
            (addresses >= array.address) & (addresses < array.address + array.nbytes)
        ]
        reads = np.bincount((offsets - array.address) // 2, minlength=array.nbytes // 2)
        # The rig runs every launch twice.
        assert (reads.reshape(6, -1).T == [0, 2, 0, 0, 2, 2]).all()
