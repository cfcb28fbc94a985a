"""benchmarks/gpu_waves.py repeats the attention kernels' arithmetic, and must agree with them."""

from collections import Counter

import pytest
import torch
from triton.runtime import interpreter

import gpu_waves
from mbuild_plugins.gpu.kernels import attention

KV_HEADS, GROUP_SIZE, DIM = 2, 4, 128


@pytest.mark.parametrize(
    ("window", "spans"),
    [
        (0, [(5000, 1), (40, 1), (900, 1)]),
        (700, [(5000, 4), (40, 1)]),
        (0, [(9000, 20), (300, 1)]),
        (1000, [(3000, 100), (0, 70)]),
    ],
)
def test_the_table_counts_the_keys_that_each_program_reads(rig, monkeypatch, window, spans):
    if not rig.driver:
        pytest.skip("only the interpreter's programs can be watched")
    read = Counter()

    def count_keys(*arguments):
        first_key, end_key = (int(each.handle.data[0]) for each in arguments[8:10])
        read[interpreter.interpreter_builder.grid_idx] += max(end_key - first_key, 0)

    monkeypatch.setattr(attention, "_attend", count_keys)
    lengths = torch.tensor([0, *(rows for _, rows in spans)])
    positions = [at for cached, rows in spans for at in range(cached, cached + rows)]
    arrays = {
        "positions": rig.put(torch.tensor(positions).int()),
        "sequence_offsets": rig.put(lengths.cumsum(0).int()),
        "table_offsets": rig.empty("I32", len(spans)),
        "page_table": rig.empty("I32", 1),
        "kv_pool": rig.put(torch.tensor([0])),
        "qkv": rig.empty("BF16", len(positions), (GROUP_SIZE + 2) * KV_HEADS * DIM),
        "rotary": rig.empty("F32", len(positions), DIM),
        "out": rig.empty("BF16", len(positions), GROUP_SIZE * KV_HEADS * DIM),
    }
    layer = {"heads": GROUP_SIZE * KV_HEADS, "kv_heads": KV_HEADS, "window": window}
    layer |= {"query_scale_beta": 0, "query_scale_length": 1}
    decoding = len(positions) == len(spans)
    tactic, *_ = rig.tactics("PagedWindowAttention", arrays, layer, decoding=decoding)
    values = {name: array.address for name, array in arrays.items()}
    values |= {"workspace": rig.workspace, "sequences": len(spans), "group": 0, "slot": 0}
    for launch in tactic.launches[1:-1]:
        read.clear()
        rig.device.launch(launch, values)
        rig.device.wait()
        expected = gpu_waves.keys_of_programs(launch, rig.driver.multiprocessors, spans)
        assert sorted(filter(None, read.values())) == sorted(filter(None, expected))
    assert read
