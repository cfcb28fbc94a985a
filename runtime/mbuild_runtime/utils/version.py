"""The version of mbuild that is installed."""

from importlib.metadata import PackageNotFoundError, version


def installed_version() -> str:
    """The runtime is part of the full distribution, and also has a distribution of its own."""
    try:
        return version("mbuild-engines")
    except PackageNotFoundError:
        return version("mbuild-runtime")
