"""The `mbuild bench` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from mbuild.cli.engine_options import engine_options, given
from mbuild.cli.engines import engine_for
from mbuild.config.recipe import Bench, is_recipe, read_recipe
from mbuild.utils.install import require_builder
from mbuild_runtime.errors import MbuildError

_PATH, _COUNT = click.Path(path_type=Path), click.IntRange(1)


@click.command("bench")
@click.argument("subject", metavar="DIR|RECIPE")
@click.option(
    "-o",
    "--output",
    type=_PATH,
    default="bench-results",
    show_default=True,
    help="The folder for the results.",
)
@click.option("--engine", type=_PATH, help="Use this engine instead of the recipe's own.")
@click.option(
    "--concurrency",
    type=_COUNT,
    multiple=True,
    help="The number of concurrent requests. Repeat the flag to measure several.",
)
@click.option("--input-tokens", type=_COUNT, help="The length of each prompt.")
@click.option("--output-tokens", type=click.IntRange(2), help="The length of each reply.")
@click.option(
    "--length-spread",
    type=click.FloatRange(0, 1, max_open=True),
    help="Mix the lengths: each may be shorter or longer by this fraction.",
)
@click.option("--requests-per-stream", type=_COUNT, help="The requests that each client sends.")
@click.option(
    "--startup-timeout", type=_COUNT, metavar="SECONDS", help="How long a server may take to start."
)
@click.option("--tokenizer", help="The tokenizer for aiperf's prompts.  [default: the model's]")
@click.option("--no-peers", is_flag=True, help="Leave out the recipe's other servers.")
@click.option("--baseline", type=_PATH, help="An earlier results.json. Fail if this run is slower.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1),
    default=0.1,
    show_default=True,
    help="The fraction by which this run may be slower than the baseline.",
)
@engine_options
def bench_command(
    subject: str,
    output: Path,
    engine: Path | None,
    no_peers: bool,
    baseline: Path | None,
    tolerance: float,
    **flags: Any,
) -> None:
    """Measure throughput and latency with aiperf, as a table, JSON and a plot."""
    require_builder("`mbuild bench`")
    from mbuild.bench.results import Results
    from mbuild.bench.run import check, run_bench

    recipe = read_recipe(Path(subject)) if is_recipe(subject) else None
    if engine and not recipe:
        raise click.UsageError("--engine can be used only with a recipe")
    options, bench = given(flags), recipe.bench if recipe else Bench()
    bench = replace(bench, **{key: options.pop(key) for key in vars(bench) if key in options})
    bench = replace(bench, peers={}) if no_peers else bench
    before = Results.read(baseline) if baseline else None
    check(bench, before)

    folder = engine or (engine_for(recipe) if recipe else Path(subject))
    results = run_bench(folder, {**(recipe.serve if recipe else {}), **options}, bench, output)
    click.echo(results.table())
    if before and (slower := list(results.regressions(before, tolerance))):
        raise MbuildError(f"slower than {baseline} by over {tolerance:.0%}: {'; '.join(slower)}")
