"""Tests the fields of SamplingParams that ban tokens, shape the text and truncate the prompt."""

import copy
import json
import pickle
import random
import shutil
from dataclasses import asdict, replace

import pytest
import torch
from transformers import LogitsProcessorList, MinNewTokensLengthLogitsProcessor
from transformers import NoBadWordsLogitsProcessor as NoBadWords

from mbuild_runtime import Engine, InputError, SamplingParams
from mbuild_runtime.chat.detokenizer import Detokenizer
from mbuild_runtime.protocol.logprob_table import LogprobTable
from support.cli import compile_engine
from support.images import asking, picture
from support.tekken import END_THINK, EOS, TEKKEN_VOCABULARY, TOOL_CALLS, byte_token
from support.tools import QUESTION, TOOLS, assert_valid

INST = 3
X, Y = byte_token("x"), byte_token("y")


@pytest.fixture(scope="module")
def engine(tekken_engine):
    with Engine(tekken_engine("v13"), threads=1, max_model_len=2048) as opened:
        yield opened


def greedy(engine, prompt="Once", **fields):
    return engine.generate(prompt, SamplingParams(**{"temperature": 0, "max_tokens": 8} | fields))[
        0
    ]


def test_bans_choose_the_tokens_that_transformers_processors_do(engine):
    letters = "QZXJ"  # the miniature's vocabulary merges no two of these
    ids = [byte_token(letter) for letter in letters]
    generator, changed = random.Random(0), 0
    for _ in range(10):
        words = ["".join(generator.choices(letters, k=generator.randint(2, 3))) for _ in range(5)]
        bias = {EOS: 100.0} | {token: generator.uniform(20, 24) for token in ids}
        fields = {"logit_bias": bias, "min_tokens": 12, "max_tokens": 20}
        result = greedy(engine, **fields, bad_words=words, logprobs=TEKKEN_VOCABULARY)
        processors = LogitsProcessorList(
            [
                NoBadWords([list(map(byte_token, word)) for word in words]),
                MinNewTokensLengthLogitsProcessor(1, 12, EOS),
            ]
        )
        for position, row in enumerate(result.logprobs):
            scores = torch.tensor([[row[t] + bias.get(t, 0) for t in range(TEKKEN_VOCABULARY)]])
            history = torch.tensor([[1, *result.token_ids[:position]]])
            assert result.token_ids[position] == processors(history, scores).argmax()
        assert (len(result.token_ids), result.finish_reason) == (13, "stop")
        changed += result.token_ids != greedy(engine, **fields).token_ids
    assert changed > 3


def test_a_bad_word_is_banned_with_and_without_a_space(engine):
    [_, bare], [_, spaced] = (greedy(engine, text).prompt_token_ids for text in ("in", " in"))
    bias = {bare: 200, spaced: 150, X: 100}
    assert greedy(engine, logit_bias=bias).text == "in" * 8
    for word in ("in", " in"):
        assert greedy(engine, logit_bias=bias, bad_words=[word]).text == "x" * 8


def test_speculation_obeys_the_bans(engine, tekken_engine):
    params = SamplingParams(seed=1, max_tokens=60, min_tokens=50, bad_words=["QQQ", "ZQZ"])
    params = replace(params, allowed_token_ids=[byte_token("Q"), byte_token("Z"), EOS])
    with Engine(tekken_engine("v13"), threads=1, speculate="ngram") as speculating:
        [drafted] = speculating.generate("QZZQQZ" * 5, params)
    assert drafted.drafted_tokens > 0
    assert drafted.token_ids == engine.generate("QZZQQZ" * 5, params)[0].token_ids
    assert set(drafted.text) == {"Q", "Z"}
    assert len(drafted.text) >= 50
    assert "QQQ" not in drafted.text
    assert "ZQZ" not in drafted.text


def test_min_tokens_delays_every_kind_of_stop(engine):
    bias = {X: 100, Y: 90}
    by_token = greedy(engine, logit_bias=bias, stop_token_ids=[X], min_tokens=3)
    assert (by_token.text, by_token.stop_reason) == ("yyy", X)
    by_text = greedy(engine, logit_bias=bias, stop="xx", min_tokens=4)
    assert (by_text.text, len(by_text.token_ids), by_text.stop_reason) == ("xxx", 5, "xx")
    assert greedy(engine, logit_bias=bias, stop="xx", min_tokens=8).finish_reason == "length"


def test_a_grammar_wins_only_where_a_ban_would_leave_no_token(engine):
    assert greedy(engine, choice=["Q"], min_tokens=5, bad_words=["Q"]).text == "Q"
    assert greedy(engine, regex="Q+", min_tokens=5, logit_bias={EOS: 100}).text == "Q" * 5
    for banned, left in ("QZ", "ZQ"):
        assert greedy(engine, choice=["Q", "Z"], bad_words=[banned]).text == left


def test_the_text_can_keep_its_stop_and_its_control_tokens(engine):
    keep = {"include_stop_str_in_output": True}
    assert greedy(engine, logit_bias={X: 100}, stop="xxx", **keep).text == "xxx"
    assert greedy(engine, logit_bias={X: 100}, stop_token_ids=[X], **keep).text == "x"
    assert greedy(engine, logit_bias={INST: 100}).text == ""
    shown = {"skip_special_tokens": False}
    assert greedy(engine, logit_bias={INST: 100}, max_tokens=2, **shown).text == "[INST][INST]"
    assert greedy(engine, logit_bias={INST: 100}, stop="][", **shown).text == "[INST"
    assert greedy(engine, logit_bias={EOS: 100}, **shown).text == ""
    ended = greedy(engine, logit_bias={EOS: 100}, **shown, **keep)
    assert (ended.text, ended.stop_reason) == ("</s>", None)


def test_the_markers_of_a_call_are_never_text(engine):
    params = SamplingParams(seed=1, temperature=3, skip_special_tokens=False)
    reply = engine.chat(QUESTION, params, tools=TOOLS, tool_choice="required")
    assert (reply.text, reply.token_ids[0]) == ("", TOOL_CALLS)
    assert_valid(reply.tool_calls[0].name, reply.tool_calls[0].arguments)


def test_the_stop_string_that_ends_first_wins():
    detokenizer = Detokenizer(["abcd", "bc"])
    assert (detokenizer.add(b"_abcd", last=False), detokenizer.stop) == ("_a", "bc")


@pytest.mark.parametrize("budget", [0, 3])
def test_thinking_ends_at_its_budget(engine, budget):
    thought = {"type": "thinking", "thinking": "Hm", "closed": False}
    messages = [*QUESTION, {"role": "assistant", "content": [thought], "prefix": True}]
    params = SamplingParams(max_tokens=8, logit_bias={X: 100}, thinking_token_budget=budget)
    reply = engine.chat(messages, params)
    assert reply.token_ids == [X] * budget + [END_THINK] + [X] * (7 - budget)
    assert (reply.reasoning_content, reply.text) == ("x" * budget, "x" * (7 - budget))


def test_truncation_keeps_one_end_of_the_prompt(engine):
    ids = list(range(1000, 2000)) * 3
    kept = greedy(engine, ids, truncate_prompt_tokens=5)
    assert (kept.prompt_token_ids, kept.token_ids) == (ids[-5:], greedy(engine, ids[-5:]).token_ids)
    right = greedy(engine, ids, truncate_prompt_tokens=5, truncation_side="right")
    assert right.prompt_token_ids == ids[:5]
    assert greedy(engine, ids, truncate_prompt_tokens=-1).prompt_token_ids == ids[-2047:]
    assert greedy(engine, ids[:3], truncate_prompt_tokens=9).prompt_token_ids == ids[:3]
    whole, cut = (
        engine.chat(QUESTION, SamplingParams(max_tokens=1, truncate_prompt_tokens=count))
        for count in (None, 3)
    )
    assert cut.prompt_token_ids == whole.prompt_token_ids[-3:]


def test_truncation_keeps_or_drops_an_image_whole(vision_model):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    with Engine(vision_model("small-3.1").engine, threads=1) as engine:

        def reply(count, seed):
            cut = replace(params, truncate_prompt_tokens=count)
            return engine.chat(asking(picture(70, 30).rotate(seed), "What?"), cut)

        length = len(reply(None, 0).prompt_token_ids)
        assert reply(length - 2, 0).logprobs != reply(length - 2, 180).logprobs
        assert reply(2, 0).logprobs == reply(2, 180).logprobs
        with pytest.raises(InputError, match="cut through the image"):
            reply(length - 4, 0)


def test_a_checkpoints_defaults_fill_only_what_a_request_leaves_out(
    engine, tekken_engine, tmp_path
):
    checkpoint = shutil.copytree(tekken_engine("v13").parent / "checkpoint", tmp_path / "model")
    defaults = {"temperature": 0.15, "top_k": 40, "repetition_penalty": 1.5}
    (checkpoint / "generation_config.json").write_text(json.dumps(defaults))
    unset = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
    assert (unset.temperature, unset.top_k) == (1.0, 0)
    assert json.loads(json.dumps(asdict(unset)))["temperature"] == 1.0

    def tokens(engine, params):
        return engine.generate("Once", params)[0].token_ids

    with Engine(compile_engine(checkpoint, tmp_path / "engine"), threads=1) as tuned:
        expected = tokens(engine, replace(unset, **defaults))
        for same in (
            unset,
            replace(unset),
            copy.deepcopy(unset),
            pickle.loads(pickle.dumps(unset)),
        ):
            assert tokens(tuned, same) == expected
        neutral = replace(unset, temperature=1.0, top_k=0, repetition_penalty=1.0)
        assert tokens(tuned, neutral) == tokens(engine, unset) != expected


def test_a_compact_table_reads_like_the_list_of_its_rows():
    rows, table = [{5: -0.1, 2: -2.5}, {}, {7: float("-inf")}], LogprobTable()
    for row in rows:
        table.append(row)
    assert [list(row.items()) for row in table] == [list(row.items()) for row in rows]
    assert (table[-1], table[1:]) == (rows[-1], rows[1:])
