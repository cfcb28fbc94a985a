"""Runs `mbuild compile --target h100` and `mbuild run` with real weights, on the simulated driver.

Every launch runs under Triton's interpreter, which is slow. The reply must be the one
that transformers gives in float32.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import torch
import transformers

TESTS = Path(__file__).parents[1] / "tests"


def reference_reply(model: str, prompt: str, tokens: int) -> str:
    classes: Any = transformers
    tokenizer = classes.AutoTokenizer.from_pretrained(model)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reference = classes.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    [ids] = reference.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return str(tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True))


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--prompt", default="Why is the sky blue?")
@click.option("--tokens", default=3)
def main(model: str, prompt: str, tokens: int) -> None:
    mbuild = [sys.executable, "-m", "mbuild"]
    flags = [f"--max-tokens={tokens}", "--temperature=0", "--max-num-seqs=1", "--max-model-len=256"]
    with tempfile.TemporaryDirectory() as work:
        engine = f"{work}/engine"
        subprocess.run([*mbuild, "compile", model, "-o", engine, "--target", "h100"], check=True)
        paths = os.pathsep.join(map(str, [TESTS / "support/simulated_host", TESTS]))
        ours = subprocess.check_output(
            [*mbuild, "run", engine, prompt, *flags],
            env=os.environ | {"PYTHONPATH": paths, "SIMULATED_HOST": work},
            text=True,
        ).removesuffix("\n")
    theirs = reference_reply(model, prompt, tokens)
    print(f"mbuild:       {ours!r}\ntransformers: {theirs!r}")
    if ours != theirs:
        raise click.ClickException("the replies differ")


if __name__ == "__main__":
    main()
