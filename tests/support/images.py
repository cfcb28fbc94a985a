"""Vision miniatures, and transformers fed by mistral-common as their reference."""

import base64
import io
from functools import cached_property

import numpy as np
import torch
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image

from support.cli import compile_engine
from support.layouts import save_hugging_face, save_native
from support.miniature import Miniature
from support.parity import gaps
from support.tekken import TEKKEN_VOCABULARY, write_tekken

IMAGE_GAP = 0.05
IMG = 10
# The tokenizer's version, the patch and merge sizes, and a longest side that test images pass.
_FORMATS = {"small-3.1": ("v7", 14, 2, 420), "pixtral": ("v3", 16, 1, 208)}


def picture(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


def part(image):
    data = image if isinstance(image, bytes) else saved(image)
    return linked(f"data:image/png;base64,{base64.b64encode(data).decode()}")


def asking(*parts):
    """Each is a text, an image, its file's bytes, or a part."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else p if isinstance(p, dict) else part(p)
        for p in parts
    ]
    return [{"role": "user", "content": content}]


class VisionModel:
    def __init__(self, family, folder):
        self.folder = folder
        self.miniature = Miniature(family, vocab_size=TEKKEN_VOCABULARY, num_hidden_layers=2)
        self.checkpoint = self._with_tokenizer(save_hugging_face(self.miniature, folder / "hf"))

    def _with_tokenizer(self, checkpoint):
        version, *sizes = _FORMATS[self.miniature.family]
        keys = "image_patch_size", "spatial_merge_size", "max_image_size"
        write_tekken(checkpoint, version, image=dict(zip(keys, sizes, strict=True)))
        return checkpoint

    @cached_property
    def engine(self):
        return compile_engine(self.checkpoint, self.folder / "mini")

    @cached_property
    def native_engine(self):
        checkpoint = self._with_tokenizer(save_native(self.miniature, self.folder / "native"))
        return compile_engine(checkpoint, self.folder / "from-native")

    @cached_property
    def _tokenizer(self):
        return MistralTokenizer.from_file(self.checkpoint / "tekken.json")

    def gap(self, model, chats, results):
        found = []
        for messages, result in zip(chats, results, strict=True):
            encoded = self._tokenizer.encode_chat_completion(
                ChatCompletionRequest.from_openai(messages)
            )
            assert result.prompt_token_ids == encoded.tokens
            sizes = torch.tensor([image.shape[1:] for image in encoded.images])
            pixels = torch.zeros(len(sizes), 3, *sizes.amax(0))
            for padded, image in zip(pixels, encoded.images, strict=True):
                padded[:, : image.shape[1], : image.shape[2]] = torch.from_numpy(image)
            found += gaps(model, result, pixel_values=pixels, image_sizes=sizes)
        return sum(found) / len(found)
