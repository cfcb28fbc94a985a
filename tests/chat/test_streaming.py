"""Parses replies that mistral-common encoded, with their text split into tokens at random."""

import json
import random
from types import SimpleNamespace

import pytest
from mistral_common.protocol.instruct.messages import AssistantMessage

from mbuild_runtime import SamplingParams
from mbuild_runtime.chat.output_parser import OutputFormat
from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.request_state import RequestState
from mbuild_runtime.tokenizer.tekken import TekkenTokenizer
from support.tekken import END_THINK, EOS, THINK
from support.tools import call

PIECES = ["a", " the", "🦉", "é", '"', "\\", "{", "}", "[ARGS]", '"arguments":', "\n", "ST", "OP"]


@pytest.fixture(scope="module")
def tokenizer(tekken_engine, version):
    return TekkenTokenizer(tekken_engine(version) / "tokenizer/tekken.json")


def read(tokenizer, tokens, **params):
    output_format = OutputFormat(
        tokenizer.call_format, {"fs_read": "fs.read", "f": "f"}, thinking=False
    )
    job = Job(
        [1], SamplingParams(**params), len(tokens), frozenset([EOS]), output_format=output_format
    )
    request, deltas = RequestState(job, tokenizer, None), []
    for token in tokens:
        deltas.append(request.advance(SimpleNamespace(token=token)))
        if deltas[-1].result:
            return deltas, deltas[-1].result


def resplit(tokenizer, tokens, generator):
    """Splits about half of the text tokens into single-byte tokens."""
    return [
        piece
        for token in tokens
        for piece in (
            [1000 + byte for byte in tokenizer.token_bytes(token)]
            if token >= 1000 and generator.random() < 0.5
            else [token]
        )
    ]


@pytest.mark.parametrize("seed", range(4))
def test_the_stream_equals_the_whole_reply(tokenizer, reference, version, seed):
    generator = random.Random(seed)

    def words():
        return "".join(generator.choices(PIECES, k=generator.randrange(8)))

    for _ in range(50):
        text, thought = words(), words() if version in ("v13", "v15") else ""
        names = generator.choices(["fs_read", "f"], k=generator.randrange(4))
        arguments = [{words(): {"name": words(), "arguments": [words()]}} for _ in names]
        calls = [call("abcdefghi", n, json.dumps(a)) for n, a in zip(names, arguments, strict=True)]
        tokens = [THINK, *tokenizer.encode_literal(thought), END_THINK] if thought else []
        tokens += tokenizer.encode_literal(text)
        instruct = reference.instruct_tokenizer
        turn = AssistantMessage(tool_calls=calls)
        tokens += instruct.encode_assistant_message(turn, False) if calls else [EOS]

        deltas, whole = read(tokenizer, resplit(tokenizer, tokens, generator))
        assert "".join(d.text for d in deltas) == whole.text == text
        assert "".join(d.reasoning_content for d in deltas) == whole.reasoning_content == thought
        assert [c.name for c in whole.tool_calls] == [n.replace("_", ".") for n in names]
        assert [json.loads(c.arguments) for c in whole.tool_calls] == arguments
        pieces = [piece for delta in deltas for piece in delta.tool_calls]
        for index, each in enumerate(whole.tool_calls):
            own = [(p.id, p.name, p.arguments) for p in pieces if p.index == index]
            assert ["".join(c) for c in zip(*own, strict=True)] == [
                each.id,
                each.name,
                each.arguments,
            ]
        assert whole.finish_reason == "stop"


def test_no_character_is_split_and_no_stop_leaks(tokenizer):
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices(PIECES, k=12))
        stop = generator.choice(["STOP", "é🦉", "🦉", "a the"])
        tokens = resplit(tokenizer, [*tokenizer.encode_literal(text), EOS], generator)
        deltas, whole = read(tokenizer, tokens, stop=stop)
        assert "".join(d.text for d in deltas) == whole.text == text.partition(stop)[0]
