"""Miniatures that are compiled for GPU targets."""

from dataclasses import replace

from support.miniature import WINDOW
from support.parity import BF16_GAP, FP8_GAP, GREEDY, random_prompts

PARAMS = replace(GREEDY, max_tokens=6)
PROMPTS = random_prompts(2 * WINDOW + 5, 37)
SMALL = {"max_num_seqs": 2, "max_batch_tokens": 64, "kv_cache_bytes": 2**18}
# Each entry holds a family, compile flags, the limit on the gap, and a wrong config that must fail.
MODELS = {
    "windows": ("ministral-8b", [], BF16_GAP, {"layer_types": ["full_attention"] * 2}),
    "static fp8": ("ministral-3", ["--text-only"], FP8_GAP, {"factor": 1.0}),
    "dynamic fp8": ("small-3.1-fp8", ["--text-only"], FP8_GAP, {"rope_theta": 100.0}),
    "bias and fp8 cache": ("draft", ["--kv-dtype", "fp8"], FP8_GAP, {"rope_theta": 100.0}),
}
