"""Paged latent attention in one step, against a reference that expands every key and value."""

from dataclasses import replace

import pytest
import torch

from gpu_check.experts import LATENTS, Latent, launches_for
from mbuild.tune.attention_case import attention_case
from mbuild.tune.bench import ERROR_LIMIT, Trial
from mbuild_runtime.executors.gpu.buckets import Bucket

ODD = Latent(heads=3, size=40, rotary=12, plain=24, value=20)
"""Nothing is a power of two, and a cached key is padded."""
TWO_GROUPS = Latent(heads=20, size=64, rotary=16, plain=16, value=16)
RAGGED = [(0, 1), (15, 2), (14, 45), (300, 1)]
DECODES = [(300, 1), (16, 1)]


def error(rig, latent, spans, cache="BF16", *, interleaved=1, wrong=None):
    """Returns the largest relative error of a row. The reference gets the `wrong` attributes."""
    torch.manual_seed(0)
    config = replace(rig.config, kv_dtype=cache, layers_per_group=2)
    bucket = Bucket.of(sum(rows for _, rows in spans), len(spans), len(spans))
    launches = launches_for(
        config, latents=[latent._replace(interleaved=interleaved)], largest=bucket
    )
    [op] = launches.ops.values()
    shape = op.shape(bucket.rows, bucket.sequences)
    case = attention_case(
        replace(op, attributes=op.attributes | (wrong or {})), config, spans, 2**30
    )
    trial, errors = Trial(rig.device, {}, op, shape, replace(case, turns=case.turns[1:])), set()
    for reverse in (False, True):
        if rig.driver:
            rig.driver.reverse = reverse
        errors.add(max(map(trial.error, op.tactics[shape])))
    [same_in_both_orders] = errors
    return same_in_both_orders


@pytest.mark.parametrize(
    ("target", "cache", "interleaved"), [("h100", "BF16", 1), ("a100", "F8_E4M3", 0)]
)
def test_a_ragged_step(rig_for, target, cache, interleaved):
    assert error(rig_for(target), ODD, RAGGED, cache, interleaved=interleaved) < ERROR_LIMIT / 2


def test_a_speculative_step_with_two_groups_of_heads(rig):
    assert error(rig, TWO_GROUPS, [(280, 4)], "F8_E4M3") < ERROR_LIMIT / 2


@pytest.mark.parametrize("wrong", [{"interleaved": 0}, {"query_scale_beta": 0}], ids=str)
def test_a_wrong_reference_fails(rig, wrong):
    assert error(rig, ODD, DECODES[:1], wrong=wrong) > ERROR_LIMIT


@pytest.mark.clients
@pytest.mark.parametrize("model", LATENTS)
@pytest.mark.parametrize(
    ("target", "cache"), [("a100", "BF16"), ("rtx5090", "F8_E4M3"), ("h200", "BF16")]
)
def test_the_published_sizes(rig_for, model, target, cache):
    rig = rig_for(target)
    for spans in (DECODES, [(100, 2), (70, 18)]):
        assert error(rig, LATENTS[model], spans, cache) < ERROR_LIMIT / 2
