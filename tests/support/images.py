"""Miniatures with an image encoder. Their reference is transformers, fed by mistral-common."""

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
from support.parity import assert_agrees, gaps
from support.tekken import TEKKEN_VOCABULARY, write_tekken

IMAGE_GAP = 0.05
IMG = 10
# Each family's tokenizer version, patch size, merge size, and limit on the longest side.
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
    """Returns a chat of one user message. A part is text, an image, a file's bytes, or a dict."""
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

    def image_arguments(self, messages, result):
        """Returns the images as transformers takes them, and checks the prompt's tokens."""
        encoded = self._tokenizer.encode_chat_completion(
            ChatCompletionRequest.from_openai(messages)
        )
        assert result.prompt_token_ids == encoded.tokens
        sizes = torch.tensor([image.shape[1:] for image in encoded.images])
        pixels = torch.zeros(len(sizes), 3, *sizes.amax(0))
        for padded, image in zip(pixels, encoded.images, strict=True):
            padded[:, : image.shape[1], : image.shape[2]] = torch.from_numpy(image)
        return {"pixel_values": pixels, "image_sizes": sizes}

    def gap(self, model, chats, results):
        """Returns the mean gap between the results and `model`."""
        found = []
        for messages, result in zip(chats, results, strict=True):
            found += gaps(model, result, **self.image_arguments(messages, result))
        return sum(found) / len(found)

    def assert_agrees(self, chats, results):
        images = [self.image_arguments(*pair) for pair in zip(chats, results, strict=True)]
        assert_agrees(self.miniature.model, results, IMAGE_GAP, images)
