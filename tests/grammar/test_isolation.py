"""Whatever a grammar holds, it harms only its own request."""

import asyncio
import os
import re
import signal
from contextlib import closing
from pathlib import Path

import pytest

from mbuild_runtime import Engine, InputError, SamplingParams
from mbuild_runtime.grammar import pool
from support.grammars import (
    chained_objects,
    chained_rules,
    optional_booleans,
    without_repeated_keys,
)
from support.processes import children, private_bytes, workers
from support.servers import ask, eventually, send, serving
from support.tekken import byte_token
from support.tools import tool, user

CHAT = "/v1/chat/completions"
ENDLESS = "((a{1000}){1000}){1000}"


def chat(**fields):
    return {"messages": [user("a")], "max_tokens": 40, "seed": 0} | fields


@pytest.fixture(scope="module")
def server(tekken_engine):
    with serving(tekken_engine("v13")) as started:
        yield started
        assert not re.search("Traceback|backtrace|panicked", started.log.read_text())


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": chained_objects(1000)},
        {"tools": [tool("f", chained_objects(1000))], "tool_choice": "required"},
        {"guided_grammar": chained_rules(3000, '"a"')},
        {"guided_json": optional_booleans(520)},
        {"guided_regex": r"(\w+\s?){50,200}", "max_tokens": 300},
    ],
    ids=["references", "references in a tool", "rules", "optional keys", "ambiguous regex"],
)
def test_a_large_grammar_is_answered(server, fields):
    status, reply = ask(server, CHAT, chat(truncate_prompt_tokens=64, **fields))
    assert status == 200, reply


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("guided_grammar", chained_rules(17_000, ""), "too deeply nested"),
        ("guided_regex", ENDLESS, "5 s of processor time"),
        ("guided_grammar", 'start: "a" x\nx: x "b"', "no text completes its rule 'x'"),
        ("guided_grammar", 'start: "a" X\nX: /a/ & /b/', "no text can complete it"),
        ("guided_json", {"$ref": "#"}, "leads back to itself"),
    ],
    ids=["stack overflow", "endless", "endless rule", "empty terminal", "self reference"],
)
def test_a_hopeless_grammar_is_refused_before_any_token(server, field, value, message):
    status, reply = ask(server, CHAT, chat(stream=True) | {field: value})
    assert (status, reply["error"]["param"]) == (400, field)
    assert message in reply["error"]["message"]
    assert ask(server, CHAT, chat(guided_regex="[0-9]{3}"))[0] == 200


def test_compiling_stops_when_the_client_hangs_up(server):
    before = set(workers(server.process.pid))
    with closing(send(server, CHAT, chat(guided_regex="a?" * 50_000))):
        [worker] = eventually(lambda: set(workers(server.process.pid)) - before)
        os.kill(worker, signal.SIGSTOP)  # so that no limit of its own can end it
        assert ask(server, CHAT, chat(guided_regex="meanwhile"))[0] == 200
    eventually(lambda: worker not in workers(server.process.pid))


def test_the_cache_of_grammars_is_bounded_in_count_and_in_bytes(tekken_engine, monkeypatch):
    before = set(workers(os.getpid()))

    def cached_after(schemas):
        for schema in schemas:
            engine.generate("a", SamplingParams(json_schema=schema, max_tokens=1))
        # The fork server works in order, so it has done every kill before it forks this worker.
        with pytest.raises(InputError):
            engine.generate("a", SamplingParams(regex="("))
        return set(workers(os.getpid())) - before

    with Engine(tekken_engine("v13")) as engine:
        small = cached_after({"const": i} for i in range(pool.MAX_IDLE_WORKERS + 10))
        assert pool.MAX_IDLE_WORKERS - 1 <= len(small) <= pool.MAX_IDLE_WORKERS
        monkeypatch.setattr(pool, "MAX_IDLE_BYTES", 32 * 2**20)
        large = cached_after({"enum": [f"{i} {n} " * 20 for n in range(1500)]} for i in range(8))
        assert 0 < len(large) < 8
        assert sum(map(private_bytes, large)) < 2 * pool.MAX_IDLE_BYTES


def test_an_evicted_grammar_is_compiled_again_when_its_request_runs(engine, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_WORKERS", 2)
    texts = [f"text {i}" for i in range(8)]
    results = engine.generate(["a"] * 8, [SamplingParams(choice=[text]) for text in texts])
    assert [result.text for result in results] == texts


@pytest.mark.parametrize("speculate", ["off", "ngram"])
@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_a_stuck_worker_delays_and_ends_only_its_own_request(tekken_engine, speculate, fate):
    stuck = SamplingParams(regex="[ab]{60}", seed=0, logprobs=1)
    other = SamplingParams(regex="[0-9]{60}", seed=0, logprobs=1)

    async def result(engine, params):
        return [delta async for delta in engine.stream("a", params)][-1].result

    async def beside_a_stopped_worker(engine, worker):
        os.kill(worker, signal.SIGSTOP)
        waiting = asyncio.create_task(result(engine, stuck))
        passed = await result(engine, other)
        assert not waiting.done()
        os.kill(worker, fate)
        return [*await asyncio.gather(waiting, return_exceptions=True), passed]

    before = set(workers(os.getpid()))
    with Engine(tekken_engine("v13"), speculate=speculate) as engine:
        [alone] = engine.generate("a", stuck)
        [worker] = set(workers(os.getpid())) - before
        [other_alone] = engine.generate("a", other)
        late, passed = asyncio.run(beside_a_stopped_worker(engine, worker))
        assert (passed.token_ids, passed.logprobs) == (other_alone.token_ids, other_alone.logprobs)
        if fate == signal.SIGKILL:
            assert isinstance(late, InputError)
            [late] = engine.generate("a", stuck)
        assert (late.token_ids, late.logprobs) == (alone.token_ids, alone.logprobs)
        assert engine.stats().used_pages == 0
    assert set(workers(os.getpid())) <= before


def test_a_dead_fork_server_is_replaced(tekken_engine):
    before = set(children(os.getpid()))
    with Engine(tekken_engine("v13")) as engine:
        engine.generate("a", SamplingParams(regex="a"))
        [fork_server] = set(children(os.getpid())) - before
        os.kill(fork_server, signal.SIGKILL)
        os.waitid(os.P_PID, fork_server, os.WEXITED | os.WNOWAIT)
        assert engine.generate("a", SamplingParams(regex="b"))[0].text == "b"


def test_workers_end_with_a_server_that_is_killed(tekken_engine):
    with (
        serving(tekken_engine("v13")) as doomed,
        closing(send(doomed, CHAT, chat(guided_regex=ENDLESS))),
    ):
        [worker] = eventually(lambda: workers(doomed.process.pid))
        os.kill(worker, signal.SIGSTOP)
        doomed.process.kill()
        eventually(lambda: not Path(f"/proc/{worker}").exists())


def test_a_model_that_repeats_itself_writes_each_of_many_keys_once(engine):
    bias = {byte_token("}"): -20}
    params = SamplingParams(
        json_schema=optional_booleans(70), temperature=0, logit_bias=bias, max_tokens=120
    )
    [result] = engine.generate("a", params)
    members = result.text.rpartition(",")[0] + "}"
    assert len(without_repeated_keys(members)) > 8
