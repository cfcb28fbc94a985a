"""Measures how far FP8 weights and an FP8 cache move SmolLM2-360M from its BF16 engine.

The text is the BF16 engine's own sampled replies. Every engine is fed the same tokens, and the
whole distribution is compared at each position of a reply.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import torch

from mbuild_runtime import Engine, SamplingParams, _core
from mbuild_runtime.executors.cpu import executor as cpu
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.program import Program
from mbuild_runtime.utils import host

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WEIGHTS, CACHE = ["--quantize", "fp8"], ["--kv-dtype", "fp8"]
BUILDS = {"bf16": [], "fp8": WEIGHTS, "fp8-cache": CACHE, "fp8-both": WEIGHTS + CACHE}
QUESTIONS = [
    "Explain how the seasons come about.",
    "Write a Python function that merges two sorted lists, with tests.",
    "Tell a story about a lighthouse keeper.",
    "A train covers 150 km in 100 minutes. How fast is it? Show each step.",
    "Compare SQL and NoSQL databases.",
    "Give a recipe for lentil soup.",
    "Write a letter that asks a landlord to mend a roof.",
    "Summarise the causes of the First World War.",
]
CONTEXT, REPLY = 512, 192
Text = tuple[list[int], list[int]]


def sample_texts(folder: Path) -> list[Text]:
    with Engine(folder) as engine:
        chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
        prompts = [engine.chat(c, SamplingParams(max_tokens=1)).prompt_token_ids for c in chats]
        results = engine.generate(prompts, SamplingParams(max_tokens=REPLY, seed=0))
    return [(result.prompt_token_ids, result.token_ids) for result in results]


def log_probabilities(path: Path, texts: list[Text]) -> Iterator[torch.Tensor]:
    folder = EngineFolder(path)
    limits = Limits(context=CONTEXT, sequences=1, max_batch_tokens=CONTEXT, kv_cache_bytes=None)
    kernels, threads = cpu.choose_kernels(None), host.usable_threads()
    executor = cpu.open_cpu_executor(folder, limits, kernels, threads, 0)
    logits = Program.read(folder.target(cpu.TARGET, cpu.TARGET_VERSION)).result
    for prompt, reply in texts:
        # Passed as draft tokens, the reply gets logits at every position in one step.
        windows = KvGeometry(folder.spec).windows
        scheduler = _core.Scheduler(executor.pages, windows, CONTEXT, 1, False)
        scheduler.add(0, prompt, CONTEXT)
        scheduler.propose(0, reply[:-1])
        executor.forward(scheduler.plan())
        yield torch.from_numpy(np.array(executor.core.buffer(logits))).double().log_softmax(-1)


@click.command(help=__doc__)
@click.option("--work", type=Path, default="engines/peers", help="Where the engines are written.")
def main(work: Path) -> None:
    for name, flags in BUILDS.items():
        if not (work / name).exists():
            command = ["-m", "mbuild", "compile", MODEL, "-o", str(work / name), *flags]
            subprocess.run([sys.executable, *command], check=True)
    texts = sample_texts(work / "bf16")
    exact = torch.cat(list(log_probabilities(work / "bf16", texts)))
    print(f"| {len(exact)} positions | KL divergence, in nats | Top-1 agreement |\n|---|---|---|")
    for name, flags in list(BUILDS.items())[1:]:
        rounded = torch.cat(list(log_probabilities(work / name, texts)))
        divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
        agreement = (exact.argmax(-1) == rounded.argmax(-1)).double().mean()
        print(f"| `{' '.join(flags)}` | {divergence:.4f} | {agreement:.1%} |")


if __name__ == "__main__":
    main()
