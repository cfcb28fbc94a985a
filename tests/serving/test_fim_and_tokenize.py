"""Tests /v1/fim/completions, `suffix`, /tokenize and /detokenize against a real server."""

import pytest
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistralai.client import Mistral

from mbuild_runtime import SamplingParams
from support.prompts import reference_prompt
from support.servers import ask, serving
from support.tools import QUESTION, WEATHER

CONTEXT = 512
PREFIX, SUFFIX = "def add(a, b):  # [SUFFIX]\n", "\n    return total  # é </s>"


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-model-len", CONTEXT) as running:
        yield running


@pytest.fixture(scope="module")
def reference(folder):
    return MistralTokenizer.from_file(folder.parent / "checkpoint/tekken.json")


@pytest.mark.parametrize("suffix", [SUFFIX, None])
def test_mistrals_sdk_fills_in_the_middle(server, engine, reference, suffix):
    ids = reference.encode_fim(FIMRequest(prompt=PREFIX, suffix=suffix)).tokens
    [expected] = engine.generate([ids], SamplingParams(max_tokens=20, seed=7))
    client = Mistral(api_key="unused", server_url=server.url)
    request = {"model": "mini", "prompt": PREFIX, "suffix": suffix}
    request |= {"max_tokens": 20, "random_seed": 7}
    reply = client.fim.complete(**request)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (reply.object, reply.usage.prompt_tokens) == ("chat.completion", len(ids))
    chunks = [event.data for event in client.fim.stream(**request)]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert chunks[-1].usage.completion_tokens == len(expected.token_ids)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/fim/completions"])
def test_a_suffix_gives_the_ids_of_mistral_common(server, reference, path):
    body = {"prompt": PREFIX, "suffix": SUFFIX, "max_tokens": 1, "return_token_ids": True}
    ids = reference.encode_fim(FIMRequest(prompt=PREFIX, suffix=SUFFIX)).tokens
    assert ask(server, path, body)[1]["prompt_token_ids"] == ids


@pytest.mark.parametrize(
    "text", ["Où est 🦉?", "past the context " * CONTEXT], ids=["short", "long"]
)
def test_tokenize_and_detokenize_agree_with_mistral_common(server, reference, text):
    theirs = reference.instruct_tokenizer.tokenizer
    ids = theirs.encode(text, bos=True, eos=False)
    expected = {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": None}
    assert ask(server, "/tokenize", {"model": "mini", "prompt": text}) == (200, expected)
    body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
    assert ask(server, "/tokenize", body)[1]["token_strs"] == list(map(theirs.id_to_piece, ids[1:]))
    assert ask(server, "/detokenize", {"tokens": ids}) == (200, {"prompt": f"<s>{text}"})


def test_tokenize_takes_messages_and_tools(server, reference):
    _, reply = ask(server, "/tokenize", {"messages": QUESTION, "tools": [WEATHER]})
    assert reply["tokens"] == reference_prompt(reference, QUESTION, [WEATHER])


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/fim/completions", {}, "prompt"),
        ("/v1/fim/completions", {"prompt": "a", "suffix": "\ud800"}, "suffix"),
        ("/v1/fim/completions", {"prompt": "a", "suffix": "a b " * CONTEXT}, "prompt"),
        ("/v1/completions", {"prompt": [1, 1100], "suffix": "a"}, "suffix"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": QUESTION}, "prompt"),
        ("/tokenize", {"prompt": "a", "tools": [WEATHER]}, "tools"),
        ("/tokenize", {"messages": [5]}, "messages"),
        ("/detokenize", {"tokens": [2048]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens"),
        ("/detokenize", {"tokens": [1] * (2**20 + 1)}, "tokens"),
    ],
)
def test_bad_input_gets_a_400_that_names_its_field(server, path, body, field):
    status, reply = ask(server, path, body)
    assert (status, reply["error"]["param"]) == (400, field)
