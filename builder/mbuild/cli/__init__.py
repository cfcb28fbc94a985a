"""The `mbuild` command. Each subcommand imports what it needs, so `run` never waits for torch."""

from mbuild.cli.main import main

__all__ = ["main"]
