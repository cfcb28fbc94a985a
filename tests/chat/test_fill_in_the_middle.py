"""Tests fill-in-the-middle prompts with each kind of tokenizer, against mistral-common."""

import pytest
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mbuild_runtime import InputError, SamplingParams
from mbuild_runtime.engine.prompt_encoder import PromptEncoder
from mbuild_runtime.protocol.requests import CompletionRequest
from support.prompts import compiled_tokenizer, write_tokenizer


@pytest.mark.parametrize("kind", ["sentencepiece-v3", "sentencepiece-v7", "tekken-v7"])
def test_the_prompt_and_its_token_names_are_those_of_mistral_common(kind, tmp_path):
    reference = MistralTokenizer.from_file(write_tokenizer(tmp_path, kind))
    tokenizer = compiled_tokenizer(tmp_path)
    assert tokenizer.has_fim
    for prefix, suffix in [("def f(", "):\n  [PREFIX] 🦉"), ("", " a"), ("<s>", "")]:
        ids = reference.encode_fim(FIMRequest(prompt=prefix, suffix=suffix)).tokens
        assert tokenizer.encode_fim(prefix, suffix) == ids
        names = map(reference.instruct_tokenizer.tokenizer.id_to_piece, ids)
        assert list(map(tokenizer.token_name, ids)) == list(names)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_tokenizer_without_the_tokens_refuses_a_suffix(version, tmp_path):
    write_tokenizer(tmp_path, f"sentencepiece-{version}")
    encoder = PromptEncoder(compiled_tokenizer(tmp_path), None, None)
    with pytest.raises(InputError, match=r"\[PREFIX\] and \[SUFFIX\]") as refused:
        encoder.completion(CompletionRequest("a", SamplingParams(), suffix="b"))
    assert refused.value.field == "suffix"
