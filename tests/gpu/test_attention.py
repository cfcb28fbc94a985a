"""Paged attention in one ragged step, over a cache that the test lays out for itself."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from mbuild_plugins import reference
from mbuild_plugins.dtypes import to_torch
from support.tensors import noise

KV_HEADS, LAYERS, SLOT, GROUPS, GROUP, PAGE = 2, 2, 1, 2, 1, 16
UNMAPPED = 2**30  # the page-table entry of a page that must not be read


def check_step(
    rig, dim, gqa_group, window, spans, *, fp8=False, padding=(3, 1), first_page=0, tactic=0
):
    """A span is a sequence's cached length and its new rows. `padding` is rows and sequences."""
    shape = {"heads": gqa_group * KV_HEADS, "kv_heads": KV_HEADS, "window": window}
    shape |= {"query_scale_beta": 0.3, "query_scale_length": 32}
    config = replace(rig.config, kv_dtype="F8_E4M3" if fp8 else "BF16", layers_per_group=LAYERS)
    ends = [cached + new for cached, new in spans]
    qkv = [noise(end, (gqa_group + 2) * KV_HEADS * dim, seed=end).bfloat16() for end in ends]
    qkv[0][-1, -1] = 1000  # past FP8's range
    rotary = reference.rotary_table(noise(dim // 2).abs(), torch.arange(max(ends)), 1.0)

    free = list(range(sum(-(-end // PAGE) for end in ends)))
    random.Random(0).shuffle(free)
    pool = torch.full((len(free), LAYERS, KV_HEADS, 2, PAGE, dim), torch.nan)
    table, table_offsets = [], []
    for (cached, _), end, rows in zip(spans, ends, qkv, strict=True):
        oldest = max(0, cached - window + 1) if window else 0
        pages = [free.pop() for _ in range(-(-end // PAGE))]
        table_offsets.append(len(table))
        table += [p + first_page if i >= oldest // PAGE else UNMAPPED for i, p in enumerate(pages)]
        _, keys, values = (
            rows.float().view(end, -1, dim).tensor_split([-2 * KV_HEADS, -KV_HEADS], 1)
        )
        keys = reference.rotate(keys, rotary[:end])
        for at in range(oldest, cached):
            pool[pages[at // PAGE], SLOT, :, :, at % PAGE] = torch.stack([keys[at], values[at]], 1)
    pool = reference.to_fp8(pool) if fp8 else pool.bfloat16()
    memory = rig.empty(config.kv_dtype, first_page + len(pool), *pool.shape[1:])
    rig.write(memory.address + first_page * pool[0].nbytes, pool.to(to_torch(config.kv_dtype)))

    positions = [at for cached, new in spans for at in range(cached, cached + new)]
    offsets = [0, *itertools.accumulate(new for _, new in spans)]
    new_rows = torch.cat([rows[cached:] for rows, (cached, _) in zip(qkv, spans, strict=True)])
    tables = table_offsets + [UNMAPPED] * padding[1]
    step = {
        "positions": positions + [0] * padding[0],
        "sequence_offsets": offsets + offsets[-1:] * padding[1],
        "table_offsets": [UNMAPPED] * len(tables) * GROUP + tables,
        "page_table": table,
    }
    inputs = {name: torch.tensor(values, dtype=torch.int32) for name, values in step.items()}
    inputs["kv_pool"] = torch.tensor([memory.address])
    inputs["qkv"] = torch.nn.functional.pad(new_rows, (0, 0, 0, padding[0]), value=torch.nan)
    inputs["rotary"] = rotary[step["positions"]]
    out = rig.empty("BF16", len(step["positions"]), gqa_group * KV_HEADS * dim)
    arrays = {name: rig.put(tensor) for name, tensor in inputs.items()} | {"out": out}
    decoding = len(step["positions"]) == len(tables)
    tactics = rig.tactics("PagedWindowAttention", arrays, shape, config, decoding)
    counts = {"group": GROUP, "slot": SLOT, "sequences": len(tables)}
    [ours] = rig.run(tactics[tactic % len(tactics)].launches, arrays, out, **counts)

    def expected(window):
        options = shape | {"window": window, "fp8_cache": fp8}
        whole = [reference.window_attention(x.float(), rotary[: len(x)], **options) for x in qkv]
        return torch.cat([x[cached:] for x, (cached, _) in zip(whole, spans, strict=True)])

    # Queries, softmax weights and outputs are each rounded to BF16.
    ours, tolerance = ours[: len(positions)].float(), {"atol": 0.03, "rtol": 0.02}
    torch.testing.assert_close(ours, expected(window), **tolerance)
    for wrong in (window - 1, window + 1) if 1 < window < 50 else ():
        assert not torch.allclose(ours, expected(wrong), **tolerance)


RAGGED = [(0, 1), (15, 1), (16, 1), (0, 2), (14, 19), (31, 1), (20, 50)]


@pytest.mark.parametrize(
    ("target", "dim", "gqa_group", "window", "fp8"),
    [
        ("a100", 64, 7, 15, True),
        ("a100", 128, 4, 0, False),
        ("l40s", 128, 3, 16, False),
        ("rtx5090", 64, 12, 17, True),
        ("h100", 128, 12, 32, False),
        ("h100", 128, 4, 0, True),
        ("h100", 48, 1, 1, False),
        ("b200", 64, 3, 33, False),
    ],
)
def test_a_ragged_step(rig_for, target, dim, gqa_group, window, fp8):
    check_step(rig_for(target), dim, gqa_group, window, RAGGED, fp8=fp8)


@pytest.mark.parametrize("window", [0, 257])
def test_long_decodes_are_split(rig, window):
    check_step(rig, 64, 4, window, [(700, 1), (127, 1), (128, 1)], padding=(1, 1))


@pytest.mark.parametrize("window", [0, 130])
def test_a_speculative_step_is_split(rig, window):
    """Some rows see no key of the first split, or of the last."""
    check_step(rig, 64, 4, window, [(509, 6), (3, 1), (250, 9)], padding=(0, 1))


@pytest.mark.parametrize("window", [0, 700])
def test_a_short_chunk_after_a_long_prefix_is_split(rig, window):
    check_step(rig, 64, 4, window, [(1500, 20), (2, 17)], padding=(0, 0))


@pytest.mark.parametrize("target", ["a100", "l40s", "h100"])
def test_every_tile(rig_for, target):
    rig = rig_for(target)
    architecture = rig.config.sku.architecture
    for tiles, spans in (
        (architecture.decode_tiles, [(300, 1), (20, 1)]),
        (architecture.verify_tiles, [(300, 3)]),
        (architecture.chunk_tiles, [(150, 40)]),
    ):
        for tactic in range(len(tiles)):
            check_step(rig, 128, 4, 200, spans, padding=(0, 0), tactic=tactic)


def test_a_long_chunk_beside_a_long_decode(rig):
    check_step(rig, 128, 7, 140, [(400, 1), (200, 70)], padding=(0, 0))


def test_pages_past_2_to_the_31_elements(rig):
    page_elements = LAYERS * KV_HEADS * 2 * PAGE * 64
    check_step(rig, 64, 4, 0, [(20, 1), (5, 30)], first_page=2**31 // page_elements)
