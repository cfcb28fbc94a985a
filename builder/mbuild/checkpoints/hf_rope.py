"""Reads the RoPE keys of a config.json, in their old and new spellings."""

from mbuild.checkpoints.config import yarn_gain
from mbuild.checkpoints.fields import Fields
from mbuild_runtime.format.spec import QueryScaling, Yarn


def read_rope(
    text: Fields, kind: str, positions: int
) -> tuple[float, Yarn | None, QueryScaling | None]:
    """Returns RoPE's theta, the YaRN settings and the query scaling."""
    text.choice("partial_rotary_factor", 1)
    new, old = text.block("rope_parameters"), text.block("rope_scaling")
    if new and old and any(new.get(key) != old.get(key) for key in old.keys()):  # noqa: SIM118
        text.fail("rope_scaling", "contradicts rope_parameters: keep one")
    if new and old:
        new = text.block("rope_parameters")  # the comparison marked its keys as read
    if (block := new or old) is None:
        if kind == "ministral3":  # transformers then takes Ministral-3-8B's values
            return 1e6, Yarn(16, 16384, 32, 1, 1.0), QueryScaling(0.1, 16384)
        return text.number("rope_theta", 1e4), None, None

    theta = block.number("rope_theta", text.number("rope_theta", 1e4))
    block.choice("partial_rotary_factor", 1)
    block.ignore("max_position_embeddings", "type")
    method = block.choice("rope_type" if "rope_type" in block else "type", "default", "yarn")
    length = block.count("original_max_position_embeddings", positions)
    yarn = _yarn(block, length, positions) if method == "yarn" else None
    beta = block.number("llama_4_scaling_beta", 0, zero=True)
    block.finish()
    return theta, yarn, QueryScaling(beta, length) if beta else None


def _yarn(block: Fields, length: int, positions: int) -> Yarn:
    block.choice("truncate", True)
    factor = block.number("factor", positions / length)
    mscale, mscale_all_dim = (
        block.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim")
    )
    implied = yarn_gain(factor)
    if mscale and mscale_all_dim:
        implied = yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all_dim)
    return Yarn(
        factor=factor,
        original_length=length,
        beta_fast=block.number("beta_fast", 32),
        beta_slow=block.number("beta_slow", 1),
        amplitude=block.number("attention_factor", implied),
    )
