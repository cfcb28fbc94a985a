"""Measures the error of an engine's image encoder, with no tokenizer."""

import numpy as np
import torch

from mbuild.verify.engine_run import run_encoder
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.images.patches import cut_into_patches, pack
from support.tensors import noise


def encoder_error(folder, model):
    """Returns the relative distance from the embeddings that transformers gives an image."""
    engine = EngineFolder(folder)
    vision = engine.spec.vision
    cell = vision.patch_size * vision.merge_size
    image = noise(3, 2 * cell, 3 * cell)
    ours = run_encoder(engine, pack([cut_into_patches(image.numpy(), vision)]), None).result
    with torch.inference_mode():
        sizes = torch.tensor([image.shape[1:]])
        theirs = model.model.get_image_features(image[None], image_sizes=sizes).pooler_output[0]
    return np.linalg.norm(ours - theirs.numpy()) / np.linalg.norm(ours)
