"""A float32 reference from transformers, which reads the checkpoint itself wherever it can."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.checkpoints.locate import Location, locate
from mbuild.lora.merged_checkpoint import MergedCheckpoint
from mbuild.utils.progress import library_bars_only_on_a_terminal
from mbuild.verify.peft_oracle import apply_adapter
from mbuild.verify.routing import Routing
from mbuild.verify.transformers_weights import (
    dequantized_state,
    needs_our_experts,
    round_as_the_engine,
)
from mbuild_plugins.schemas import IMAGE_TOKEN
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.utils.arrays import Floats

# For the other methods, transformers needs a GPU or a package of kernels.
_DEQUANTIZED_BY_TRANSFORMERS = ("compressed-tensors", "fp8")
_WITH_OUR_WEIGHTS = "transformers with mbuild's dequantized weights"


class TransformersOracle:
    """Its weights are the engine's, dequantized, and it rounds no activation."""

    @library_bars_only_on_a_terminal()
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name, location = "transformers", checkpoint.location
        if not (location.folder / HUGGING_FACE.config_file).is_file():
            raise MbuildError(
                f"transformers reads only the Hugging Face layout, which {location.model} lacks"
            )
        location = locate(
            location.model, weights=True, revision=location.revision, only=HUGGING_FACE
        )
        try:
            model = self._load(location, checkpoint.spec.vision)
        except (ImportError, ValueError, RuntimeError) as error:
            raise MbuildError(f"transformers cannot load {location.model}: {error}") from None
        if isinstance(checkpoint, MergedCheckpoint):
            model = apply_adapter(model, checkpoint.adapter, checkpoint.spec.vocab_size)
        if checkpoint.source.quantize not in (None, "fp8"):
            model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
            round_as_the_engine(model, checkpoint)
            self.name = _WITH_OUR_WEIGHTS
        self._model = model
        if checkpoint.spec.latent and checkpoint.location.layout is not HUGGING_FACE:
            self._use_softmax_scale(checkpoint.spec.latent.softmax_scale)

    def _use_softmax_scale(self, scale: float) -> None:
        """Small 4's two configs disagree on it, and the engine was built from params.json."""
        attentions = [layer.self_attn for layer in self._model.get_decoder().layers]
        if not math.isclose(attentions[0].scaling, scale):
            self.name += ", given params.json's softmax scale,"
            for attention in attentions:
                attention.scaling = scale

    def _load(self, location: Location, vision: VisionSpec | None) -> Any:
        try:
            import transformers
        except ImportError:
            raise MbuildError(
                "transformers is not installed: pip install '.[all]' adds it"
            ) from None
        config = transformers.AutoConfig.from_pretrained(location.folder, trust_remote_code=False)
        classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if hasattr(config, "text_config") or config.model_type == "mistral4":  # it is listed there
            classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if type(config) not in classes:
            raise ValueError(f"it has no language model for {config.model_type}")
        load, options = classes[type(config)].from_pretrained, {"dtype": torch.float32}

        settings = getattr(config, "quantization_config", None) or {}
        ours = HUGGING_FACE.read_config(location.folder / HUGGING_FACE.config_file)
        unknown = settings.get("quant_method") not in _DEQUANTIZED_BY_TRANSFORMERS
        if (ours.quantization and unknown) or needs_our_experts(location):
            vars(config).pop("quantization_config", None)
            self.name, state = _WITH_OUR_WEIGHTS, dequantized_state(location, ours, vision)
            return load(None, config=config, state_dict=state, **options).float()

        # To dequantize as it loads, transformers would apply one group's scheme to every layer.
        several_schemes = len(settings.get("config_groups", ())) > 1
        settings["dequantize"] = not several_schemes
        model = load(location.folder, config=config, use_safetensors=True, **options)
        if several_schemes:
            model.hf_quantizer.compressor.decompress_model(model)
            for module in model.modules():
                module.quantization_enabled = False
        return torch.nn.Module.float(model)  # the model's own float() refuses if it was quantized

    def logits(
        self, tokens: list[int], image: Floats | None, samples: int, routing: Routing
    ) -> Floats:
        """Returns the last `samples` logits. `image` is [3, height, width]."""
        with torch.inference_mode(), ExitStack() as hooks:
            for n in routing.engines_choices:
                router = self._model.get_decoder().layers[n].mlp.gate
                hooks.enter_context(router.register_forward_hook(partial(_follow, routing, n)))
            ids, pixels = torch.tensor([tokens]), {}
            if image is not None:
                ids[ids >= IMAGE_TOKEN] = self._model.config.image_token_id
                pixels["pixel_values"] = torch.from_numpy(image)[None]
                pixels["image_sizes"] = torch.tensor([image.shape[1:]])
            output = self._model(input_ids=ids, **pixels, logits_to_keep=samples)
        logits: Floats = output.logits[0].float().numpy()
        return logits


def _follow(
    routing: Routing, layer: int, _router: object, _inputs: object, output: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Changes a router's output for those tokens whose near-tie the engine decided otherwise."""
    logits, weights, own = output
    choices = routing.follow(layer, logits)
    same = (choices.sort().values == own.sort().values).all(1, keepdim=True)
    changed = logits.gather(1, choices).softmax(1) * weights.sum(1, keepdim=True)
    return logits, torch.where(same, weights, changed), torch.where(same, own, choices)
