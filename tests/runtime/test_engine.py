"""The options, limits, streams and lifetime of `Engine`."""

import asyncio
import inspect
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from mbuild.cli.run import run_command
from mbuild_runtime import Engine, InputError, MbuildError, SamplingParams
from mbuild_runtime.engine.options import EngineOptions
from mbuild_runtime.utils import host
from support.parity import GREEDY, random_prompts

ENDLESS = SamplingParams(ignore_eos=True)


def test_a_prompt_may_be_longer_than_max_batch_tokens(windowed_engine):
    with Engine(windowed_engine, max_model_len=256, max_batch_tokens=64) as engine:
        [result] = engine.generate(random_prompts(200), ENDLESS)
    assert (len(result.token_ids), result.finish_reason) == (56, "length")


@pytest.mark.parametrize(
    ("options", "prompt", "message"),
    [
        ({"max_model_len": 128}, [5] * 140, "has 140 tokens, and the context is 128"),
        ({"kv_cache_bytes": 8 * 2048}, [5] * 90, "raise kv_cache_bytes"),
        ({}, [5, 512], "token id 512"),
        ({}, [5, 1.5], "not a token id"),
        ({}, [], "empty"),
        ({}, "text", "no tokenizer"),
    ],
)
def test_a_bad_prompt_is_refused_and_the_next_is_served(windowed_engine, options, prompt, message):
    with Engine(windowed_engine, **options) as engine:
        with pytest.raises(InputError, match=message):
            engine.generate([[5], prompt], GREEDY)
        assert len(engine.generate([5], GREEDY)[0].token_ids) == GREEDY.max_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_tokens": 0},
        {"threads": 0},
        {"executor": "avx9"},
        {"kv_cache_bytes": 5},
        {"speculate": "maybe"},
        {"device": "tpu"},
    ],
)
def test_a_bad_option_is_named(windowed_engine, options):
    with pytest.raises(InputError, match=next(iter(options))):
        Engine(windowed_engine, **options)


def test_the_keyword_arguments_and_flags_match_the_declared_options():
    declared = msgspec.structs.asdict(EngineOptions())
    parameters = inspect.signature(Engine).parameters.values()
    assert {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY} == declared
    assert {flag.name for flag in run_command.params} >= declared.keys()


def test_every_keyword_argument_reaches_the_runner(monkeypatch):
    def runner(folder, sources, **options):
        raise LookupError(options)

    monkeypatch.setattr("mbuild_runtime.engine.api.Runner", runner)
    options = {name: object() for name in EngineOptions.__struct_fields__}
    with pytest.raises(LookupError) as raised:
        Engine("folder", **options)
    assert raised.value.args == (options,)


def test_options_and_params_take_numpy_numbers(windowed_engine):
    params = SamplingParams(max_tokens=np.int32(3), temperature=np.float32(1), ignore_eos=True)
    with Engine(windowed_engine, max_model_len=np.int64(4), max_batch_tokens=2**70) as engine:
        assert len(engine.generate(np.array([5, 6]), params)[0].token_ids) == 2


def test_an_input_error_carries_its_field(windowed_engine):
    def field(call, *arguments, **keywords):
        with pytest.raises(InputError) as raised:
            call(*arguments, **keywords)
        return raised.value.field

    assert InputError("text").field is None
    assert field(Engine, windowed_engine, max_num_seqs=True) == "max_num_seqs"
    assert field(SamplingParams, stop=[3]) == "stop"
    with Engine(windowed_engine) as engine:
        assert field(engine.generate, [5, 512]) == "prompt"
        assert field(engine.generate, [5], SamplingParams(logit_bias={512: 1})) == "logit_bias"


def test_a_context_longer_than_the_model_config_allows_warns(windowed_engine):
    with pytest.warns(UserWarning, match="past the 2048 positions"):
        Engine(windowed_engine, max_model_len=4096).close()


def test_a_stream_adds_up_to_the_result(windowed_engine):
    async def read(engine):
        return [delta async for delta in engine.stream([5, 6], GREEDY)]

    with Engine(windowed_engine) as engine:
        deltas = asyncio.run(read(engine))
        assert [deltas[-1].result] == engine.generate([5, 6], GREEDY)
    assert [token for delta in deltas for token in delta.token_ids] == deltas[-1].result.token_ids
    assert [row for delta in deltas for row in delta.logprobs] == deltas[-1].result.logprobs


@pytest.mark.filterwarnings("ignore:max_model_len")
def test_closing_a_stream_frees_its_pages(windowed_engine):
    async def hang_up(engine):
        stream = engine.stream([5], ENDLESS)
        await anext(stream)
        assert engine.stats().running == 1
        await stream.aclose()

    with Engine(windowed_engine, max_model_len=10**6) as engine:
        asyncio.run(hang_up(engine))
        engine.generate([5], GREEDY)
        assert (engine.stats().running, engine.stats().used_pages) == (0, 0)


@pytest.mark.filterwarnings("ignore:max_model_len")
def test_closing_the_engine_ends_open_requests(windowed_engine):
    engine = Engine(windowed_engine, max_model_len=10**6)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(engine.generate, [5], ENDLESS)
        while not engine.stats().running:
            time.sleep(0.001)
        engine.close()
        with pytest.raises(MbuildError, match="closed"):
            pending.result()
    with pytest.raises(MbuildError, match="closed"):
        engine.generate([5])


def test_two_engines_serve_many_threads(windowed_engine):
    prompts = random_prompts(*range(1, 17))
    with Engine(windowed_engine) as a, Engine(windowed_engine) as b, ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda p: (a, b)[len(p) % 2].generate(p, GREEDY)[0], prompts)
        assert list(results) == [replace(r, cached_tokens=0) for r in a.generate(prompts, GREEDY)]


def test_running_imports_no_framework(windowed_engine):
    script = (
        "import sys; from mbuild.cli import main\n"
        "main(['run', sys.argv[1], '5 6', '--max-tokens', '2'], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'onnx', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, windowed_engine], check=True)


@pytest.mark.parametrize(
    ("files", "cores", "threads"),
    [
        ({"cpu.max": "250000 100000"}, 8, 2),
        ({"cpu.max": "50000 100000"}, 8, 1),
        ({"cpu.max": "400000 100000"}, 3, 3),
        ({"cpu.max": "max 100000"}, 8, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 8, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, 8),
    ],
)
def test_threads_follow_affinity_and_the_quota(files, cores, threads, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(cores)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert host.usable_threads(tmp_path) == threads


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_memory_follows_the_containers_limit(name, tmp_path):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("4096\n")
    assert host.available_memory(tmp_path) == 4096
