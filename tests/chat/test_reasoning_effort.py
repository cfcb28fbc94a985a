"""`reasoning_effort` reaches a Tekken v15 prompt as mistral-common writes it, from every client."""

import json
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

from mbuild_runtime import Engine, InputError, SamplingParams
from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.protocol.prompt_options import EFFORTS, PromptOptions
from mbuild_runtime.tokenizer.reasoning_effort import with_models_effort
from mbuild_runtime.triton.inference import Inference
from support.cli import mbuild, refusal
from support.prompts import compiled_tokenizer, prompt_of, reference_prompt, spelled
from support.servers import ask, serving
from support.tekken import EFFORT, THINK, byte_token, write_tekken
from support.tools import QUESTION, WEATHER, assistant, record, user

RUNS_AS = {None: None, "none": "none", "minimal": "none", "low": "high", "max": "high"}
TURNS = [{"role": "system", "content": "Be brief."}, user("a"), assistant("b"), user("c")]


@pytest.fixture(scope="module")
def folder(tekken_engine):
    return tekken_engine("v15")


@pytest.fixture(scope="module")
def expected(folder):
    reference = MistralTokenizer.from_file(folder.parent / "checkpoint/tekken.json")
    return partial(reference_prompt, reference)


@pytest.fixture
def warnings(monkeypatch):
    """Collects the warnings about efforts, which a process would log only once."""
    found = []
    for module in (
        "tokenizer.reasoning_effort",
        "tokenizer.mistral_prompt",
        "engine.input_processor",
    ):
        monkeypatch.setattr(f"mbuild_runtime.{module}.warn_once", found.append)
    return found


def fitted(tokenizer, messages, effort, **options):
    asked = PromptOptions(chat_template_kwargs={"reasoning_effort": effort} if effort else {})
    variables = with_models_effort(asked, tokenizer.reasoning_efforts).chat_template_kwargs
    return prompt_of(tokenizer, messages, chat_template_kwargs=variables, **options)


def test_pythons_chat(folder, expected, warnings):
    one = SamplingParams(max_tokens=1)
    with Engine(folder, threads=1) as engine:
        for sent, effort in RUNS_AS.items():
            ids = expected(TURNS, [WEATHER], reasoning_effort=effort)
            assert (
                engine.chat(TURNS, one, tools=[WEATHER], reasoning_effort=sent).prompt_token_ids
                == ids
            )
            variables = {"reasoning_effort": sent}
            assert engine.tokenize(TURNS, tools=[WEATHER], chat_template_kwargs=variables) == ids
        assert {text.split()[1] for text in warnings} == {"minimal", "low", "max"}
        assert expected(TURNS, reasoning_effort="high") != expected(TURNS)
        alone = engine.tokenize(TURNS[:1], reasoning_effort="high")
        assert alone == expected([TURNS[0], user("")], reasoning_effort="high")
        with pytest.raises(InputError, match="one of none, minimal") as refused:
            engine.chat(TURNS, one, reasoning_effort="hihg")
        assert refused.value.field == "reasoning_effort"

        reply = engine.chat(TURNS, SamplingParams(choice=["yes"]), reasoning_effort="high")
        assert reply.text == "yes"
        assert "have no thinking" in warnings[-1]


@pytest.mark.parametrize("version", ["v13", "v15"])
def test_only_none_keeps_a_model_from_thinking(version, tekken_engine, warnings):
    bias = {THINK: 100, byte_token("x"): 80}
    params = SamplingParams(max_tokens=60, temperature=0, logit_bias=bias, frequency_penalty=2)
    with Engine(tekken_engine(version), threads=1) as engine:
        none = engine.chat(QUESTION, params, reasoning_effort="none")
        assert not warnings
        high = engine.chat(QUESTION, params, reasoning_effort="high")
    assert (bool(none.reasoning_content), bool(high.reasoning_content)) == (False, True)
    is_older = version == "v13"
    assert (none.prompt_token_ids == high.prompt_token_ids) == is_older
    assert ["has no effect" in text for text in warnings] == [True] * is_older


def test_the_http_routes(folder, expected):
    with serving(folder) as server:

        def answer(path, **body):
            status, reply = ask(server, path, {"model": "mini"} | body)
            assert status == 200, reply
            return reply

        def greedy(effort):
            """Responses and Messages return no ids, so their text stands for the prompt."""
            ids = expected(QUESTION, reasoning_effort=effort)
            return answer("/v1/completions", prompt=ids, max_tokens=30, **plain)["choices"][0][
                "text"
            ]

        plain = {"temperature": 0, "allowed_token_ids": list(range(1097, 1123))}
        texts = {effort: greedy(effort) for effort in (None, "none", "high")}
        assert texts["none"] != texts["high"]
        chat = {"messages": QUESTION, "max_tokens": 30} | plain
        for sent, effort in RUNS_AS.items():
            ids = expected(QUESTION, reasoning_effort=effort)
            assert answer("/tokenize", messages=QUESTION, reasoning_effort=sent)["tokens"] == ids
            reply = answer(
                "/v1/chat/completions", **chat, reasoning_effort=sent, return_token_ids=True
            )
            assert reply["prompt_token_ids"] == ids
            body = {"input": QUESTION, "max_output_tokens": 30, "reasoning": {"effort": sent}}
            assert (
                answer("/v1/responses", **body, **plain)["output"][0]["content"][0]["text"]
                == texts[effort]
            )
        for thinking, sent, effort in [
            (None, None, None),
            (None, "medium", "high"),
            ({"type": "enabled", "budget_tokens": 1024}, None, "high"),
            ({"type": "adaptive"}, "minimal", "none"),
            ({"type": "disabled"}, "high", "none"),
        ]:
            reply = answer(
                "/v1/messages", **chat, thinking=thinking, output_config={"effort": sent}
            )
            assert reply["content"][0]["text"] == texts[effort]
        status, reply = ask(server, "/v1/chat/completions", chat | {"reasoning_effort": "hihg"})
        assert (status, reply["error"]["param"]) == (400, "reasoning_effort")


def test_the_triton_model(folder, expected):
    tensors = {"messages": np.array([json.dumps(QUESTION).encode()], object)}
    with closing(Runner(folder, threads=1)) as runner:
        [job] = Inference(tensors, {"reasoning_effort": "high"}, runner.input_processor).jobs
    assert job.prompt == expected(QUESTION, reasoning_effort="high")


def test_mbuild_run_keeps_thinking_out_of_its_output(folder, expected, monkeypatch):
    stream_chat, prompts = Engine.stream_chat, []
    bias = {THINK: 100, byte_token("x"): 80}
    thinks = SamplingParams(
        max_tokens=60, temperature=0, logit_bias=bias, frequency_penalty=2, thinking_token_budget=3
    )

    def thinking(engine, messages, _, **options):  # random weights think only when they are pushed
        prompts.append(engine.tokenize(messages, **options))
        return stream_chat(engine, messages, thinks, **options)

    monkeypatch.setattr(Engine, "stream_chat", thinking)
    said = mbuild("run", folder, "--reasoning-effort", "high", stdin="Weather?\nAnd?\n")
    assert said.stderr.startswith("xxx\n")
    parts = [
        {"type": "thinking", "thinking": "xxx"},
        {"type": "text", "text": said.stdout.split()[0]},
    ]
    chats = QUESTION, [*QUESTION, assistant(parts), user("And?")]
    assert prompts == [expected(chat, reasoning_effort="high") for chat in chats]
    assert "--raw" in refusal("run", folder, "a", "--raw", "--reasoning-effort", "high")


def test_an_effort_runs_as_the_nearest_that_is_listed_and_a_schema_is_stated(tmp_path):
    effort = EFFORT | {"values": ["low", "high"], "default": "high"}
    settings = {"reasoning_effort": effort, "json_schema": {"type": "json_schema"}}
    reference = MistralTokenizer.from_file(write_tekken(tmp_path, "v15", **settings))
    tokenizer, theirs = compiled_tokenizer(tmp_path), partial(reference_prompt, reference, TURNS)
    for sent, nearest in zip(EFFORTS, ["low"] * 3 + ["high"] * 4, strict=True):
        assert fitted(tokenizer, TURNS, sent) == theirs(reasoning_effort=nearest)

    schema = record(z={"type": "integer"}, é={"type": "boolean"})
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    assert (ids := fitted(tokenizer, TURNS, None, json_schema=schema)) == theirs(
        response_format=form
    )
    assert json.dumps(schema, ensure_ascii=False) in spelled(tokenizer, ids)
    any_object = fitted(tokenizer, TURNS, None, json_schema={"type": "object"})
    assert any_object == theirs(response_format={"type": "json_object"})


def test_tokenizer_json_and_mistrals_template_give_the_same_prompts(tmp_path):
    effort = EFFORT | {"values": ["none", "medium", "high"], "default": "medium"}
    path = write_tekken(tmp_path, "v15", reasoning_effort=effort)
    reference = MistralTokenizer.from_file(path)
    (tmp_path / "tokenizer.json").write_text(
        convert_tekken_tokenizer(str(path)).backend_tokenizer.to_str()
    )
    path.unlink()
    (template := tmp_path / "chat_template.jinja").write_text(
        generate_chat_template(
            spm=False,
            tokenizer_version=TokenizerVersion.v15,
            image_support=False,
            audio_support=False,
            thinking_support=True,
            default_system_prompt=None,
            plain_thinking_support=False,
            use_special_token_variables=False,
            model_settings_fields=None,
            reasoning_effort_values=tuple(effort["values"]),
            reasoning_effort_default="medium",
        )
    )
    for tokenizer in (compiled_tokenizer(tmp_path), compiled_tokenizer(tmp_path, template)):
        for sent, runs_as in (RUNS_AS | {"low": "medium"}).items():
            ids = reference_prompt(reference, TURNS, reasoning_effort=runs_as)
            assert fitted(tokenizer, TURNS, sent) == ids
