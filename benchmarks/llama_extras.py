"""The llama.cpp commands that the benchmarks need. They run in the peers' Python.

Usage: llama_extras.py PEERS long MODEL.gguf TOKENS
       llama_extras.py PEERS convert CHECKPOINT OUT.gguf PRECISION
       llama_extras.py PEERS logits MODEL.gguf TOKENS_AS_JSON OUT.npy
"""

import importlib
import json
import os
import statistics
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np


def decode_after_a_long_prompt(path: str, tokens: str) -> None:
    speed, context = importlib.import_module("llama_speed"), int(tokens)
    start = speed.llama.llama_init_from_model

    def roomy(model: Any, params: Any) -> Any:
        params.n_ctx = context + speed.PREFILL_TOKENS
        return start(model, params)

    with patch.object(speed.llama, "llama_init_from_model", roomy):
        peer = speed.Peer(path, len(os.sched_getaffinity(0)), 1)
    for first in range(0, context, speed.PREFILL_TOKENS):
        peer.run([(0, first + row, row == 0) for row in range(speed.PREFILL_TOKENS)])
    steps = [peer.run([(0, context + step, True)]) for step in range(speed.DECODE_STEPS)]
    print(json.dumps({f"decode_1_at_{context}": 1 / statistics.median(steps)}))


def with_stacked_experts(path: Path, experts: int, vocabulary: int) -> dict[str, Any]:
    """Reads a checkpoint's tensors, with each layer's experts as GGUF stacks them."""
    import torch
    from safetensors.torch import load_file

    tensors = load_file(path)
    for first in [name for name in tensors if ".experts.0." in name]:
        names = (first.replace(".experts.0.", f".experts.{n}.") for n in range(experts))
        stacked = first.removeprefix("model.").replace(
            "block_sparse_moe.experts.0", "feed_forward.experts"
        )
        tensors[stacked] = torch.stack([tensors.pop(name) for name in names])
    # The converter leaves out a tokenizer's added tokens, of which Granite has three.
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name] = tensors[name][:vocabulary]
    return tensors


def convert_a_folder(checkpoint: str, out: str, precision: str) -> None:
    """Adapts the peers' converter, which expects a hub name, no experts and the usual head size."""
    script: Any = importlib.import_module("to_gguf")
    config, tokenizer = (
        json.loads(Path(checkpoint, name).read_bytes())
        for name in ("config.json", "tokenizer.json")
    )
    experts, add_tokenizer = config.get("num_local_experts", 0), script.add_tokenizer

    def with_more_keys(writer: Any, folder: Path) -> None:
        if head_dim := config.get("head_dim"):
            writer.add_key_length(head_dim)
            writer.add_value_length(head_dim)
            writer.add_rope_dimension_count(head_dim)
        if experts:
            writer.add_expert_count(experts)
            writer.add_expert_used_count(config["num_experts_per_tok"])
        add_tokenizer(writer, folder)

    def opened(path: Path, _: str) -> Any:
        tensors = with_stacked_experts(path, experts, len(tokenizer["model"]["vocab"]))
        return nullcontext(SimpleNamespace(keys=tensors.keys, get_tensor=tensors.get))

    script.snapshot_download = lambda *_, **__: checkpoint
    script.add_tokenizer, script.safe_open = with_more_keys, opened
    script.main(checkpoint, out, precision)


def save_logits(path: str, tokens: str, out: str) -> None:
    ids, threads = json.loads(tokens), len(os.sched_getaffinity(0))
    model = importlib.import_module("llama_cpp").Llama(
        path, n_ctx=len(ids), n_threads_batch=threads, logits_all=True, verbose=False
    )
    model.eval(ids)
    np.save(out, model.scores[: len(ids)])


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    commands: dict[str, Any] = {
        "long": decode_after_a_long_prompt,
        "convert": convert_a_folder,
        "logits": save_logits,
    }
    commands[sys.argv[2]](*sys.argv[3:])
