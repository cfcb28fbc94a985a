"""Reads the RoPE keys of a config.json, in their old and new spellings."""

from dataclasses import dataclass, replace

from mbuild.checkpoints.config import read_query_scaling, yarn_gain
from mbuild.checkpoints.fields import Fields
from mbuild_runtime.format.spec import Interpolation, QueryScaling, Yarn

_DEFAULT_THETAS = {"mixtral": 1e6}
_DEFAULT_THETA = 1e4
_YARN_KEYS = ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor")


@dataclass(frozen=True)
class Rope:
    theta: float
    yarn: Yarn | None = None
    interpolation: Interpolation | None = None
    query_scaling: QueryScaling | None = None
    softmax_gain: float = 1.0
    """The factor that transformers puts on the softmax scale, in latent attention only."""


def read_rope(text: Fields, kind: str, positions: int, rotary_share: float) -> Rope:
    """`rotary_share` is the share of a head's channels that RoPE turns."""
    text.choice("partial_rotary_factor", rotary_share)
    default_theta = _DEFAULT_THETAS.get(kind, _DEFAULT_THETA)
    if block := _rope_block(text):
        block.choice("partial_rotary_factor", rotary_share)
        rope = _read_block(block, text, positions, default_theta)
    elif kind == "mistral4":  # transformers then takes Small 4's values
        text.ignore("rope_theta")
        yarn = Yarn(128, 8192, 32, 1, 1.0)
        rope = Rope(1e4, yarn, None, QueryScaling(0.1, 8192), yarn_gain(yarn.factor) ** 2)
    elif kind == "ministral3":  # transformers then takes Ministral-3-8B's values
        text.ignore("rope_theta")
        rope = Rope(1e6, Yarn(16, 16384, 32, 1, 1.0), None, QueryScaling(0.1, 16384))
    else:
        rope = Rope(text.number("rope_theta", default_theta))
    if scaling := read_query_scaling(text):  # vLLM reads this block in either layout
        if rope.query_scaling not in (None, scaling):
            text.fail("llama_4_scaling", "contradicts llama_4_scaling_beta: keep one")
        rope = replace(rope, query_scaling=scaling)
    return rope


def _rope_block(text: Fields) -> Fields | None:
    new, old = text.get("rope_parameters"), text.get("rope_scaling")
    if isinstance(new, dict) and isinstance(old, dict) and new:
        types = {"type": new.get("rope_type"), "rope_type": new.get("type")}
        if any((types | new).get(key) != value for key, value in old.items()):
            text.fail("rope_scaling", "contradicts rope_parameters: keep one")
    return text.block("rope_parameters" if new else "rope_scaling")


def _read_block(block: Fields, text: Fields, positions: int, default_theta: float) -> Rope:
    if block.states("rope_theta"):
        text.ignore("rope_theta")
        theta = block.number("rope_theta")
    else:
        theta = block.number("rope_theta", text.number("rope_theta", default_theta))
    block.ignore("max_position_embeddings", "type", "finetuned")
    key = "rope_type" if "rope_type" in block else "type"
    method = block.choice(key, "default", "yarn", "linear", "llama3")
    length = block.count("original_max_position_embeddings", positions)
    if method in ("yarn", "llama3"):  # transformers prefers a length outside the block
        length = text.count("original_max_position_embeddings", length)

    rope = Rope(theta)
    if method == "default":
        block.ignore(*_YARN_KEYS)
    elif method == "yarn":
        yarn = _yarn(block, length, positions)
        gain = yarn_gain(yarn.factor, block.number("mscale_all_dim", 0, zero=True))
        rope = Rope(theta, yarn, softmax_gain=gain**2)
    else:
        rope = Rope(theta, interpolation=_interpolation(block, method, length))
    beta = block.number("llama_4_scaling_beta", 0, zero=True)
    block.finish()
    return replace(rope, query_scaling=QueryScaling(beta, length) if beta else None)


def _interpolation(block: Fields, method: str, length: int) -> Interpolation:
    if not block.states("factor"):
        block.fail("factor", f"is missing, which {method} scaling needs")
    if method == "linear":
        return Interpolation(block.number("factor"))
    low, high = block.number("low_freq_factor"), block.number("high_freq_factor")
    if low > high:
        block.fail("low_freq_factor", "is above high_freq_factor")
    return Interpolation(block.number("factor"), (length / high, length / low))


def _yarn(block: Fields, length: int, positions: int) -> Yarn:
    factor = block.number("factor", positions / length)
    mscale, mscale_all_dim = (
        block.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim")
    )
    implied = yarn_gain(factor)
    if mscale and mscale_all_dim:
        implied = yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all_dim)
    # Only vLLM reads these three.
    implied = implied if block.flag("apply_yarn_scaling", True) else 1.0
    block.choice("attn_factor", 1)
    block.choice("extrapolation_factor", 1)
    return Yarn(
        factor=factor,
        original_length=length,
        beta_fast=block.number("beta_fast", 32),
        beta_slow=block.number("beta_slow", 1),
        amplitude=block.number("attention_factor", implied),
        truncate=block.flag("truncate", True),
    )
