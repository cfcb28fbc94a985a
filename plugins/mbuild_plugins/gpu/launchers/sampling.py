"""The sampling launches. They run after the CUDA graph, on the step's rows without padding."""

from typing import Any

from mbuild_plugins.gpu.launch import SAMPLING_CHUNK, Launch, Symbol, ceil_div, power_of_two
from mbuild_plugins.gpu.launchers.call import TargetConfig, Tensor

_FLOATS = ("logits", "scores", "changes", "settings", "peaks", "masses", "weights", "logprobs")


def _tensors(*names: str) -> dict[str, Any]:
    return {name: Tensor.named(name, "F32" if name in _FLOATS else "I32") for name in names}


def sampling_launches(config: TargetConfig, vocabulary: int) -> dict[str, Launch]:
    """Returns each launch by its kernel's name. sampling.py and draw.py describe the arrays."""
    rows, count, chunks = Symbol("rows"), Symbol("count"), ceil_div(vocabulary, SAMPLING_CHUNK)
    entries = (Symbol("count", offset=1, per=SAMPLING_CHUNK),)
    chunked: dict[str, Any] = {"VOCABULARY": vocabulary, "CHUNK": SAMPLING_CHUNK}
    summarized = chunked | {"CHUNKS": chunks, "BLOCK_CHUNKS": power_of_two(chunks)}
    summaries = _tensors("scores", "settings", "peaks", "masses")
    launches = [
        config.launch(
            "rowwise.gather",
            (rows, chunks),
            table=Tensor.named("all_logits", "F32"),
            indices=Tensor.named("picked_rows", "I32"),
            out=Tensor.named("logits", "F32"),
            WIDTH=vocabulary,
            BLOCK=SAMPLING_CHUNK,
        ),
        config.launch(
            "sampling.mask_logits",
            (rows, chunks),
            **_tensors("logits", "masks", "mask_of_row", "scores"),
            VOCABULARY=vocabulary,
            BLOCK=SAMPLING_CHUNK,
        ),
        config.launch(
            "sampling.penalize",
            entries,
            **_tensors("scores", "indices", "changes"),
            count=count,
            BLOCK=SAMPLING_CHUNK,
        ),
        config.launch("draw.summarize", (rows, chunks), **summaries, **chunked),
        config.launch(
            "draw.shortlist",
            (rows, chunks),
            **summaries,
            **_tensors("counts", "weights"),
            **summarized,
        ),
        config.launch(
            "draw.draw",
            (rows,),
            warps=8,
            **summaries,
            **_tensors("counts", "weights", "tokens"),
            **summarized,
        ),
        config.launch(
            "sampling.report",
            (rows,),
            warps=16,
            **_tensors("logits", "tokens", "offsets", "ids", "logprobs"),
            VOCABULARY=vocabulary,
            BLOCK=min(power_of_two(vocabulary), 4096),
        ),
        config.launch(
            "sampling.fill_in_tokens",
            entries,
            **_tensors("tokens", "sampled"),
            rows=count,
            BLOCK=SAMPLING_CHUNK,
        ),
    ]
    return {launch.kernel.function.partition(".")[2]: launch for launch in launches}
