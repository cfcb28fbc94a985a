"""Past one machine: two servers behind vllm-router."""

import sys
from pathlib import Path

import openai
import pytest

from mbuild.bench.sweep import sweep
from mbuild.recipe import Bench
from mbuild_runtime import SamplingParams
from support.servers import free_ports, get, running, serving
from support.tools import QUESTION, WEATHER, assert_valid


@pytest.fixture(scope="module")
def cluster(folder):
    port, metrics = free_ports(2)
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", 1]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics]
    with (
        serving(folder) as first,
        serving(folder) as second,
        running(*command, "--worker-urls", first.url, second.url) as router,
    ):
        router.wait_for(lambda: get(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}", [first, second]


def test_both_servers_answer(cluster, engine):
    url, servers = cluster
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    params = SamplingParams(temperature=0, max_tokens=200)
    ask = {"model": "mini", "temperature": 0, "max_tokens": 200}
    chunks = client.chat.completions.create(**ask, messages=QUESTION, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == engine.chat(QUESTION, params).text
    [choice] = client.completions.create(**ask, prompt="Once").choices
    assert choice.text == engine.generate("Once", params)[0].text

    ask |= {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    [call] = client.chat.completions.create(**ask, messages=QUESTION).choices[0].message.tool_calls
    assert_valid(call.function.name, call.function.arguments)
    assert all(server.metric("requests_finished_total") for server in servers)


def test_aiperf_completes_a_run(cluster, tmp_path):
    tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct"
    bench = Bench(concurrency=(4,), input_tokens=40, output_tokens=16, tokenizer=tokenizer)
    [row] = sweep("the router", cluster[0], "mini", bench, tmp_path)  # it checks every reply
    assert row.tokens_per_second > 0
