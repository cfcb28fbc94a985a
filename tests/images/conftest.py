"""A miniature with an image encoder, and its open engine."""

import pytest

from mbuild_runtime import Engine


@pytest.fixture(scope="module")
def small(vision_model):
    return vision_model("small-3.1")


@pytest.fixture
def engine(small):
    with Engine(small.engine) as opened:
        yield opened
