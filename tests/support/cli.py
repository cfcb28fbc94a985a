"""Runs `mbuild` in this process, which saves importing torch for each call."""

from click.testing import CliRunner

from mbuild.cli import main


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)


def mbuild(*arguments, stdin=None):
    result = invoke(*arguments, stdin=stdin)
    assert result.exit_code == 0, result.output
    return result


def refusal(*arguments):
    """Runs a command that must fail, and returns its one error message."""
    result = invoke(*arguments)
    assert result.exit_code != 0, result.output
    [message] = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert result.stderr.endswith(f"{message}\n")
    return message


def compile_engine(checkpoint, engine, *flags):
    mbuild("compile", checkpoint, "-o", engine, *flags)
    return engine
