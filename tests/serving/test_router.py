"""Past one machine: two servers behind vllm-router."""

import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from mbuild_runtime import SamplingParams
from support.servers import free_ports, get, running, serving
from support.tools import QUESTION, WEATHER, assert_valid

AIPERF = Path(__file__).parents[2] / "build/aiperf/bin/aiperf"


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


@pytest.mark.skipif(not AIPERF.exists(), reason="`make test` installs aiperf")
def test_aiperf_completes_a_run(cluster, tmp_path):
    flags = "--model mini --endpoint-type chat --streaming --concurrency 4 --request-count 12"
    flags += " --isl 40 --osl 16 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --ui-type none"
    flags += " --no-gpu-telemetry --no-server-metrics"
    command = [AIPERF, "profile", "--url", cluster[0], "--artifact-dir", tmp_path, *flags.split()]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert (report["request_count"]["avg"], report["error_summary"]) == (12, [])
