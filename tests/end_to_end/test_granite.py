"""A real mixture of experts: 1.3 billion parameters, with 8 of 32 experts chosen."""

import pytest

from mbuild_runtime import Engine, SamplingParams
from support.cli import compile_engine, mbuild
from support.granite import save_granite_as_mixtral

pytestmark = pytest.mark.clients
ANSWERS = {
    "What is the capital of Australia?": "Canberra",
    "Who wrote Pride and Prejudice?": "Austen",
    "What is 17 + 25?": "42",
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_granite_as_mixtral(tmp_path_factory.mktemp("granite"))


@pytest.mark.parametrize("flags", [(), ("--quantize", "int4")], ids=["bf16", "int4"])
def test_it_answers_and_agrees_with_transformers(checkpoint, flags, tmp_path):
    folder = compile_engine(checkpoint, tmp_path / "engine", *flags)
    with Engine(folder) as engine:
        for question, answer in ANSWERS.items():
            params = SamplingParams(max_tokens=40, temperature=0)
            assert answer in engine.chat([{"role": "user", "content": question}], params).text
    said = mbuild("verify", folder, "--against", "transformers", "--tokens", 64).stdout
    assert said.count("routing: of 1,536 choices") == 2
    assert "from those of transformers" in said
