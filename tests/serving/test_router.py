import sys
from pathlib import Path

import openai

from mbuild_runtime import SamplingParams
from support.servers import free_ports, get, running, serving
from support.tools import QUESTION, WEATHER, assert_valid


def test_two_servers_answer_behind_vllm_router(folder, engine):
    port, metrics = free_ports(2)
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", 1]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics]
    ask = {"model": "mini", "temperature": 0, "max_tokens": 200}
    with (
        serving(folder) as first,
        serving(folder) as second,
        running(*command, "--worker-urls", first.url, second.url) as router,
    ):
        router.wait_for(lambda: get(f"http://127.0.0.1:{port}/health"))
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
        params = SamplingParams(temperature=0, max_tokens=200)
        chunks = client.chat.completions.create(**ask, messages=QUESTION, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == engine.chat(QUESTION, params).text
        [choice] = client.completions.create(**ask, prompt="Once").choices
        assert choice.text == engine.generate("Once", params)[0].text
        named = {"type": "function", "function": {"name": "get_weather"}}
        reply = client.chat.completions.create(
            **ask, messages=QUESTION, tools=[WEATHER], tool_choice=named
        )
        assert_valid("get_weather", reply.choices[0].message.tool_calls[0].function.arguments)
        assert all(server.metric("requests_finished_total") for server in (first, second))
