"""An engine and mistral-common's tokenizer, for each Tekken version."""

import pytest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mbuild_runtime import Engine
from support.tekken import VERSIONS


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def engine(tekken_engine, version):
    with Engine(tekken_engine(version)) as opened:
        yield opened


@pytest.fixture(scope="module")
def reference(tekken_engine, version):
    return MistralTokenizer.from_file(tekken_engine(version).parent / "checkpoint/tekken.json")
