"""Compares the tokens per second of 16 streams over HTTP with those of `Engine.generate`.

The client shares the machine with the server, so it only counts bytes until the last chunk.
"""

import asyncio
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import click

from mbuild_runtime import Engine, SamplingParams

STREAMS, TOKENS = 16, 128
PROMPTS = [f"Story number {n}. Describe the people of a harbour town:" for n in range(STREAMS)]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "job": {"type": "string"},
    },
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": TOKENS}  # so that no reply ends early


def direct(engine: Engine) -> int:
    params = SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)
    return sum(len(result.token_ids) for result in engine.generate(PROMPTS, params))


async def stream(port: int, body: dict[str, Any]) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    writer.write(f"{head}Connection: close\r\n\r\n".encode() + data)
    reply = await reader.read()
    writer.close()
    if not (usage := re.search(rb'"completion_tokens":(\d+)', reply)):
        raise click.ClickException(reply.decode())
    return int(usage[1])


def over_http(port: int, **more: Any) -> int:
    body = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stream": True, **more}
    body["stream_options"] = {"include_usage": True}

    async def all_streams() -> list[int]:
        return await asyncio.gather(*(stream(port, body | {"prompt": p}) for p in PROMPTS))

    return sum(asyncio.run(all_streams()))


def rate(work: Callable[[], int]) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


@click.command(help=__doc__)
@click.argument("folder")
@click.option("--rounds", default=7)
def main(folder: str, rounds: int) -> None:
    command = [sys.executable, "-m", "mbuild", "serve", folder, "--port", "0"]
    with Engine(folder) as engine, subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr is not None
            port = next(
                int(m[1]) for line in server.stderr if (m := re.search(rb":(\d+)/v1", line))
            )
            response_format = {
                "type": "json_schema",
                "json_schema": {"name": "people", "schema": SCHEMA},
            }
            ways: dict[str, Callable[[], int]] = {
                "Engine.generate": lambda: direct(engine),
                "HTTP": lambda: over_http(port),
                "HTTP with a JSON schema": lambda: over_http(port, response_format=response_format),
            }
            _, *runs = [{name: rate(way) for name, way in ways.items()} for _ in range(rounds + 1)]
        finally:
            server.terminate()
    for name in ways:
        share = statistics.median(run[name] / run["Engine.generate"] for run in runs)
        print(f"| {name} | {statistics.median(run[name] for run in runs):.0f} | {share:.0%} |")


if __name__ == "__main__":
    main()
