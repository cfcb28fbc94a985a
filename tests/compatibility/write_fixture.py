"""Writes the files under `8838739/`. It runs against that commit's code: see README.md."""

import json
import shutil
import sys
from pathlib import Path

from mbuild_runtime import Engine, SamplingParams
from support.cli import compile_engine, mbuild
from support.images import asking, picture
from support.layouts import save_hugging_face
from support.miniature import Miniature
from support.parity import random_prompts
from support.tekken import write_tekken

SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 1280}
PARAMS = {"max_tokens": 12, "temperature": 0, "logprobs": 3, "ignore_eos": True}
IMAGE = {"image_patch_size": 14, "spatial_merge_size": 2, "max_image_size": 420}
TRITON_FLAGS = (
    "--executor portable --threads 1 --max-num-seqs 3 --max-batch-tokens 48 --max-model-len 200 "
    "--kv-cache-bytes 1MiB --image-cache-bytes 64KiB --no-prefix-cache --speculate draft"
)


def save(miniature, name):
    write_tekken(save_hugging_face(miniature, Path(name)), "v7", SIZES["vocab_size"], IMAGE)


def answer(result):
    return {
        "prompt_token_ids": result.prompt_token_ids,
        "token_ids": result.token_ids,
        "text": result.text,
        "logprobs": result.logprobs,
    }


def main(output, recipes):
    model = Miniature("small-3.1", num_hidden_layers=2, **SIZES)
    model.config["text_config"]["sliding_window"] = 24
    model.config["vision_config"]["num_hidden_layers"] = 1
    save(model, "model")
    save(Miniature("draft", num_hidden_layers=1, **SIZES), "draft")
    engine = compile_engine("model", output / "engine", "--quantize", "fp8", "--draft", "draft")

    prompts, messages = random_prompts(5, 70), asking("What is this?", picture(30, 8))
    with Engine(engine, executor="portable", speculate="off") as opened:
        expected = {
            "params": PARAMS,
            "generate": list(map(answer, opened.generate(prompts, SamplingParams(**PARAMS)))),
            "messages": messages,
            "chat": answer(opened.chat(messages, SamplingParams(**PARAMS))),
        }
    (output / "expected.json").write_text(json.dumps(expected) + "\n")

    mbuild("triton", engine, "-o", output / "repository", "--name", "mini", *TRITON_FLAGS.split())
    shutil.rmtree(output / "repository/mini/1/engine")
    shutil.copytree(recipes, output / "recipes")

    with_gpu = compile_engine(engine, Path("with-gpu"), "--target", "h100")
    for name in ("manifest.json", "draft/manifest.json"):
        (output / "h100" / name).parent.mkdir(exist_ok=True)
        shutil.copy(with_gpu / name, output / "h100" / name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
