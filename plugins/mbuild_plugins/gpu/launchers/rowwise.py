"""Launchers of the ops that treat each row separately. Each has one tactic."""

from typing import Any

from mbuild_plugins.gpu.launch import Launch, Tactic, ceil_div, power_of_two
from mbuild_plugins.gpu.launchers.call import PARTIAL_SUMS, OpCall, Tensor

_BLOCK = 1024


def only(*launches: Launch, workspace: int = 0) -> list[Tactic]:
    """Returns the tactics of an op that has just one."""
    return [Tactic("only", launches, workspace)]


def warps_for(values: int, each_thread: int) -> int:
    return min(max(values // (32 * each_thread), 1), 32)


def rms_norm(call: OpCall) -> list[Tactic]:
    tensors = call.tensors
    rows, width = tensors["x"].shape
    product: dict[str, Any] = PARTIAL_SUMS if "residual" in tensors else dict.fromkeys(PARTIAL_SUMS)
    launch = call.config.launch(
        "rowwise.rms_norm",
        (rows,),
        warps=min(warps_for(power_of_two(width), 8), 16),
        residual=tensors.get("residual"),
        x=tensors["x"],
        **product,
        weight=tensors["weight"],
        input_scale=tensors.get("input_scale"),
        out=tensors["out"],
        out_scale=tensors.get("out_scale"),
        total=tensors.get("sum"),
        epsilon=float(call.attributes["epsilon"]),
        WIDTH=width,
        SCALES=call.stored_scales,
        BLOCK=power_of_two(width),
        OVERLAP=call.overlap,
    )
    return only(launch)


def copy(call: OpCall) -> list[Tactic]:
    tensors = call.tensors
    rows, width = tensors["out"].shape
    whole_row = "out_scale" in tensors and "input_scale" not in tensors
    block = power_of_two(width if whole_row else min(width, 2 * _BLOCK))
    launch = call.config.launch(
        "rowwise.copy",
        (rows, ceil_div(width, block)),
        warps=warps_for(block, 16),
        x=tensors["x"],
        input_scale=tensors.get("input_scale"),
        out=tensors["out"],
        out_scale=tensors.get("out_scale"),
        WIDTH=width,
        SCALES=call.stored_scales,
        BLOCK=block,
        OVERLAP=call.overlap,
    )
    return only(launch)


def _by_blocks(call: OpCall, function: str, **inputs: Any) -> list[Tactic]:
    out = call.tensors["out"]
    rows, width = out.shape
    grid = (rows, ceil_div(width, _BLOCK))
    return only(call.config.launch(function, grid, **inputs, out=out, WIDTH=width, BLOCK=_BLOCK))


def bias_add(call: OpCall) -> list[Tactic]:
    return _by_blocks(call, "rowwise.bias_add", x=call.tensors["x"], bias=call.tensors["bias"])


def concat(call: OpCall) -> list[Tactic]:
    left, right = call.tensors["left"], call.tensors["right"]
    return _by_blocks(call, "rowwise.concat", left=left, right=right, LEFT=left.shape[1])


def embedding(call: OpCall) -> list[Tactic]:
    tokens = Tensor.named("tokens", "I32")
    return _by_blocks(call, "rowwise.gather", table=call.tensors["table"], indices=tokens)


def embedding_with_images(call: OpCall) -> list[Tactic]:
    table, images = call.tensors["table"], call.tensors["image_embeddings"]
    tokens = Tensor.named("tokens", "I32")
    return _by_blocks(call, "rowwise.gather_with_images", table=table, images=images, tokens=tokens)


def residual_add(call: OpCall) -> list[Tactic]:
    tensors = call.tensors
    return _by_blocks(call, "rowwise.residual_add", residual=tensors["residual"], x=tensors["x"])


def glu(activation: str, call: OpCall) -> list[Tactic]:
    return _by_blocks(call, "rowwise.glu", gate_up=call.tensors["gate_up"], **_flags(activation))


def activate(activation: str, call: OpCall) -> list[Tactic]:
    return _by_blocks(call, "rowwise.activate", x=call.tensors["x"], **_flags(activation))


def _flags(activation: str) -> dict[str, bool]:
    return {"ERF": activation == "gelu", "TANH": activation == "gelu_tanh"}


def gather_rows(call: OpCall) -> list[Tactic]:
    rows = Tensor.named("sample_rows", "I32")
    return _by_blocks(call, "rowwise.gather", table=call.tensors["x"], indices=rows)


def join_shards(call: OpCall) -> list[Tactic]:
    shards = call.tensors["x"]
    width = shards.shape[1] // int(call.attributes["ranks"])
    return _by_blocks(call, "rowwise.join_shards", shards=shards, SHARD=width)


def rotary_table(call: OpCall) -> list[Tactic]:
    rows, width = call.tensors["out"].shape
    launch = call.config.launch(
        "rowwise.rotary_table",
        (rows,),
        warps=1,
        frequencies=call.tensors["frequencies"],
        positions=Tensor.named("positions", "I32"),
        out=call.tensors["out"],
        amplitude=float(call.attributes["amplitude"]),
        HALF=width // 2,
        BLOCK=power_of_two(width // 2),
    )
    return only(launch)
