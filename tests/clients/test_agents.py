"""Agent frameworks, at their defaults, run whole turns on SmolLM2-1.7B's real weights."""

import asyncio
import json
from pathlib import Path

import agents
import pydantic
import pydantic_ai
import pytest
from huggingface_hub import snapshot_download

from support.cli import compile_engine
from support.real_models import COMMITS, SMOLLM_1_7B
from support.servers import serving

pytestmark = pytest.mark.clients

QUESTION = "What is the weather in Oslo?"


class Weather(pydantic.BaseModel):
    city: str
    celsius: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The clients send no temperature, so the checkpoint's is set to 0 to make the turns repeat."""
    checkpoint = tmp_path_factory.mktemp("checkpoint")
    for file in Path(
        snapshot_download(
            SMOLLM_1_7B, revision=COMMITS[SMOLLM_1_7B], allow_patterns=["*.json", "*.safetensors"]
        )
    ).iterdir():
        if file.name == "generation_config.json":
            config = json.loads(file.read_text()) | {"temperature": 0}
            (checkpoint / file.name).write_text(json.dumps(config))
        else:
            (checkpoint / file.name).symlink_to(file)
    with serving(compile_engine(checkpoint, tmp_path_factory.mktemp("engine"))) as started:
        yield started


@pytest.fixture(scope="module")
def run():
    """The Agents SDK keeps one HTTP client for the process, so every turn needs the same loop."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    agents.set_tracing_disabled(True)  # it would send traces to OpenAI
    for vendor, path in (("OPENAI", "/v1"), ("ANTHROPIC", "")):
        monkeypatch.setenv(f"{vendor}_BASE_URL", server.url + path)
        monkeypatch.setenv(f"{vendor}_API_KEY", "unused")


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """Returns the current weather in a city."""
        get_weather.cities.append(city)
        return f"It is 17 degrees Celsius in {city}."

    get_weather.cities = []
    return get_weather


def assert_answered(output, output_type, get_weather):
    assert get_weather.cities == ["Oslo"]
    assert "17" in output if output_type is str else output == Weather(city="Oslo", celsius=17)


@pytest.mark.parametrize("output_type", [str, Weather])
def test_openai_agents(run, get_weather, output_type):
    tools = [agents.function_tool(get_weather)]
    agent = agents.Agent(name="Assistant", tools=tools, output_type=output_type)

    async def run_whole_and_streamed():
        whole = await agents.Runner.run(agent, QUESTION)
        assert_answered(whole.final_output, output_type, get_weather)
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        assert "tool_output" in [getattr(e, "name", "") async for e in streamed.stream_events()]
        assert streamed.final_output == whole.final_output

    run(run_whole_and_streamed())


@pytest.mark.parametrize("output_type", [str, Weather])
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(run, get_weather, provider, output_type):
    agent = pydantic_ai.Agent(f"{provider}:smollm", tools=[get_weather], output_type=output_type)

    async def run_whole_and_streamed():
        whole = await agent.run(QUESTION)
        assert_answered(whole.output, output_type, get_weather)
        async with agent.run_stream(QUESTION) as streamed:
            assert await streamed.get_output() == whole.output

    run(run_whole_and_streamed())
