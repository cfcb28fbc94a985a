"""`mbuild verify`."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.layouts import LAYOUTS
from mbuild.checkpoints.locate import locate
from mbuild.report import progress
from mbuild.trace import trace_parts
from mbuild.verify.engine_run import Activations, Floats, run_engine
from mbuild.verify.onnx_oracle import OnnxOracle
from mbuild.verify.transformers_oracle import transformers_logits
from mbuild_runtime.chat.tokenizer import open_tokenizer
from mbuild_runtime.errors import MbuildError, require_integer
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.manifest import TOKENIZER

# BF16 rounding moves a layer's output by under 1%, and a wrong window or scale by over 10%.
_LAYER_LIMIT = 0.03
_GAP_LIMIT = 0.08
# An FP8 activation or key has three bits of mantissa, and transformers knows nothing of --quantize.
_FP8_LAYER_LIMIT = 0.1
_FP8_GAP_LIMIT = 0.15
_DEFAULT_TOKENS = _MAX_SAMPLES = 256
_TOP = 5
_TEXT = (
    "The lighthouse keeper counted 42 steps to the lamp, trimmed the wick, and wrote in the log: "
    "wind from the west, two ships passing. "
    "def mean(values):\n    return sum(values) / len(values)\n"
    "Le matin, la mer était calme et les bateaux rentraient au port. "
)


def verify(
    folder: Path, *, against: str, model: str | None, length: int | None, executor: str | None
) -> Iterator[str]:
    """Yields a line for each check that passes, and raises at the first that fails."""
    engine = EngineFolder(folder)
    engine.weights()
    tokens = _prompt(engine, length)
    for name in engine.manifest.files:
        engine.check(name, thorough=True)
    yield f"files: all {len(engine.manifest.files)} match their checksums"

    checkpoint = _source(engine, model)
    samples = min(len(tokens), _MAX_SAMPLES)
    ours = run_engine(engine, tokens, samples, executor)
    errors, logits = _follow_layers(checkpoint, tokens, ours)
    coarse = ours.w8a8 or engine.spec.kv_dtype == "fp8"
    limit = _FP8_LAYER_LIMIT if coarse else _LAYER_LIMIT
    for name, error in errors.items():
        if not error <= limit:
            raise MbuildError(
                f"{name} is the first to differ from ONNX Runtime: by {error:.1%}, "
                f"where the limit is {limit:.0%}"
            )
    worst = max(errors, key=errors.__getitem__)
    yield f"layers: all agree on {len(tokens)} tokens; the worst is {worst}, at {errors[worst]:.2%}"
    yield _check_gap("ONNX Runtime", ours.logits, logits, _FP8_GAP_LIMIT if coarse else _GAP_LIMIT)

    if against == "transformers":
        fp8 = coarse or any("fp8" in str(layer) for layer in engine.spec.layers)
        logits = transformers_logits(checkpoint.location, tokens, samples)
        yield _check_gap("transformers", ours.logits, logits, _FP8_GAP_LIMIT if fp8 else _GAP_LIMIT)


def _prompt(engine: EngineFolder, length: int | None) -> list[int]:
    spec = engine.spec
    length = length or min(_DEFAULT_TOKENS, spec.max_positions)
    require_integer("--tokens", length, 1, spec.max_positions)
    if tokenizer := open_tokenizer(engine.path / TOKENIZER):
        text = [token % spec.vocab_size for token in tokenizer.encode(_TEXT)]
        return list(itertools.islice(itertools.cycle(text), length))
    return list(map(int, np.random.default_rng(0).integers(spec.vocab_size, size=length)))


def _source(engine: EngineFolder, model: str | None) -> Checkpoint:
    source = engine.manifest.source
    try:
        if model is None:
            layout = next(layout for layout in LAYOUTS if layout.name == source.layout)
            location = locate(source.model, weights=True, revision=source.revision, only=layout)
        else:
            location = locate(model, weights=True)
    except MbuildError as error:
        raise MbuildError(f"{error}. Say where the checkpoint is with --checkpoint") from None
    checkpoint = Checkpoint(location, source.quantize)
    theirs = asdict(checkpoint.spec)
    for field, value in asdict(engine.spec).items():
        if value != theirs[field] and field not in ("eos_token_ids", "max_positions", "kv_dtype"):
            raise MbuildError(
                f"{location.model} is not this engine's model: they differ in {field}"
            )
    return checkpoint


def _follow_layers(
    checkpoint: Checkpoint, tokens: list[int], ours: Activations
) -> tuple[dict[str, float], Floats]:
    """Each part's error when it is given the engine's own input, and the reference's logits."""
    oracle = OnnxOracle(checkpoint, w8a8=ours.w8a8)
    stem, *layers, head = trace_parts(checkpoint.spec)
    positions = np.arange(len(tokens), dtype=np.int32)
    step: dict[str, Any] = {
        "tokens": np.array(tokens, np.int32),
        "positions": positions,
        "sample_rows": positions[-len(ours.logits) :],
    }
    hidden, step["rotary"] = oracle.load(stem, step)()
    errors = {"the embedding": _relative_error(ours.hidden[0], hidden)}
    with progress("layers", len(layers), unit="layer") as bar:
        for n, (before, after) in enumerate(itertools.pairwise(ours.hidden)):
            layer = oracle.load(layers[n], step)
            errors[f"layer {n}"] = _relative_error(after - before, layer(hidden=before)[0] - before)
            [hidden] = layer(hidden=hidden)
            del layer
            bar.update()
    finish = oracle.load(head, step)
    errors["the head"] = _relative_error(ours.logits, finish(hidden=ours.hidden[-1])[0])
    return errors, finish(hidden=hidden)[0]


def _relative_error(ours: Floats, expected: Floats) -> float:
    """Row by row, since a first token's activations can be thousands of times the others'."""
    sizes = np.maximum(np.linalg.norm(expected, axis=1), 1e-30)
    return float(np.mean(np.linalg.norm(ours - expected, axis=1) / sizes))


def _check_gap(reference: str, ours: Floats, theirs: Floats, limit: float) -> str:
    expected, likely = torch.from_numpy(theirs).log_softmax(1).topk(min(_TOP, theirs.shape[1]))
    gap = (torch.from_numpy(ours).log_softmax(1).gather(1, likely) - expected).abs().mean().item()
    finding = f"log-probabilities: {gap:.4f} from those of {reference} on average (limit {limit})"
    if not gap <= limit:
        raise MbuildError(finding)
    return finding
