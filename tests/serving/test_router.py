"""Runs two servers behind vllm-router, as a deployment on several machines would."""

import json
import shlex
import sys
from pathlib import Path

import openai
import pytest
from huggingface_hub import snapshot_download

from mbuild.bench.results import Results, Row
from mbuild_runtime import SamplingParams
from support.cli import invoke
from support.real_models import COMMITS, SMOLLM_135M
from support.servers import free_ports, get, running, serving
from support.tools import QUESTION, WEATHER, assert_valid


def router(servers, port):
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", 1]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_ports(1)[0]]
    return [*map(str, command), "--worker-urls", *(server.url for server in servers)]


@pytest.fixture(scope="module")
def servers(folder):
    with serving(folder) as first, serving(folder) as second:
        yield first, second


@pytest.fixture
def url(servers):
    [port] = free_ports(1)
    with running(*router(servers, port)) as process:
        process.wait_for(lambda: get(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"


def test_both_servers_answer(url, servers, engine):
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


@pytest.mark.clients
def test_bench_loads_one_server_and_then_the_router(servers, folder, tmp_path):
    """aiperf checks every reply. The baseline is impossibly fast, so the run must fail."""
    workload = {"input_tokens": 20, "output_tokens": 8, "length_spread": 0.5}
    workload["requests_per_stream"] = 2
    tokenizer = snapshot_download(
        SMOLLM_135M, revision=COMMITS[SMOLLM_135M], allow_patterns="*.json"
    )
    bench = {"concurrency": 2, "tokenizer": tokenizer, **workload}
    content = {"model": "a/b", "targets": "cpu", "serve": {"prefix_cache": False, "threads": 1}}
    content["bench"] = bench | {"peers": {"other": shlex.join(router(servers, "{port}"))}}
    (recipe := tmp_path / "r.yaml").write_text(json.dumps(content))
    Results(workload, [Row("mbuild", 2, 1e12, 10, 20, 5, 20)]).write(tmp_path)
    flags = ["--engine", folder, "-o", tmp_path / "out", "--baseline", tmp_path / "results.json"]
    run = invoke("bench", recipe, *flags)
    assert run.exit_code == 1
    assert "tokens/s at concurrency 2 went from" in run.stderr
    assert [line.split()[:2] for line in run.stdout.splitlines()[1:]] == [
        ["mbuild", "2"],
        ["other", "2"],
    ]
    assert (tmp_path / "out/results.png").read_bytes().startswith(b"\x89PNG")
    for row in Results.read(tmp_path / "out/results.json").rows:
        assert 0 < row.first_token_median_ms <= row.first_token_p95_ms <= row.first_token_p99_ms

    def prompts(server):
        sent = json.loads((tmp_path / "out/logs" / server / "2/inputs.json").read_text())
        return [entry["payloads"] for entry in sent["data"]]

    assert prompts("mbuild") == prompts("other")
    lengths = {payload["max_tokens"] for [payload] in prompts("mbuild")}
    assert 4 <= min(lengths) < max(lengths) <= 12
