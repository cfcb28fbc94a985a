"""Tests `Engine.tokenize`, and `Engine.chat` with a list of conversations."""

import pytest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mbuild_runtime import Engine, InputError, SamplingParams
from mbuild_runtime.errors import ContextError
from support.prompts import reference_prompt
from support.tools import QUESTION, WEATHER, assistant, user

CONTEXT = 256


@pytest.fixture(scope="module")
def engine(tekken_engine):
    with Engine(tekken_engine("v13"), max_model_len=CONTEXT) as opened:
        yield opened


@pytest.fixture(scope="module")
def reference(tekken_engine):
    return MistralTokenizer.from_file(tekken_engine("v13").parent / "checkpoint/tekken.json")


@pytest.mark.parametrize("text", ["Où est le café ?", "past the context " * CONTEXT])
def test_tokenize_gives_the_ids_of_mistral_common(engine, reference, text):
    ids = reference.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
    assert engine.tokenize(text) == ids
    assert engine.tokenize(text, add_special_tokens=False) == ids[1:]
    chat = [user(text)]
    assert engine.tokenize(chat, tools=[WEATHER]) == reference_prompt(reference, chat, [WEATHER])


def test_tokenize_takes_an_empty_text_and_refuses_what_it_cannot_use(engine):
    assert engine.tokenize("", add_special_tokens=False) == []
    with pytest.raises(InputError, match="tools applies to messages"):
        engine.tokenize("a", tools=[WEATHER])
    with pytest.raises(ContextError, match="the tokenizer takes at most 4,194,304"):
        engine.tokenize("a " * 2**21 + "a")


def test_a_list_of_conversations_gets_the_replies_that_each_would_alone(engine):
    chats = [QUESTION, [user("a"), assistant("b"), user("c")], (user("d"),)]
    each = [SamplingParams(seed=n, max_tokens=3 + n) for n in range(3)]
    for params, expanded in ((each, each), (each[0], [each[0]] * 3)):
        alone = [engine.chat(*pair).token_ids for pair in zip(chats, expanded, strict=True)]
        assert [reply.token_ids for reply in engine.chat(chats, params)] == alone
    assert len(engine.chat([QUESTION], each[0])) == 1


def test_an_invalid_conversation_is_named(engine):
    with pytest.raises(ContextError, match="conversation 1: the prompt is too long"):
        engine.chat([QUESTION, [user("a b " * CONTEXT)]])
    with pytest.raises(InputError, match="2 conversations, but 1 SamplingParams"):
        engine.chat([QUESTION, QUESTION], [SamplingParams()])
