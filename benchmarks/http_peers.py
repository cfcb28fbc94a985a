"""Loads `mbuild serve` and llama-server in turn with `mbuild bench`, at 4 bits.

The machine should be idle. PEERS is the folder that cpu_peers.py takes. Every server has the same
threads and no prefix cache, and gets the same requests of mixed lengths. A short trial first finds
the fastest of llama-server's attention settings.

`mbuild bench` runs aiperf, which needs cores of its own. On a small machine it slows both servers,
and llama-server's spinning threads far more. `--client threads` avoids that.
"""

import json
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from cpu_models import HUB_NAMES, MBUILD, ModelFiles, output
from mbuild.bench.results import OURS, Results, Row
from mbuild.bench.servers import started
from mbuild.config.recipe import Bench
from mbuild_runtime.utils import host
from processor import processor_name

PRECISIONS = ("Q4_0", "Q4_K_M")
ATTENTION = {
    "flash": ["--flash-attn", "on", "--no-kv-unified"],
    "flash-unified": ["--flash-attn", "on", "--kv-unified"],
    "plain": ["--flash-attn", "off", "--no-kv-unified"],
}
"""Plain attention over a unified cache would compute every request's keys for each token."""
LENGTH_SPREAD = 0.75
TEMPLATE_TOKENS = 64
COLUMNS = {
    "tokens_per_second": "Output tokens/s",
    "first_token_median_ms": "First token, median ms",
    "first_token_p95_ms": "First token, p95 ms",
    "inter_token_median_ms": "Inter-token, median ms",
}


def llama_command(program: str, gguf: Path, bench: Bench, attention: str) -> list[str]:
    [streams], longest = bench.concurrency, 2 * (bench.input_tokens + bench.output_tokens)
    settings = {
        "--model": gguf,
        "--alias": "{name}",
        "--host": "127.0.0.1",
        "--port": "{port}",
        "--threads": host.usable_threads(),
        "--parallel": streams,
        "--ctx-size": streams * (longest + TEMPLATE_TOKENS),
        "--cache-ram": 0,  # copying idle slots to a prompt cache would only cost it time
    }
    flags = [str(word) for setting in settings.items() for word in setting]
    return [program, *flags, *ATTENTION[attention], "--no-cache-prompt", "--no-ui", "--offline"]


def timed_reply(url: str, prompt: list[int], tokens: int) -> tuple[float, float]:
    """Returns the milliseconds to the first token, and the mean between later ones."""
    body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    start = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    (first, _), (last, line) = events[0], events[-1]
    usage = json.loads(line.removeprefix(b"data: "))["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), tokens), usage
    return 1e3 * (first - start), 1e3 * (last - first) / (tokens - 1)


def load_with_threads(server: str, command: list[str], bench: Bench, log: Path) -> Row:
    """Loads a server from one blocking thread for each stream, which takes almost no processor."""
    [streams], generator = bench.concurrency, random.Random(0)

    def lengths(mean: int) -> list[int]:
        shares = (1 - LENGTH_SPREAD, 1 + LENGTH_SPREAD)
        requests = range(streams * bench.requests_per_stream)
        return [max(2, round(mean * generator.uniform(*shares))) for _ in requests]

    prompts = [generator.choices(range(100, 40000), k=n) for n in lengths(bench.input_tokens)]
    replies = lengths(bench.output_tokens)
    with (
        started(server, command, {"name": "model"}, bench.startup_timeout, log) as url,
        ThreadPoolExecutor(streams) as pool,
    ):
        timed_reply(url, [100], 2)  # as aiperf warms up
        start = time.perf_counter()
        first, later = zip(*pool.map(partial(timed_reply, url), prompts, replies), strict=True)
        seconds = time.perf_counter() - start
    return Row(
        server,
        streams,
        sum(replies) / seconds,
        first_token_median_ms=statistics.median(first),
        first_token_p95_ms=float(np.percentile(first, 95)),
        first_token_p99_ms=float(np.percentile(first, 99)),
        inter_token_median_ms=statistics.median(later),
        inter_token_p99_ms=float(np.percentile(later, 99)),
    )


def fastest_attention(program: str, gguf: Path, bench: Bench, log: Path) -> str:
    trial, rates = replace(bench, requests_per_stream=1), {}
    for name in ATTENTION:
        command = llama_command(program, gguf, bench, name)
        rates[name] = load_with_threads(name, command, trial, log).tokens_per_second
    click.echo(", ".join(f"{name}: {rate:.1f} tokens/s" for name, rate in rates.items()), err=True)
    return max(rates, key=rates.__getitem__)


def run_round(recipe: Path, engine: Path, folder: Path) -> list[Row]:
    """`mbuild bench` fails unless every reply has the length that was asked for."""
    click.echo(output([*MBUILD, "bench", recipe, "--engine", engine, "-o", folder]), err=True)
    totals = {}
    for path in folder.glob("logs/*/*/profile_export_aiperf.json"):
        report = json.loads(path.read_bytes())
        totals[path.parents[1].name] = report["total_isl"]["avg"], report["total_osl"]["avg"]
    if len(set(totals.values())) != 1:
        raise click.ClickException(f"the servers' prompt and reply tokens differ: {totals}")
    return Results.read(folder / "results.json").rows


def print_table(rows: list[Row]) -> None:
    medians = {
        server: {
            key: statistics.median(getattr(row, key) for row in rows if row.server == server)
            for key in COLUMNS
        }
        for server in dict.fromkeys(row.server for row in rows)
    }
    print(f"| | {' | '.join(COLUMNS.values())} | mbuild's throughput | mbuild's p95 |")
    print("|---" * (len(COLUMNS) + 3) + "|")
    for server, figures in medians.items():
        cells = [f"{figure:.1f}" for figure in figures.values()]
        for key in ("tokens_per_second", "first_token_p95_ms"):
            cells.append(f"{medians[OURS][key] / figures[key]:.2f}x")
        print(f"| {server} | {' | '.join(cells)} |")


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.option("--llama-server", "program", default="llama-server", help="The path of the program.")
@click.option("--peer-python", default=sys.executable, help="A Python with the peers installed.")
@click.option("--work", type=Path, default="engines/peers", help="Where the models are written.")
@click.option("--model", type=click.Choice(list(HUB_NAMES)), default="360m", show_default=True)
@click.option("--attention", type=click.Choice(list(ATTENTION)), help="Skip the trial.")
@click.option(
    "--precision", "precisions", type=click.Choice(PRECISIONS), multiple=True, default=PRECISIONS
)
@click.option(
    "--client", type=click.Choice(["bench", "threads"]), default="bench", show_default=True
)
@click.option("--streams", default=16, show_default=True)
@click.option("--requests-per-stream", default=2, show_default=True)
@click.option("--input-tokens", default=64, show_default=True, help="The mean of the prompts.")
@click.option("--output-tokens", default=32, show_default=True, help="The mean of the replies.")
@click.option("--rounds", default=3, show_default=True)
def main(
    peers: Path,
    program: str,
    peer_python: str,
    work: Path,
    model: str,
    attention: str | None,
    precisions: Sequence[str],
    client: str,
    streams: int,
    rounds: int,
    **sizes: Any,
) -> None:
    files = ModelFiles(model, work / model, peers, peer_python)
    engine, ggufs = files.engine("int4"), {each: files.gguf(each) for each in precisions}
    bench = Bench(
        concurrency=(streams,), length_spread=LENGTH_SPREAD, tokenizer=files.checkpoint(), **sizes
    )
    folder = Path(tempfile.mkdtemp(prefix="http-", dir=files.folder))
    click.echo(f"The logs are in {folder}", err=True)
    log = folder / "server.log"
    attention = attention or fastest_attention(program, ggufs[precisions[0]], bench, log)
    commands = {
        f"llama-server {precision}": llama_command(program, gguf, bench, attention)
        for precision, gguf in ggufs.items()
    }
    if client == "threads":
        serve = [*MBUILD, "serve", str(engine), "--port", "{port}", "--no-prefix-cache"]
        servers = [(OURS, serve), *commands.items()] * rounds
        rows = [load_with_threads(name, command, bench, log) for name, command in servers]
    else:
        content = {
            "model": HUB_NAMES[model],
            "targets": "cpu",
            "serve": {"prefix_cache": False, "threads": host.usable_threads()},
            "bench": asdict(replace(bench, peers=commands)),
        }
        (recipe := folder / "recipe.yaml").write_text(json.dumps(content))
        rows = [row for n in range(rounds) for row in run_round(recipe, engine, folder / str(n))]
    print(f"{processor_name()}; llama-server with {' '.join(ATTENTION[attention])}\n")
    print_table(rows)


if __name__ == "__main__":
    main()
