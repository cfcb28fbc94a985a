"""`mbuild inspect`: describes a model's layers, windows, plugins, bytes and room for context."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mbuild.checkpoints.generation_config import describe_defaults
from mbuild.compiler.open_checkpoint import open_checkpoint, sampling_defaults_of
from mbuild.config.build import BuildConfig
from mbuild.config.recipe import is_recipe, read_recipe
from mbuild.graph.inject import expected_encoder_plugins, expected_plugins
from mbuild.graph.shard import check_degree
from mbuild.models.declared import declared_gemms, declared_modules, declared_weights, weight_bytes
from mbuild.models.linear import LatentUp
from mbuild.targets.fit import usable_bytes
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.launches import GPU_TARGET_VERSION, kernel_fingerprint
from mbuild_runtime.format.manifest import TOKENIZER, Source, is_engine
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.utils import host
from mbuild_runtime.utils.units import format_bytes

Rows = list[tuple[str, str]]
_128K = 131_072


def describe(model: str, target: str | None, tp: int | None, quantize: str | None = None) -> str:
    draft_bytes = 0
    if is_engine(Path(model)):
        engine = EngineFolder(Path(model))
        if quantize not in (None, engine.manifest.source.quantize):
            raise MbuildError(
                f"{model} is an engine that was compiled without --quantize {quantize}: "
                f"inspect its checkpoint, {engine.manifest.source.model}"
            )
        spec, rows = engine.spec, _engine_rows(engine)
        targets, defaults = list(engine.manifest.targets), engine.manifest.sampling_defaults
        if draft := engine.draft():
            draft_bytes = weight_bytes(draft.spec)
            rows.append(("draft", f"{draft.manifest.source.model} ({format_bytes(draft_bytes)})"))
        spec = replace(spec, tp=tp or spec.tp)
        check_degree(spec)
    else:
        build = read_recipe(Path(model)).build if is_recipe(model) else BuildConfig(model=model)
        build = replace(build, tp=tp or build.tp, quantize=quantize or build.quantize)
        checkpoint, spec = open_checkpoint(replace(build, weights=False))
        rows = [("checkpoint", _source(checkpoint.source))]
        defaults = sampling_defaults_of(checkpoint)
        targets = list(build.targets or ["cpu"])
    rows.append(("sampling", describe_defaults(defaults) or "the checkpoint sets no defaults"))
    rows += _model_rows(spec) + _vision_rows(spec) + _memory_rows(spec)
    rows += [("fits", _fit(spec, name, draft_bytes)) for name in ([target] if target else targets)]
    return "\n".join(f"{label:<12}{text}" for label, text in rows)


def _engine_rows(engine: EngineFolder) -> Rows:
    manifest = engine.manifest
    size = format_bytes(sum(record.size for record in manifest.files.values()))
    weightless = "" if manifest.weights_layout else ", compiled without weights"
    tokenizer = [Path(name).name for name in manifest.files if name.startswith(f"{TOKENIZER}/")]
    return [
        ("engine", f"{engine.path} ({size}{weightless})"),
        ("source", _source(manifest.source)),
        ("targets", ", ".join(_target(*item) for item in manifest.targets.items())),
        ("tokenizer", ", ".join(tokenizer) or "none: it takes token ids"),
    ]


def _source(source: Source) -> str:
    revision = f" at {source.revision}" if source.revision else ""
    template = f", with the chat template {source.chat_template}" if source.chat_template else ""
    lora = f", with the adapter {source.lora.pinned_name}" if source.lora else ""
    return f"{source.model}{revision} ({source.layout} layout){lora}{template}"


def _target(name: str, entry: dict[str, Any]) -> str:
    if name not in SKUS:
        return name
    if entry["version"] != GPU_TARGET_VERSION or entry["kernels"] != kernel_fingerprint():
        return f"{name} (stale: `mbuild compile` on this folder rebuilds it)"
    plan, tuned = entry["plan"], entry.get("tuned")
    holds = f"cubins, and a plan by {plan['library']} {plan['version']}" if plan else "cubins"
    tuning = f"tuned on {tuned['gpu']}" if tuned else "not tuned"
    return f"{name} ({holds}; {tuning})"


def _model_rows(spec: DecoderSpec) -> Rows:
    positions = f"{spec.max_positions:,}, RoPE theta {spec.rope_theta:g}"
    if yarn := spec.yarn:
        positions += (
            f", YaRN x{yarn.factor:g} from {yarn.original_length:,} (amplitude {yarn.amplitude:g})"
        )
    if interpolation := spec.interpolation:
        positions += f", interpolated x{interpolation.factor:g}"
    if scaling := spec.query_scaling:
        positions += f", queries scaled by {scaling.beta:g} from {scaling.length:,}"
    windows = (
        f"window {layer.window:,}" if layer.window else "full attention" for layer in spec.layers
    )
    mlp = f", MLP {spec.mlp_size}" if any(layer.down for layer in spec.layers) else ""
    return [
        ("layers", f"{len(spec.layers)}: hidden size {spec.hidden_size}{mlp}"),
        *_experts_rows(spec),
        ("heads", _heads(spec)),
        ("vocabulary", f"{spec.vocab_size:,}{', with a tied head' if spec.tied_head else ''}"),
        ("positions", positions),
        ("windows", _counted(windows)),
        ("plugins", _counted(expected_plugins(spec).elements())),
    ]


def _experts_rows(spec: DecoderSpec) -> Rows:
    if (experts := spec.experts) is None:
        return []
    layers = sum(bool(layer.experts_down) for layer in spec.layers)
    shared = f", and a shared one of size {experts.shared_size}" if experts.shared_size else ""
    chosen = f"{experts.chosen} of {experts.count} for each token, of size {experts.size}"
    return [("experts", f"in {layers} layers: {chosen}{shared}")]


def _heads(spec: DecoderSpec) -> str:
    if (latent := spec.latent) is None:
        return f"{spec.heads} query and {spec.kv_heads} KV, of size {spec.head_dim}"
    return (
        f"{spec.heads} of size {spec.head_dim}, over a latent of {latent.size} and a rotary key of "
        f"{latent.rotary_dim}; softmax scale {latent.softmax_scale:.4g}"
    )


def _vision_rows(spec: DecoderSpec) -> Rows:
    if (vision := spec.vision) is None:
        return []
    cell = vision.patch_size * vision.merge_size
    return [
        (
            "encoder",
            f"{vision.layers} layers: hidden size {vision.hidden_size}, MLP {vision.mlp_size}",
        ),
        ("plugins", _counted(expected_encoder_plugins(vision).elements())),
        ("images", f"up to {vision.max_image_size} pixels a side, at {cell} x {cell} a token"),
    ]


def _memory_rows(spec: DecoderSpec) -> Rows:
    weights = declared_weights(spec.with_formats(lambda _: "bf16"))
    parameters = sum(w.numel() for name, w in weights.items() if name.endswith(("weight", "bias")))
    rows = [("weights", f"{parameters:,} parameters in {format_bytes(weight_bytes(spec))}")]
    if spec.experts:
        rows.append(("active", f"{parameters - spec.idle_parameters:,} parameters for each token"))
    rows += _format_rows(spec)

    each = " on each rank" if spec.tp > 1 else ""
    if spec.tp > 1:
        own = format_bytes(weight_bytes(spec.one_rank()))
        rows.append(("ranks", f"{spec.tp}, each with {own} of weights"))

    geometry = KvGeometry(spec)
    for tokens in sorted({min(spec.max_positions, _128K), spec.max_positions}):
        cache = f"{format_bytes(geometry.bytes_for(tokens))}{each} for {tokens:,} tokens"
        share = f"{geometry.share_of_full_attention(tokens):.0%} of what full attention would hold"
        rows.append(("KV cache", f"{cache}, {share}" if any(geometry.windows) else cache))
    return rows


def _format_rows(spec: DecoderSpec) -> Rows:
    """Describes the matrices in each weight format, the format with the most bytes first."""
    matrices, parameters, sizes = Counter[str](), Counter[str](), Counter[str]()
    for _, module, gemm in declared_gemms(spec):
        outputs = module.outputs[gemm.projections]
        matrices[gemm.format_name] += len(outputs)
        parameters[gemm.format_name] += sum(outputs) * module.inputs
        sizes[gemm.format_name] += sum(tensor.nbytes for tensor in module.tensors_of(gemm))
    for absorbed in declared_modules(spec).values():
        if isinstance(absorbed, LatentUp):
            matrices["bf16"] += 1
            parameters["bf16"] += sum(weight.numel() for weight in absorbed.buffers())
            sizes["bf16"] += sum(weight.nbytes for weight in absorbed.buffers())
    return [
        (
            "format",
            f"{matrices[name]:,} x {name}: {format_bytes(size)}, "
            f"at {8 * size / parameters[name]:.2f} bits a weight",
        )
        for name, size in sizes.most_common()
    ]


def _fit(spec: DecoderSpec, target: str, draft_bytes: int) -> str:
    geometry, size = KvGeometry(spec), weight_bytes(spec.one_rank()) + draft_bytes
    memory = host.available_memory()
    where = f"in this machine's {format_bytes(memory)} of free memory"
    memory //= spec.tp
    if sku := SKUS.get(target):
        memory = usable_bytes(spec, sku)
        gpu = f"each {target}" if spec.tp > 1 else f"one {target}"
        where = f"in the {format_bytes(memory)} that {gpu} leaves for weights and cache"
    if size >= memory:
        return f"nothing: the weights alone do not fit {where}"
    pages = (memory - size) // geometry.page_bytes
    tokens = geometry.tokens_that_fit(pages, spec.max_positions)
    sequences = pages // geometry.pages_for(tokens) if tokens else 0
    return f"{sequences:,} x {tokens:,} tokens of context {where}"


def _counted(items: Iterable[str]) -> str:
    return ", ".join(f"{count} x {item}" for item, count in Counter(items).items())
