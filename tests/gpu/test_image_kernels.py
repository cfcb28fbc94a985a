"""The encoder's own GPU kernels against their torch references."""

import itertools

import pytest
import torch

from mbuild_plugins import reference
from mbuild_plugins.schemas import IMAGE_TOKEN
from support.tensors import noise


def assert_close(ours, expected):
    """Within the rounding of a BF16 result, and of attention's BF16 operands."""
    torch.testing.assert_close(ours.float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("target", "heads", "dim"), [("h100", 3, 64), ("l40s", 2, 64), ("h100", 2, 88), ("a100", 1, 8)]
)
def test_attention_stays_inside_each_image(rig_for, target, heads, dim):
    # One patch, either side of a tile, and the empty images that pad the offsets.
    offsets = [0, *itertools.accumulate([1, 129, 4, 64, 31, 0, 0])]
    qkv = noise(offsets[-1], 3 * heads * dim).bfloat16()
    rotary = reference.rotary_table(noise(dim // 2), torch.arange(offsets[-1]), 1)
    inputs = {"qkv": qkv, "rotary": rotary, "image_offsets": torch.tensor(offsets).int()}
    out = {"out": ("BF16", offsets[-1], heads * dim)}
    [ours] = rig_for(target).op(
        "ImageAttention", inputs, out, {"images": len(offsets) - 1}, heads=heads
    )
    for a, b in itertools.pairwise(offsets[:-2]):
        assert_close(ours[a:b], reference.image_attention(qkv[a:b].float(), rotary[a:b], heads))


def test_the_row_ops(rig):
    x, residual = (noise(8, 1030) * 3).bfloat16(), noise(8, 1030, seed=1)
    assert_close(
        *rig.op("ErfGelu", {"x": x}, {"out": ("BF16", 8, 1030)}), reference.gelu(x.float())
    )
    [total] = rig.op("ResidualAdd", {"residual": residual, "x": x}, {"out": ("F32", 8, 1030)})
    assert torch.equal(total, residual + x)
    [merged] = rig.op("MergePatches", {"x": x}, {"out": ("BF16", 2, 4120)}, patches=4)
    assert torch.equal(merged, reference.merge_patches(x, 4))

    inputs = {"coordinates": noise(5, 2) * 50, "frequencies": noise(6)}
    [table] = rig.op("GridRotaryTable", inputs, {"out": ("F32", 5, 12)})
    torch.testing.assert_close(table, reference.grid_rotary_table(**inputs))


def test_embedding_with_images(rig):
    inputs = {
        "image_embeddings": noise(2, 1030),
        "table": noise(9, 1030, seed=1).bfloat16(),
        "tokens": torch.tensor([8, IMAGE_TOKEN, 0, IMAGE_TOKEN + 1]).int(),
    }
    [ours] = rig.op("EmbeddingWithImages", inputs, {"out": ("F32", 4, 1030)})
    assert torch.equal(ours, reference.embedding_with_images(**inputs))
