import pytest

from mbuild_runtime import Engine


@pytest.fixture(scope="module")
def folder(tekken_engine):
    return tekken_engine("v13")


@pytest.fixture(scope="module")
def engine(folder):
    """The same engine in this process, to say what a server should answer."""
    with Engine(folder, threads=1) as opened:
        yield opened
