"""The soak's clients that test a limit or misbehave. Each takes a server and a random generator."""

import functools
import json
import time
from contextlib import closing

from jsonschema import Draft202012Validator
from PIL import Image

from support import grammars
from support.images import asking, saved
from support.servers import ask, send, stalled_reader, unfinished_body
from support.tekken import EOS, byte_token
from support.tools import tool, user

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_FINISH_SOON = {byte_token(character): 8 for character in '"]}'} | {EOS: 8}


def chat(**fields):
    return {"messages": [user("a")], "max_tokens": 20} | fields


def expect(statuses, server, path, body):
    status, reply = ask(server, path, body)
    assert status in statuses, (status, reply)
    return reply


def generated_schema(server, generator):
    schema = grammars.random_schema(generator)
    body = chat(guided_json=schema, logit_bias=_FINISH_SOON, seed=generator.getrandbits(32))
    for choice in expect([200, 400], server, CHAT, body).get("choices", ()):
        if choice["finish_reason"] == "stop":
            value = json.loads(choice["message"]["content"])
            assert Draft202012Validator(schema).is_valid(value), (schema, value)


def generated_grammar(server, generator):
    field, make = generator.choice(
        [("guided_regex", grammars.random_regex), ("guided_grammar", grammars.random_lark)]
    )
    expect([200, 400], server, CHAT, chat(**{field: make(generator)}))


def large_schema(server, generator):
    """Each is new, so that the cache of grammars has to evict."""
    schema = generator.choice([grammars.chained_objects(1000), grammars.optional_booleans(520)])
    padding = f"{generator.random()}".ljust(150_000)
    expect([200], server, CHAT, chat(guided_json=schema | {"description": padding}))


def overflowing_grammar(server, generator):
    expect([400], server, CHAT, chat(guided_grammar=grammars.chained_rules(17_000, "")))


def hang_up_while_compiling(server, generator):
    with closing(send(server, CHAT, chat(guided_regex="a?" * generator.randint(40_000, 50_000)))):
        time.sleep(0.05)


@functools.cache
def _past_a_limit():
    bodies = [
        (TEXT, {"prompt": ["a"] * 1024, "n": 128, "seed": 1}),
        (TEXT, {"prompt": [1] * 1_000_000}),
        (CHAT, chat(tools=[tool("f", description="x" * 2_000_000)])),
    ]
    return [(path, json.dumps(body).encode()) for path, body in bodies]


def past_a_limit(server, generator):
    expect([400], server, *generator.choice(_past_a_limit()))


def long_prompt(server, generator):
    prompt = generator.choices(range(1000, 2000), k=600)
    expect([200], server, TEXT, {"prompt": prompt, "max_tokens": 2})


def large_reply(server, generator):
    body = chat(n=16, logprobs=True, top_logprobs=20, ignore_eos=True)
    assert len(expect([200], server, CHAT, body)["choices"]) == 16


def reader_that_stalls(server, generator):
    body = chat(n=8, max_tokens=100, logprobs=True, top_logprobs=20, ignore_eos=True, stream=True)
    with stalled_reader(server, CHAT, body):
        time.sleep(generator.uniform(0, 1))


def body_that_never_ends(server, generator):
    with unfinished_body(server, CHAT, generator.randint(2, 2**20)):
        time.sleep(0.05)


@functools.cache
def _large_image():
    return saved(Image.new("RGB", (3000, 3000)))


def large_image(server, generator):
    """The image cache may be too small for it, which is found out only from its size."""
    expect([200, 400], server, CHAT, chat(messages=asking(_large_image())))


def fields_of_other_servers(server, generator):
    fields = {"min_tokens": 5, "bad_words": ["sun"], "truncate_prompt_tokens": 4}
    reply = expect([200], server, CHAT, chat(**fields, **{f"x{generator.random()}": True}))
    assert reply["usage"]["completion_tokens"] >= 5


WEIGHTS = {
    generated_schema: 30,
    generated_grammar: 10,
    fields_of_other_servers: 30,
    long_prompt: 6,
    body_that_never_ends: 6,
    large_reply: 3,
    reader_that_stalls: 3,
    hang_up_while_compiling: 3,
    past_a_limit: 3,
    large_schema: 2,
    overflowing_grammar: 2,
    large_image: 2,
}
"""The relative frequency of each client in a long soak."""
