"""The `mbuild run` command."""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click

from mbuild.cli.engine_options import engine_options, given
from mbuild_runtime import Delta, Engine, InputError, SamplingParams


@click.command("run")
@click.argument("folder", metavar="DIR")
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
@click.option("--raw", is_flag=True, help="Continue the prompt as plain text, not as a chat.")
@click.option("--max-tokens", type=int, help="The maximum length of a reply.  [default: no limit]")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="0 is greedy.")
@click.option("--top-k", type=int, default=0, help="Sample from this many of the likeliest tokens.")
@click.option(
    "--top-p", type=float, default=1.0, help="Sample from this much of the probability mass."
)
@click.option(
    "--min-p",
    type=float,
    default=0.0,
    help="The minimum probability, relative to the likeliest token's.",
)
@click.option("--seed", type=int, help="The random seed.")
@click.option("--stop", multiple=True, help="End the reply at this text.")
@engine_options
def run_command(
    folder: str,
    prompt: str | None,
    images: tuple[Path, ...],
    system: str | None,
    raw: bool,
    **flags: Any,
) -> None:
    """Stream the reply to PROMPT, or start a chat if there is no PROMPT.

    A PROMPT of - is read from standard input. An engine with no tokenizer takes and prints token
    ids.
    """
    sampling = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")
    params = SamplingParams(**{name: flags.pop(name) for name in sampling})
    with Engine(folder, **given(flags)) as engine:
        chatting = engine.takes_messages and not raw
        if (system is not None or images) and not chatting:
            raise click.UsageError(
                "--system and --image need a chat template, and cannot go with --raw"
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
            reply = asyncio.run(
                _print_stream(engine.stream_chat([*history, question], params), True)
            )
            history.extend([question, {"role": "assistant", "content": reply}])
            unsent_images.clear()

        if prompt is not None:
            reply_to(sys.stdin.read() if prompt == "-" else prompt)
            return
        while (line := _next_line()) is not None:
            if line.strip():
                reply_to(line)


def _next_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _raw_prompt(engine: Engine, text: str) -> str | list[int]:
    if engine.takes_text:
        return text
    try:
        return [int(word) for word in text.strip("[] \n").replace(",", " ").split()]
    except ValueError:
        raise InputError("this engine has no tokenizer: give token ids, such as '1 20 7'") from None


async def _print_stream(stream: AsyncIterator[Delta], as_text: bool) -> str:
    async for delta in stream:
        ids = "".join(f"{token} " for token in delta.token_ids)
        print(delta.text if as_text else ids, end="", flush=True)
    print()
    assert delta.result is not None
    if delta.result.finish_reason == "length":
        click.echo(f"(cut off after {len(delta.result.token_ids)} tokens)", err=True)
    return delta.result.text
