"""Stage 2: `mbuild compile` on this machine, then generation, against transformers in float32.

The checkpoint is Small 3.1 in FP8 at its own widths, cut to two layers and given seeded weights.
"""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mbuild_runtime import Engine, Result
from mbuild_runtime.engine.job import Job
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.images.placement import ImageTokens, place
from mbuild_runtime.utils.arrays import Floats
from support.layouts import save_hugging_face, stored_weights_in
from support.miniature import Miniature, published
from support.parity import FP8_GAP, GREEDY, gaps, random_prompts

_FAMILY, _IMAGE_TOKENS = "small-3.1-fp8", ImageTokens(cell=10, row_end=12, end=13)
_WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "head_dim")


@dataclass(frozen=True)
class _Image:
    """An image that is already resized, since the chat packages may not be on this machine."""

    key: bytes
    rows: int
    columns: int
    is_large: bool = False

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    def pixels(self, vision: VisionSpec) -> Floats:
        side = vision.patch_size * vision.merge_size
        shape = 3, self.rows * side, self.columns * side
        return np.random.default_rng(0).standard_normal(shape, np.float32)


def _model(small: bool) -> Any:
    if small:
        return Miniature(_FAMILY, num_hidden_layers=1)
    text, vision = (published(_FAMILY)[part] for part in ("text_config", "vision_config"))
    sizes = {key: text[key] for key in (*_WIDTHS, "num_key_value_heads")}
    model = Miniature(
        _FAMILY, **sizes, num_hidden_layers=2, vocab_size=8192, max_position_embeddings=8192
    )
    model.config["vision_config"].update({key: vision[key] for key in _WIDTHS})
    return model


def _mbuild(*arguments: object) -> str:
    command = [sys.executable, "-m", "mbuild", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def compile_and_generate(target: str, work: Path, report: dict[str, Any], *, small: bool) -> None:
    miniature, checkpoint, folder = _model(small), work / "checkpoint", work / "compiled"
    save_hugging_face(miniature, checkpoint)
    _mbuild("compile", checkpoint, "-o", folder, "--target", target, "--draft", checkpoint)
    stored_weights_in(reference := miniature.model, checkpoint)
    shutil.rmtree(checkpoint)
    where = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    reference.to(where)

    def gap(results: Sequence[Result], **images: Any) -> float:
        with torch.device(where):
            return float(np.mean([each for r in results for each in gaps(reference, r, **images)]))

    tokens, lengths = (4, (20, 5)) if small else (24, (3000, 700, 130, *range(1, 60, 3)))
    prompts, params = random_prompts(*lengths), replace(GREEDY, max_tokens=tokens)
    params = replace(params, logit_bias={_IMAGE_TOKENS.cell: -100})
    options: dict[str, Any] = {
        "max_num_seqs": 2 if small else 32,
        "kv_cache_bytes": 2**18 if small else 2**28,
    }
    found = report["mean log-probability gap"] = {}
    with Engine(folder, speculate="off", **options) as engine:
        found["batch"] = gap(engine.generate(prompts, params))
        found["prefix cache"] = gap(again := engine.generate(prompts[0], params))
        assert again[0].cached_tokens
        vision = engine._runner.folder.spec.vision
        assert vision is not None
        image: Any = _Image(b"image", *((1, 2) if small else (17, 23)))
        prompt, placed = place([21, _IMAGE_TOKENS.cell, 22], [image], _IMAGE_TOKENS)
        seen = engine._complete([Job(prompt, params, tokens, frozenset(), images=placed)])
        pixels = torch.from_numpy(image.pixels(vision))[None].to(where)
        sizes = torch.tensor([pixels.shape[2:]], device=where)
        found["image"] = gap(seen, pixel_values=pixels, image_sizes=sizes)
        report["gap with the wrong image"] = gap(seen, pixel_values=-pixels, image_sizes=sizes)
    with Engine(folder, speculate="draft", **options) as engine:
        found["speculation"] = gap(speculated := engine.generate(prompts[:2], params))
    report["accepted tokens"] = sum(result.accepted_tokens for result in speculated)

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    printed = _mbuild(
        "run",
        folder,
        " ".join(map(str, prompts[1])),
        *flags,
        "--max-tokens",
        tokens,
        "--temperature",
        0,
    )
    ours = list(map(int, printed.split()))
    with torch.device(where), torch.inference_mode():
        logits = reference(torch.tensor([prompts[1] + ours[:-1]])).logits[0, -len(ours) :]
    behind = logits.amax(1) - logits[range(len(ours)), ours]
    report["mbuild run"] = {
        "tokens": len(ours),
        "the reference's best": int((behind == 0).sum()),
        "largest gap to it, in nats": float(behind.max()),
    }
    assert max(found.values()) < FP8_GAP < report["gap with the wrong image"]
    assert report["accepted tokens"]
    # Only where two tokens are within the rounding of FP8 may the engine take the other.
    assert behind.max() < 3 * FP8_GAP
