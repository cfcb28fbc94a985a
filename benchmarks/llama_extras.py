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
from pathlib import Path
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


def convert_a_folder(checkpoint: str, out: str, precision: str) -> None:
    """Adapts the peers' converter, which expects a hub name and a head size of hidden / heads."""
    script: Any = importlib.import_module("to_gguf")
    config, add_tokenizer = (
        json.loads(Path(checkpoint, "config.json").read_bytes()),
        script.add_tokenizer,
    )

    def with_head_size(writer: Any, folder: Path) -> None:
        for add in (
            writer.add_key_length,
            writer.add_value_length,
            writer.add_rope_dimension_count,
        ):
            add(config["head_dim"])
        add_tokenizer(writer, folder)

    script.snapshot_download, script.add_tokenizer = lambda *_, **__: checkpoint, with_head_size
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
