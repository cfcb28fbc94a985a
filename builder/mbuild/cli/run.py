"""The `mbuild run` command."""

import asyncio
import io
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import click

from mbuild.cli.build_options import build_options, pop_build_flags
from mbuild.cli.engine_options import engine_options, given
from mbuild.cli.engines import find_engine
from mbuild.config.recipe import is_recipe, read_recipe
from mbuild_runtime import Delta, Engine, InputError, Result, SamplingParams
from mbuild_runtime.format.manifest import Manifest
from mbuild_runtime.protocol.prompt_options import EFFORTS


@click.command("run")
@click.argument("model")
@click.argument("prompt", required=False)
@click.option(
    "--image",
    "images",
    metavar="FILE",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An image to send with the first message. Repeat the flag for several.",
)
@click.option("--system", help="A system prompt.")
@click.option(
    "--reasoning-effort",
    type=click.Choice(EFFORTS),
    help="How much the model thinks before it answers.  [default: the model's]",
)
@click.option("--raw", is_flag=True, help="Continue the prompt as plain text, not as a chat.")
@click.option("--max-tokens", type=int, help="The maximum length of a reply.  [default: no limit]")
@click.option("--temperature", type=float, help="0 is greedy.  [default: the checkpoint's, or 0]")
@click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens.")
@click.option("--top-p", type=float, help="Sample from this much of the probability mass.")
@click.option(
    "--min-p", type=float, help="The minimum probability, relative to the likeliest token's."
)
@click.option("--seed", type=int, help="The random seed.")
@click.option("--stop", multiple=True, help="End the reply at this text.")
@engine_options
@build_options
def run_command(
    model: str,
    prompt: str | None,
    images: tuple[Path, ...],
    system: str | None,
    reasoning_effort: str | None,
    raw: bool,
    **flags: Any,
) -> None:
    """Stream the reply to PROMPT, or start a chat if there is no PROMPT.

    MODEL is an engine folder, a hub name, a checkpoint folder or a recipe. A hub name or a
    checkpoint is compiled once into a cache, and a recipe is compiled if its engine is missing.

    A PROMPT of - is read from standard input, as UTF-8. An engine with no tokenizer takes and
    prints token ids. A model's thinking goes to standard error.
    """
    names = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")
    sampling = {name: value for name in names if (value := flags.pop(name)) is not None}
    params = SamplingParams(**sampling)  # a bad value is refused before anything is compiled
    build_flags = pop_build_flags(flags)
    served = read_recipe(Path(model)).serve if is_recipe(model) else {}
    options = {name: served[name] for name in flags.keys() & served.keys()} | given(flags)
    folder = find_engine(model, build_flags, options)
    if "temperature" not in sampling | Manifest.read(folder).sampling_defaults:
        params = SamplingParams(**sampling, temperature=0.0)
    if prompt in (None, "-") and isinstance(sys.stdin, io.TextIOWrapper):
        # Files saved on Windows often start with a byte-order mark, and end their lines with CR LF.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    if prompt == "-":
        prompt = _read_input(sys.stdin.read)
    with Engine(folder, **options) as engine:
        chatting = engine.takes_messages and not raw
        if (system is not None or images or reasoning_effort) and not chatting:
            raise click.UsageError(
                "--reasoning-effort, --system and --image need a chat template, "
                "and cannot go with --raw"
            )
        history: list[dict[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        unsent_images = [{"type": "image", "image": path} for path in images]

        def reply_to(text: str) -> None:
            if not chatting:
                asyncio.run(
                    _print_stream(
                        engine.stream(_raw_prompt(engine, text), params), engine.takes_text
                    )
                )
                return
            question = {"role": "user", "content": [*unsent_images, text]}
            stream = engine.stream_chat(
                [*history, question], params, reasoning_effort=reasoning_effort
            )
            reply = asyncio.run(_print_stream(stream, True))
            answer = {"content": reply.text, "reasoning_content": reply.reasoning_content}
            history.extend([question, {"role": "assistant", **answer}])
            unsent_images.clear()

        if prompt is not None:
            reply_to(prompt)
            return
        while (line := _next_line()) is not None:
            if line.strip():
                reply_to(line)


def _next_line() -> str | None:
    try:
        return _read_input(lambda: input("> " if sys.stdin.isatty() else ""))
    except EOFError:
        return None


def _read_input(read: Callable[[], str]) -> str:
    try:
        text = read()
        if "\0" not in text:  # UTF-16 with no byte-order mark can be valid UTF-8, with NULs
            return text
    except UnicodeDecodeError:
        pass
    raise InputError("standard input is not UTF-8 text: convert it from UTF-16 or another encoding")


def _raw_prompt(engine: Engine, text: str) -> str | list[int]:
    if engine.takes_text:
        return text
    try:
        return [int(word) for word in text.strip("[] \n").replace(",", " ").split()]
    except ValueError:
        raise InputError("this engine has no tokenizer: give token ids, such as '1 20 7'") from None


async def _print_stream(stream: AsyncIterator[Delta], as_text: bool) -> Result:
    thinking = False
    async for delta in stream:
        if delta.reasoning_content:
            thinking = True
            click.secho(delta.reasoning_content, dim=True, nl=False, err=True)
        if thinking and (delta.text or delta.result):
            thinking = False
            click.echo(err=True)
        ids = "".join(f"{token} " for token in delta.token_ids)
        print(delta.text if as_text else ids, end="", flush=True)
    print()
    assert delta.result is not None
    if delta.result.finish_reason == "length":
        click.echo(f"(cut off after {len(delta.result.token_ids)} tokens)", err=True)
    return delta.result
