"""The CPU's paged attention ops against torch, in each instruction set."""

import itertools

import pytest
import torch

from mbuild_plugins import reference
from mbuild_runtime import _core
from support.cpu_ops import OneOp
from support.instruction_sets import rounds_to_bf16
from support.tensors import noise

QUERY_SCALE = {"query_scale_beta": 0.3, "query_scale_length": 32}
FIRST_LAYER = {"group": 0, "slot": 0}


def assert_close(kernels, ours, expected):
    # BF16 instructions round queries and softmax weights, and a key may round the other way.
    tolerance = 0.03 if rounds_to_bf16(kernels) else 0.003
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


def in_chunks(op, budget, window, sequences):
    """Runs each sequence, which is a list of the op's inputs, in steps of `budget` tokens."""
    scheduler = _core.Scheduler(256, [window], budget, 16, False)
    for request, inputs in enumerate(sequences):
        scheduler.add(request, [0] * len(inputs[0]), len(inputs[0]) + 1)
    outputs = [[] for _ in sequences]
    while (step := scheduler.plan()).requests:
        spans = list(zip(step.requests, itertools.pairwise(step.sequence_offsets), strict=True))
        rows = [[x[step.positions[a:b]] for x in sequences[request]] for request, (a, b) in spans]
        [out] = op(step, *map(torch.cat, zip(*rows, strict=True)))
        for request, (a, b) in spans:
            outputs[request].append(out[a:b])
        scheduler.commit([[0] * (b - a) for a, b in itertools.pairwise(step.sample_offsets)])
    return torch.cat([chunk for chunks in outputs for chunk in chunks])


def rotary_table(dim, length):
    return reference.rotary_table(noise(dim // 2).abs(), torch.arange(length), 1.0)


def window_attention(kernels, threads, budget, sequences, shape, fp8):
    dim = sequences[0][1].shape[1]
    cache = {"kv_heads": shape["kv_heads"], "head_dim": dim, "fp8": fp8}
    op = OneOp(
        kernels,
        "PagedWindowAttention",
        [x.shape[1] for x in sequences[0]],
        [shape["heads"] * dim],
        threads=threads,
        cache=cache | {"windows": [shape["window"]]},
        **shape | FIRST_LAYER,
    )
    return in_chunks(op, budget, shape["window"], sequences)


@pytest.mark.parametrize(
    ("head_dim", "group", "window"),
    [(16, 1, 1), (64, 3, 0), (64, 7, 15), (128, 4, 16), (48, 2, 17), (128, 13, 130)],
)
@pytest.mark.parametrize("fp8", [False, True])
def test_attention_over_ragged_chunks(kernels, head_dim, group, window, fp8):
    shape = {"heads": 2 * group, "kv_heads": 2, "window": window} | QUERY_SCALE
    sequences = [
        [noise(length, (2 * group + 4) * head_dim, seed=length), rotary_table(head_dim, length)]
        for length in [1, 16, 17, 33, 290]
    ]
    ours = window_attention(kernels, 2, 41, sequences, shape, fp8)
    expected = [reference.window_attention(*each, **shape, fp8_cache=fp8) for each in sequences]
    assert_close(kernels, ours, torch.cat(expected))
    assert torch.equal(ours, window_attention(kernels, 2, 1, sequences, shape, fp8))


@pytest.mark.parametrize("window", [0, 530])
def test_keys_split_among_threads_give_the_same_bits(kernels, window):
    shape = {"heads": 2, "kv_heads": 1, "window": window} | QUERY_SCALE
    qkv = noise(1100, 4 * 16)
    qkv[[300, 700, 1050], 32:48] *= 6  # so that the peak moves, within and between partitions
    sequences = [[qkv, rotary_table(16, 1100)]]
    one_task = window_attention(kernels, 1, 512, sequences, shape, False)
    if not rounds_to_bf16(kernels):
        assert_close(kernels, one_task, reference.window_attention(*sequences[0], **shape))
    for budget in (1, 23):
        assert torch.equal(one_task, window_attention(kernels, 2, budget, sequences, shape, False))


@pytest.mark.parametrize(
    ("heads", "latent", "plain", "rot", "value", "lengths"),
    [
        (3, 16, 10, 6, 16, [1, 17, 530]),
        (32, 256, 64, 64, 128, [18]),  # Small 4
        (2, 512, 128, 64, 128, [3, 35]),  # Large 3's, but for the heads
    ],
)
@pytest.mark.parametrize("fp8", [False, True])
def test_latent_attention(kernels, heads, latent, plain, rot, value, lengths, fp8):
    shape = {"heads": heads, "interleaved": heads != 2, "epsilon": 0.1, "softmax_scale": 0.11}
    weights = [
        1 + noise(latent) / 4,
        (noise(heads * latent, plain, seed=1) / latent**0.5).bfloat16(),
        (noise(heads * value, latent, seed=2) / latent**0.5).bfloat16(),
    ]
    widths = [heads * (plain + rot), latent + rot, rot]
    sequences = [
        [noise(n, widths[0], seed=n), noise(n, widths[1], seed=n + 1), rotary_table(rot, n)]
        for n in lengths
    ]

    def attend(threads, budget):
        cache = {"head_dim": -(-(latent + rot) // 16) * 16, "fp8": fp8, "latent": True}
        attributes = shape | QUERY_SCALE | FIRST_LAYER
        op = OneOp(
            kernels,
            "PagedLatentAttention",
            widths,
            [heads * value],
            weights,
            threads,
            cache,
            **attributes,
        )
        return in_chunks(op, budget, 0, sequences)

    ours = attend(1, 41)
    options = (
        shape
        | QUERY_SCALE
        | {"cached": lambda x: (reference.to_fp8(x) if fp8 else x.bfloat16()).float()}
    )
    expected = [
        reference.latent_attention(*each, *weights, torch.arange(len(each[0])), **options)
        for each in sequences
    ]
    assert_close(kernels, ours, torch.cat(expected))
    assert torch.equal(ours, attend(2, 1))
