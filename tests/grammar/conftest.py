"""One engine with Tekken v13, whose grammar workers the tests of a file share."""

import pytest

from mbuild_runtime import Engine


@pytest.fixture(scope="module")
def engine(tekken_engine):
    with Engine(tekken_engine("v13")) as opened:
        yield opened
