from mbuild_plugins.gpu.launch import Array, Call, Launch, ceil_div, power_of_two

_BLOCK = 1024
_WHOLE_ROW_BLOCK = 8192


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 32)


def _stored_scales(call: Call) -> int:
    return call.arrays["input_scale"].shape[0] if "input_scale" in call.arrays else 0


def rms_norm(call: Call) -> list[Launch]:
    arrays = call.arrays
    rows, width = arrays["x"].shape
    launch = call.setup.launch(
        "rowwise.rms_norm",
        (rows,),
        warps=_warps(power_of_two(width)),
        residual=arrays.get("residual"),
        x=arrays["x"],
        weight=arrays["weight"],
        input_scale=arrays.get("input_scale"),
        out=arrays["out"],
        out_scale=arrays.get("out_scale"),
        total=arrays.get("sum"),
        epsilon=float(call.attributes["epsilon"]),
        WIDTH=width,
        SCALES=_stored_scales(call),
        BLOCK=power_of_two(width),
    )
    return [launch]


def activate(call: Call) -> list[Launch]:
    arrays = call.arrays
    rows, width = arrays["out"].shape
    # A scale that comes from the row itself needs one program to see all of it.
    whole_row = "out_scale" in arrays and "input_scale" not in arrays
    block = min(power_of_two(width), _WHOLE_ROW_BLOCK if whole_row else _BLOCK)
    launch = call.setup.launch(
        "rowwise.activate",
        (rows, 1 if whole_row else ceil_div(width, block)),
        warps=max(_warps(block), 4),
        x=arrays.get("gate_up") or arrays["x"],
        input_scale=arrays.get("input_scale"),
        out=arrays["out"],
        out_scale=arrays.get("out_scale"),
        WIDTH=width,
        GATED="gate_up" in arrays,
        SCALES=_stored_scales(call),
        BLOCK=block,
    )
    return [launch]


def _by_blocks(call: Call, function: str, **inputs: Array) -> list[Launch]:
    out = call.arrays["out"]
    rows, width = out.shape
    grid = (rows, ceil_div(width, _BLOCK))
    return [call.setup.launch(function, grid, **inputs, out=out, WIDTH=width, BLOCK=_BLOCK)]  # type: ignore[arg-type]


def bias_add(call: Call) -> list[Launch]:
    return _by_blocks(call, "rowwise.bias_add", x=call.arrays["x"], bias=call.arrays["bias"])


def embedding(call: Call) -> list[Launch]:
    arrays = call.arrays
    return _by_blocks(call, "rowwise.gather", table=arrays["table"], indices=arrays["tokens"])


def embedding_with_images(call: Call) -> list[Launch]:
    table, images, tokens = (call.arrays[name] for name in ("table", "image_embeddings", "tokens"))
    return _by_blocks(call, "rowwise.gather_with_images", table=table, images=images, tokens=tokens)


def residual_add(call: Call) -> list[Launch]:
    arrays = call.arrays
    return _by_blocks(call, "rowwise.residual_add", residual=arrays["residual"], x=arrays["x"])


def gelu(call: Call) -> list[Launch]:
    return _by_blocks(call, "rowwise.gelu", x=call.arrays["x"])


def gather_rows(call: Call) -> list[Launch]:
    arrays = call.arrays
    return _by_blocks(call, "rowwise.gather", table=arrays["x"], indices=arrays["sample_rows"])


def rotary_table(call: Call) -> list[Launch]:
    rows, width = call.arrays["out"].shape
    launch = call.setup.launch(
        "rowwise.rotary_table",
        (rows,),
        warps=1,
        frequencies=call.arrays["frequencies"],
        positions=call.arrays["positions"],
        out=call.arrays["out"],
        amplitude=float(call.attributes["amplitude"]),
        HALF=width // 2,
        BLOCK=power_of_two(width // 2),
    )
    return [launch]
