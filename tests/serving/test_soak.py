"""Mixed traffic against a pool that is small enough to preempt. `make soak` runs it for long."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from mbuild_runtime.grammar import pool
from support import census, hostile_clients
from support.cli import compile_engine
from support.images import asking, picture
from support.processes import children, private_bytes, workers
from support.servers import ask, events, eventually, send, serving
from support.tools import TOOLS, WEATHER, user

CHAT = "/v1/chat/completions"
CLIENTS, ROUNDS = 12, 4
# Live objects are counted by class, which shows a leak in a short run. Caches may drift this much.
CACHE_DRIFT_OBJECTS, OPEN_REQUESTS = 5, 64
# Resident memory shows a leak in native code, in a long run. The allocator drifts by megabytes.
DRIFT_BYTES, BYTES_PER_REQUEST = 16 * 2**20, 256
# A forked worker also copies some of the fork server's pages.
GRAMMAR_BYTES = pool.MAX_IDLE_BYTES + (pool.MAX_IDLE_WORKERS + 1) * 8 * 2**20
HELD = [f"requests_{state}" for state in ("preparing", "waiting", "running", "paused")]
HELD += ["kv_pages_used", "request_bytes", "reply_bytes"]
BAD = [
    b'{"messages": ',
    {"messages": [user("a " * 3000)]},
    {"messages": asking(b"no image")},
    {"messages": [user("a")], "guided_regex": "("},
    {"messages": [user("a")], "temperature": -1},
]


def greedy_requests():
    generator, requests = random.Random(0), []
    kinds = [
        {"ignore_eos": True},
        {"guided_regex": "[a-z ]{40}"},
        {"guided_json": WEATHER["function"]["parameters"]},
        {"tools": TOOLS[:3], "tool_choice": "required"},
    ]
    for n in range(24):
        text = " ".join(generator.choices(["sun", "rain", "é", "42"], k=generator.randint(1, 40)))
        images = [picture(generator.randint(20, 150), 60, seed=n) for _ in range(n % 3)]
        body = {"messages": asking(*images, text), "max_tokens": generator.randint(20, 70)}
        requests.append(body | kinds[n % 4] | {"temperature": 0, "return_token_ids": True})
    return requests


def answer(server, body):
    status, reply = ask(server, CHAT, body)
    assert status == 200, reply
    return reply["choices"][0]["token_ids"]


def one_client(server, requests, solo, seed):
    generator = random.Random(seed)
    body, expected = generator.choice(list(zip(requests, solo, strict=True)))
    kinds = ["whole", "whole", "streamed", "streamed", "sampled", "gone", "bad", "hostile"]
    match generator.choice(kinds):
        case "hostile":
            [client] = generator.choices(*zip(*hostile_clients.WEIGHTS.items(), strict=True))
            client(server, generator)
        case "whole":
            assert answer(server, body) == expected
        case "streamed":
            with closing(send(server, CHAT, body | {"stream": True})) as connection:
                choices = [event["choices"][0] for event in events(connection)]
            assert [token for c in choices for token in c.get("token_ids") or []] == expected
        case "sampled":
            # Never seen before, so that each cache has to evict.
            fresh = asking(picture(90, 60, seed=seed), str(seed))
            change = {"messages": fresh, "guided_regex": f"{seed}[a-z]+", "temperature": 1, "n": 2}
            assert answer(server, {"max_tokens": 30, "return_token_ids": True} | change)
        case "gone":
            stream = generator.random() < 0.5
            with closing(send(server, CHAT, body | {"stream": stream})) as connection:
                if stream:
                    connection.getresponse().read(generator.randint(1, 500))
        case "bad":
            assert ask(server, CHAT, generator.choice(BAD))[0] == 400


def resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024


def grammar_bytes(server):
    pid = server.process.pid
    return sum(map(private_bytes, children(pid) + workers(pid)))


def fill_the_cache_of_grammars(server):
    for i in range(pool.MAX_IDLE_WORKERS + 1):
        answer(server, hostile_clients.chat(guided_choice=[f"{i}"], return_token_ids=True))


def census_with_open_requests(server):
    body = {"messages": [user("a")], "n": OPEN_REQUESTS, "max_tokens": 150, "ignore_eos": True}
    with closing(send(server, CHAT, body | {"stream": True})) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        server.wait_for(lambda: server.metric("requests_running"))
        return census.live_objects(server)


def test_soak(vision_model, tmp_path, pytestconfig):
    small, requests = vision_model("small-3.1"), greedy_requests()
    folder = compile_engine(small.checkpoint, tmp_path / "e", "--draft", small.checkpoint)
    with serving(folder, "--speculate", "off", "--no-prefix-cache") as server:
        solo = [answer(server, body) for body in requests]

    share, memory = pytestconfig.getoption("--soak") // ROUNDS, []
    alive, grammar_memory = [], []
    flags = "--kv-cache-bytes", "192KiB", "--image-cache-bytes", "32KiB", "--max-batch-tokens", 64
    with (
        serving(folder, *flags, command=census.COMMAND) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for first in range(0, ROUNDS * share, share):
            seeds = range(first, first + share)
            # Each hostile client runs at least once in a soak, however short that is.
            certain = [] if first else hostile_clients.WEIGHTS
            running = [clients.submit(client, server, random.Random(0)) for client in certain]
            running += [clients.submit(one_client, server, requests, solo, seed) for seed in seeds]
            for each in running:
                each.result()
            eventually(lambda: not any(map(server.metric, HELD)))
            eventually(lambda: len(workers(server.process.pid)) <= pool.MAX_IDLE_WORKERS)
            grammar_memory.append(grammar_bytes(server))
            fill_the_cache_of_grammars(server)  # so that each census finds the same
            memory.append(resident_bytes(server))
            alive.append(census.live_objects(server))
        busy = census_with_open_requests(server)
        counted = "preemptions", "accepted_tokens", "prefix_cache_hit_tokens", "encoded_images"
        counts = {name: server.metric(f"{name}_total") for name in counted}
        assert "Traceback" not in server.log.read_text()
    sizes = {"server MiB": memory, "grammars MiB": grammar_memory}
    print(json.dumps(counts | {k: [round(n / 2**20, 1) for n in v] for k, v in sizes.items()}))
    assert max(grammar_memory) < GRAMMAR_BYTES
    assert all(counts.values()), counts
    assert memory[-1] - memory[0] < DRIFT_BYTES + BYTES_PER_REQUEST * (ROUNDS - 1) * share
    growth = alive[-1] - alive[0]
    assert max(growth.values(), default=0) <= CACHE_DRIFT_OBJECTS, growth
    # The control: the count does see requests. None of their objects outlives the traffic.
    per_request = [
        name for name, count in (busy - alive[-1]).items() if count >= OPEN_REQUESTS // 2
    ]
    assert any(name.startswith("mbuild_runtime.") for name in per_request), busy
    assert not [name for name in per_request if alive[-1][name] > CACHE_DRIFT_OBJECTS]
