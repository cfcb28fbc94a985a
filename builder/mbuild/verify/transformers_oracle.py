"""A float32 reference from transformers, which reads the checkpoint independently of mbuild."""

from typing import Any

import torch

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.checkpoints.locate import locate
from mbuild.lora.merged_checkpoint import MergedCheckpoint
from mbuild.utils.progress import library_bars_only_on_a_terminal
from mbuild.verify.peft_oracle import apply_adapter
from mbuild_plugins.schemas import IMAGE_TOKEN
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.utils.arrays import Floats


@library_bars_only_on_a_terminal()
def transformers_logits(
    checkpoint: Checkpoint, tokens: list[int], image: Floats | None, samples: int
) -> Floats:
    """Returns the last `samples` logits. `image` is [3, height, width], for the image tokens."""
    try:
        import transformers
    except ImportError:
        raise MbuildError("transformers is not installed: pip install '.[all]' adds it") from None
    location = checkpoint.location
    if not (location.folder / HUGGING_FACE.config_file).is_file():
        raise MbuildError(
            f"transformers reads only the Hugging Face layout, which {location.model} lacks"
        )
    location = locate(location.model, weights=True, revision=location.revision, only=HUGGING_FACE)

    config = transformers.AutoConfig.from_pretrained(location.folder, trust_remote_code=False)
    loader: Any = transformers.AutoModelForCausalLM
    if hasattr(config, "text_config"):
        loader = transformers.AutoModelForImageTextToText
    if quantization := getattr(config, "quantization_config", None):
        quantization["dequantize"] = True  # its FP8 layers need a GPU
    try:
        model = loader.from_pretrained(
            location.folder, config=config, dtype=torch.float32, use_safetensors=True
        ).float()
    except (ImportError, ValueError, RuntimeError) as error:
        raise MbuildError(f"transformers cannot load {location.model}: {error}") from None
    if isinstance(checkpoint, MergedCheckpoint):
        model = apply_adapter(model, checkpoint.adapter, checkpoint.spec.vocab_size)
    with torch.inference_mode():
        ids, pixels = torch.tensor([tokens]), {}
        if image is not None:
            ids[ids >= IMAGE_TOKEN] = config.image_token_id
            pixels["pixel_values"] = torch.from_numpy(image)[None]
            pixels["image_sizes"] = torch.tensor([image.shape[1:]])
        logits: Floats = (
            model(input_ids=ids, **pixels, logits_to_keep=samples).logits[0].float().numpy()
        )
    return logits
