"""The engine that the serving tests share."""

import pytest

from mbuild_runtime import Engine


@pytest.fixture(scope="module")
def folder(tekken_engine):
    return tekken_engine("v13")


@pytest.fixture(scope="module")
def engine(folder):
    """The served engine, opened in this process to give the expected replies."""
    with Engine(folder, threads=1) as opened:
        yield opened
