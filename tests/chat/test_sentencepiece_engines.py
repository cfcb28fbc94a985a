"""Runs miniatures of the models that have SentencePiece tokenizers, with the real tokenizers."""

import asyncio

import numpy as np
import pytest
import torch
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mbuild_runtime import Engine, SamplingParams
from support.cli import compile_engine, invoke, mbuild
from support.images import IMAGE_GAP, asking, picture
from support.layouts import save_hugging_face, save_native
from support.miniature import Miniature
from support.parity import GREEDY, assert_agrees
from support.prompts import reference_prompt, write_sentencepiece
from support.tools import QUESTION, TOOLS, assert_valid, assistant, call, result, user

ONE_TOKEN = SamplingParams(max_tokens=1)


def build(folder, family, version, save, vocabulary=32768):
    miniature = Miniature(family, vocab_size=vocabulary, num_hidden_layers=2)
    file = write_sentencepiece(save(miniature, folder / "checkpoint"), version)
    return miniature, compile_engine(file.parent, folder / "mini"), MistralTokenizer.from_file(file)


@pytest.fixture(scope="module")
def mistral_7b(tmp_path_factory):
    return build(tmp_path_factory.mktemp("7b"), "mistral-7b-v0.3", "v3", save_native)


@pytest.fixture(scope="module")
def engine(mistral_7b):
    with Engine(mistral_7b[1]) as opened:
        yield opened


@pytest.fixture(scope="module")
def reference(mistral_7b):
    return mistral_7b[2]


def test_two_user_turns_and_a_tool_give_the_prompt_of_mistral_common(engine, reference):
    messages = [user("a"), user("b"), assistant(None, call("aaaaaaaa1")), result("aaaaaaaa1")]
    prompt = engine.chat(messages, ONE_TOKEN, tools=TOOLS[:2]).prompt_token_ids
    assert prompt == reference_prompt(reference, messages, TOOLS[:2])


def test_calls_are_valid(engine, reference):
    vocabulary = reference.instruct_tokenizer.tokenizer
    opening = [vocabulary.get_special_token(piece) for piece in ("[TOOL_CALLS]", "▁[")]

    async def read(seed):
        params = SamplingParams(seed=seed, temperature=3, logit_bias={opening[1]: 12})
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        return [delta async for delta in engine.stream_chat(QUESTION, params, **options)][-1].result

    async def read_all():
        return await asyncio.gather(*map(read, range(12)))

    replies = asyncio.run(read_all())
    for reply in replies:
        [made] = reply.tool_calls
        assert_valid(made.name, made.arguments)
        assert (reply.finish_reason, reply.token_ids[0], reply.text) == ("stop", opening[0], "")
    assert opening in [reply.token_ids[:2] for reply in replies]


def test_only_a_new_turn_of_free_text_loses_its_first_space(engine, reference):
    word = reference.instruct_tokenizer.tokenizer.get_special_token("▁word")
    params = SamplingParams(max_tokens=2, logit_bias={word: 100})
    reply = engine.chat(QUESTION, params)
    assert reply.text == reference.decode(reply.token_ids) == "word word"
    continued = engine.chat([*QUESTION, assistant("A")], params, continue_final_message=True)
    assert continued.text == engine.generate(["A"], params)[0].text == " word word"
    for choice in (" yes ▁", "no"):
        assert engine.chat(QUESTION, SamplingParams(choice=[choice])).text == choice


@pytest.mark.parametrize("prompt", [["-"], []])
def test_run_reads_standard_input_as_users_save_it(mistral_7b, prompt):
    command = "run", mistral_7b[1], *prompt, "--max-tokens", 6
    text = "Où est\nle café ?\n"
    clean = mbuild(*command, stdin=text.encode()).stdout
    assert clean != mbuild(*command, stdin=f"?{text}".encode()).stdout
    assert mbuild(*command, stdin=text.replace("\n", "\r\n").encode("utf-8-sig")).stdout == clean
    for data in (text.encode("utf-16"), "Hello".encode("utf-16-le"), text.encode("cp1252")):
        refused = invoke(*command, stdin=data)
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert "not UTF-8 text: convert it from UTF-16" in refused.stderr


def test_v1_chats_and_calls_tools(tmp_path):
    _, folder, reference = build(tmp_path, "mistral-7b-v0.1", "v1", save_hugging_face, 32000)
    with Engine(folder) as engine:
        reply = engine.chat([user("a"), user("b")], GREEDY)
        assert reply.prompt_token_ids == reference_prompt(reference, [user("a"), user("b")])
        assert reply.text == reference.decode(reply.token_ids)
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        reply = engine.chat(QUESTION, SamplingParams(seed=0, temperature=3), **options)
        [made] = reply.tool_calls
        assert_valid(made.name, made.arguments)
        assert (reply.finish_reason, reply.text) == ("stop", "")


def test_pixtral_large_sees_images(tmp_path):
    miniature, folder, reference = build(tmp_path, "pixtral-large", "v7m1", save_native)
    messages = asking("Compare", picture(70, 30), "with", picture(70, 30, seed=1))
    with Engine(folder) as engine:
        reply = engine.chat(messages, GREEDY)
        [raw] = engine.generate(["[INST][IMG]a[/INST]"], GREEDY)
    encoded = reference.encode_chat_completion(ChatCompletionRequest.from_openai(messages))
    assert reply.prompt_token_ids == encoded.tokens
    pixels = torch.from_numpy(np.stack(encoded.images)).float()
    images = {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[2:]] * 2)}
    # With no image, an [IMG] is an ordinary token.
    assert raw.prompt_token_ids[:3] == [1, 3, 10]
    assert_agrees(miniature.model, [reply, raw], IMAGE_GAP, [images, {}])
