"""Compares prompts with tools against transformers, on the published templates that TRL ships."""

import json
from importlib.metadata import distribution

import pytest
from transformers import AutoTokenizer

from support.prompts import compiled_tokenizer, prompt_of, spelled
from support.tools import QUESTION, WEATHER, assistant, call, result, user

pytestmark = pytest.mark.clients

TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
SYSTEM = {"role": "system", "content": "Be brief."}


def conversation(arguments):
    calls = [call(letter * 9, arguments=arguments) for letter in "ab"]
    results = [result("a" * 9), result("b" * 9, "sleet")]
    return [SYSTEM, *QUESTION, assistant("Wait.", *calls), *results, assistant("Wet."), user("So?")]


def tokenizers(folder, template, added=()):
    reference = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    reference.add_tokens(list(added))
    source = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    reference.chat_template = source.read_text()
    reference.save_pretrained(folder)
    return compiled_tokenizer(folder), reference


@pytest.mark.parametrize("added", [[], TAGS], ids=["text", "added"])
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_instruct_2507"])
def test_a_declared_form_gets_the_prompt_of_transformers(tmp_path, template, added):
    tokenizer, reference = tokenizers(tmp_path, template, added)
    arguments = {"city": "Tromsø", "unit": "°C"}
    for length in (2, 5, 7):
        expected = reference.apply_chat_template(
            conversation(arguments)[:length], tools=[WEATHER], add_generation_prompt=True
        )
        sent = conversation(json.dumps(arguments))[:length]
        assert prompt_of(tokenizer, sent, [WEATHER]) == expected["input_ids"]


@pytest.mark.parametrize("template", ["gemma3", "llama3_1", "phi3", "qwen3_coder", "glm4moe"])
def test_another_template_shows_the_tools_calls_and_results(tmp_path, template):
    tokenizer, _ = tokenizers(tmp_path, template)
    text = spelled(tokenizer, prompt_of(tokenizer, conversation('{"city": "Oslo"}'), [WEATHER]))
    assert f"<tools>{json.dumps([WEATHER], ensure_ascii=False)}</tools>" in text
    assert text.count('{"name": "get_weather", "arguments": {"city": "Oslo"}}') == 2
    assert 'get_weather: "sleet"' in text
