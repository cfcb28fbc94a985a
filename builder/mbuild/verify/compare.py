"""`mbuild verify`: checks an engine's files, then its layers, then its log-probabilities."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.layouts import LAYOUTS
from mbuild.checkpoints.locate import locate
from mbuild.compiler.prebuilt import check_same_graph
from mbuild.graph.trace import Part, trace_encoder_parts
from mbuild.lora.adapter import reopen_adapter
from mbuild.lora.merged_checkpoint import MergedCheckpoint
from mbuild.utils.progress import progress
from mbuild.verify.engine_run import Activations, run_encoder, run_engine
from mbuild.verify.onnx_oracle import OnnxOracle
from mbuild.verify.routing import Routing
from mbuild.verify.transformers_oracle import TransformersOracle
from mbuild_plugins.schemas import IMAGE_TOKEN
from mbuild_runtime.errors import MbuildError, require_integer
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import TOKENIZER
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.images.patches import Patches, cut_into_patches, pack
from mbuild_runtime.tokenizer.choose import open_tokenizer
from mbuild_runtime.utils.arrays import Floats

# These limits lie above the error of BF16 rounding, and below that of a wrong window or scale.
_LAYER_LIMIT = 0.03
_GAP_LIMIT = 0.08
# An FP8 activation or key has three bits of mantissa, and transformers ignores --quantize fp8.
_FP8_LAYER_LIMIT = 0.1
_FP8_GAP_LIMIT = 0.15
# Two runs that differ slightly round some activations to different int8 codes. One layer stays
# within the BF16 limit, but over many layers the differences add up.
_INT8_GAP_LIMIT = 0.15
# A layer's limit is on the mean, and the largest of many errors is a few times that.
_NEAR_TIE_FACTOR = 4
_DEFAULT_TOKENS = _MAX_SAMPLES = 256
_TOP = 5
_DECODER_NAMES = "the embedding", "layer", "the head"
_ENCODER_NAMES = "the patch embedding", "encoder layer", "the projector"
_TEXT = (
    "The lighthouse keeper counted 42 steps to the lamp, trimmed the wick, and wrote in the log: "
    "wind from the west, two ships passing. "
    "def mean(values):\n    return sum(values) / len(values)\n"
    "Le matin, la mer était calme et les bateaux rentraient au port. "
)


def verify(
    folder: Path,
    *,
    against: str,
    model: str | None,
    length: int | None,
    executor: str | None,
    draft_model: str | None = None,
    lora: str | None = None,
) -> Iterator[str]:
    """Yields a line for each check that passes, and raises at the first that fails."""
    engine = EngineFolder(folder)
    engine.weights()
    tokens = _prompt(engine, length)
    for name in engine.manifest.files:
        engine.check(name, thorough=True)
    yield f"files: all {len(engine.manifest.files)} match their checksums"

    checkpoint = _source(engine, model, lora, engine.spec.kv_dtype)
    # The references dequantize every weight, so a checkpoint in other formats can be compared too.
    spec = replace(checkpoint.spec, tp=engine.spec.tp, weight_only=engine.spec.weight_only)
    check_same_graph(checkpoint.location.model, spec.with_formats(engine.spec.format_of), engine)
    image = embeddings = None
    samples = min(len(tokens), _MAX_SAMPLES)
    if vision := engine.spec.vision:
        image, patches = _test_image(vision)
        ours = run_encoder(engine, patches, executor)
        parts = trace_encoder_parts(vision, engine.spec.hidden_size)
        inputs = {"pixels": patches.pixels, "coordinates": patches.coordinates}
        errors, _ = _layer_errors(OnnxOracle(checkpoint, ours), parts, inputs, ours, _ENCODER_NAMES)
        yield f"encoder: {_check_layers(errors, _LAYER_LIMIT, f'{len(patches.pixels)} patches')}"
        embeddings = ours.result
        tokens = [*range(IMAGE_TOKEN, IMAGE_TOKEN + len(embeddings)), *tokens]

    ours = run_engine(engine, tokens, embeddings, samples, executor)
    inputs = _decoder_inputs(tokens, embeddings, samples)
    oracle = OnnxOracle(checkpoint, ours)
    rounds_to_fp8 = ours.w8a8 or engine.spec.kv_dtype == "fp8"
    limit = _FP8_LAYER_LIMIT if rounds_to_fp8 else _LAYER_LIMIT
    chosen = engine.spec.experts.chosen if engine.spec.experts else 0
    routing = Routing(ours.router_logits, chosen, _NEAR_TIE_FACTOR * limit)
    parts = oracle.decoder_parts()
    errors, logits = _layer_errors(oracle, parts, inputs, ours, _DECODER_NAMES, routing)
    yield f"layers: {_check_layers(errors, limit, f'{len(tokens)} tokens')}"
    if chosen:
        routing.check("ONNX Runtime")
        yield routing.summary("ONNX Runtime")
    limit = _FP8_GAP_LIMIT if rounds_to_fp8 else _INT8_GAP_LIMIT if ours.int8_blocks else _GAP_LIMIT
    yield _check_gap("ONNX Runtime", ours.result, logits, limit)

    if against == "transformers":
        if checkpoint.has_kv_scales:  # they must not be folded into weights that transformers gets
            checkpoint = _source(engine, model, lora, "bf16")
        if {"fp8", "fp8_static"} & set(engine.spec.weight_formats.values()):
            limit = _FP8_GAP_LIMIT
        reference = TransformersOracle(checkpoint)
        # Its activations drift from the engine's, layer by layer, so its near-ties are wider.
        routing = Routing(ours.router_logits, chosen, _NEAR_TIE_FACTOR * _FP8_LAYER_LIMIT)
        logits = reference.logits(tokens, image, samples, routing)
        if chosen:
            yield routing.summary("transformers")
        yield _check_gap(reference.name, ours.result, logits, limit)
        del reference  # a draft's is loaded next
    if draft := engine.draft():
        options: dict[str, Any] = {"against": against, "length": length, "executor": executor}
        yield from (f"draft: {line}" for line in verify(draft.path, model=draft_model, **options))


def _test_image(vision: VisionSpec) -> tuple[Floats, Patches]:
    """Returns an image of noise. It is not square, so that swapped rows and columns show."""
    side, cell = math.isqrt(vision.max_cells), vision.patch_size * vision.merge_size
    shape = 3, min(3, side) * cell, min(5, side) * cell
    image = np.random.default_rng(0).standard_normal(shape, np.float32)
    return image, pack([cut_into_patches(image, vision)])


def _decoder_inputs(tokens: list[int], embeddings: Floats | None, samples: int) -> dict[str, Any]:
    positions = np.arange(len(tokens), dtype=np.int32)
    inputs: dict[str, Any] = {"tokens": np.array(tokens, np.int32), "positions": positions}
    if embeddings is not None:
        inputs["image_embeddings"] = np.resize(embeddings, (len(tokens), embeddings.shape[1]))
    return inputs | {"sample_rows": positions[-samples:]}


def _check_layers(errors: dict[str, float], limit: float, what: str) -> str:
    for name, error in errors.items():
        if not error <= limit:
            raise MbuildError(
                f"{name} is the first to differ from ONNX Runtime: by {error:.1%}, "
                f"where the limit is {limit:.0%}"
            )
    worst = max(errors, key=errors.__getitem__)
    return f"all agree on {what}; the worst is {worst}, at {errors[worst]:.2%}"


def _prompt(engine: EngineFolder, length: int | None) -> list[int]:
    spec = engine.spec
    length = length or min(_DEFAULT_TOKENS, spec.max_positions)
    require_integer("--tokens", length, 1, spec.max_positions)
    if tokenizer := open_tokenizer(engine.path / TOKENIZER):
        text = [token % spec.vocab_size for token in tokenizer.encode(_TEXT)]
        return list(itertools.islice(itertools.cycle(text), length))
    return list(map(int, np.random.default_rng(0).integers(spec.vocab_size, size=length)))


def _source(
    engine: EngineFolder, model: str | None, lora: str | None, kv_dtype: Literal["bf16", "fp8"]
) -> Checkpoint:
    source = engine.manifest.source
    try:
        if model is None:
            layout = next(layout for layout in LAYOUTS if layout.name == source.layout)
            location = locate(source.model, weights=True, revision=source.revision, only=layout)
        else:
            revision = source.revision if model == source.model else None
            location = locate(model, weights=True, revision=revision)
    except MbuildError as error:
        raise MbuildError(
            f"{error}. Say where the checkpoint is with --checkpoint, or --draft for a draft's"
        ) from None
    options = source.quantize, source.text_only, kv_dtype
    if adapter := reopen_adapter(source.lora, lora):
        return MergedCheckpoint(location, adapter, *options)
    return Checkpoint(location, *options)


def _layer_errors(
    oracle: OnnxOracle,
    parts: list[Part],
    inputs: dict[str, Any],
    ours: Activations,
    names: tuple[str, str, str],
    routing: Routing | None = None,
) -> tuple[dict[str, float], Floats]:
    """Returns each part's error on the engine's own input, and the reference's final result."""
    stem, *layers, head = parts
    hidden, rotary = oracle.load(stem, inputs)()
    step = inputs | {"rotary": rotary}
    errors = {names[0]: _relative_error(ours.hidden[0], hidden)}
    with progress("layers", len(layers), unit="layer") as bar:
        for n, (before, after) in enumerate(itertools.pairwise(ours.hidden)):
            layer = oracle.load(layers[n], step)
            runs = [layer(hidden=before), layer(hidden=hidden)]
            del layer
            expected, hidden = (outputs[0] for outputs in runs)
            if routing and n in ours.router_logits:
                label = f"{names[1]} {n} up to its router"
                errors[label] = _relative_error(ours.router_logits[n], runs[0][-1])
                expected, hidden = oracle.add_experts(n, routing, *runs)
            errors[f"{names[1]} {n}"] = _relative_error(after - before, expected - before)
            bar.update()
    finish = oracle.load(head, step)
    errors[names[2]] = _relative_error(ours.result, finish(hidden=ours.hidden[-1])[0])
    return errors, finish(hidden=hidden)[0]


def _relative_error(ours: Floats, expected: Floats) -> float:
    """Averages over rows, since a first token's activations can be thousands of times the rest."""
    sizes = np.maximum(np.linalg.norm(expected, axis=1), 1e-30)
    return float(np.mean(np.linalg.norm(ours - expected, axis=1) / sizes))


def _check_gap(reference: str, ours: Floats, theirs: Floats, limit: float) -> str:
    expected, likely = torch.from_numpy(theirs).log_softmax(1).topk(min(_TOP, theirs.shape[1]))
    gap = (torch.from_numpy(ours).log_softmax(1).gather(1, likely) - expected).abs().mean().item()
    finding = f"log-probabilities: {gap:.4f} from those of {reference} on average (limit {limit})"
    if not gap <= limit:
        raise MbuildError(finding)
    return finding
