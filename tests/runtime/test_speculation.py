"""Tests that speculation never changes the output, and that it adapts to acceptance and load."""

import asyncio
import queue
import random
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mbuild_runtime import Engine, InputError, SamplingParams, _core
from mbuild_runtime.engine.batch import Batch
from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.engine.request_state import RequestState, is_last
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.speculation.cost import StepCost
from mbuild_runtime.speculation.draft_state import DraftState
from mbuild_runtime.speculation.ngram import NgramProposer
from mbuild_runtime.speculation.speculator import Speculator
from mbuild_runtime.utils import host
from support.cli import compile_engine, mbuild, refusal
from support.images import asking, picture
from support.layouts import edit_tensors, save_hugging_face
from support.miniature import WINDOW, Miniature
from support.parity import GREEDY, random_prompts
from support.tekken import write_tekken
from support.tools import TOOLS

LONG = replace(GREEDY, max_tokens=5 * WINDOW)
PROMPTS = random_prompts(1, 15, 3 * WINDOW)
# With 3 degrees of freedom, a fair sampler exceeds this once in a thousand seeds.
CHI_SQUARED_LIMIT = 16.3


@pytest.fixture(scope="module")
def engines(windowed_checkpoint, tmp_path_factory):
    work = tmp_path_factory.mktemp("drafts")
    negated = shutil.copytree(windowed_checkpoint, work / "negated")
    edit_tensors(negated, lambda tensors: tensors["lm_head.weight"].neg_())
    return {
        name: compile_engine(windowed_checkpoint, work / name, "--draft", draft)
        for name, draft in {"right": windowed_checkpoint, "wrong": negated}.items()
    }


def replies(results):
    return [(r.token_ids, r.logprobs, r.finish_reason, r.text) for r in results]


@pytest.mark.parametrize("draft", ["right", "wrong"])
def test_greedy_output_is_identical_and_the_draft_length_adapts(engines, draft):
    with Engine(engines[draft], speculate="off") as plain, Engine(engines[draft]) as engine:
        expected = plain.generate(PROMPTS, LONG)
        results = [engine.generate(prompt, LONG)[0] for prompt in PROMPTS]
    assert replies(results) == replies(expected)
    assert [result.drafted_tokens for result in expected] == [0] * 3
    if draft == "right":
        for result in results:
            assert result.accepted_tokens == result.drafted_tokens > 0.7 * LONG.max_tokens
    else:
        assert [result.accepted_tokens for result in results] == [0] * 3
        assert 0 < max(result.drafted_tokens for result in results) < 0.1 * LONG.max_tokens


def test_a_full_batch_drafts_less(engines):
    with Engine(engines["right"]) as engine:
        [alone] = engine.generate(PROMPTS[1], LONG)
        crowded = engine.generate([PROMPTS[1]] * 128, LONG)
    assert crowded[0].drafted_tokens < alone.drafted_tokens / 4


def test_a_drafts_pool_shrinks_to_the_free_memory(engines, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2**21)  # four contexts take 4 MiB
    with Engine(engines["right"]) as engine:
        assert engine.generate(PROMPTS[1], LONG)[0].accepted_tokens > 0


@pytest.mark.parametrize("mode", ["ngram", "draft"])
def test_a_queued_request_drafts_as_it_would_alone(engines, mode):
    params = replace(LONG, logit_bias={7: 100} if mode == "ngram" else {})
    with Engine(engines["right"], speculate=mode, max_num_seqs=1) as engine:
        [alone] = engine.generate(PROMPTS[1], params)
        queued = engine.generate([PROMPTS[1]] * 20, params)
    assert alone.drafted_tokens > 0
    assert [result.drafted_tokens for result in queued] == [alone.drafted_tokens] * 20


def test_ngram_finds_a_loop(windowed_engine):
    params = replace(LONG, logit_bias={7: 100})
    with Engine(windowed_engine) as plain, Engine(windowed_engine, speculate="ngram") as engine:
        results = engine.generate(PROMPTS[:1], params)
        assert replies(results) == replies(plain.generate(PROMPTS[:1], params))
    assert results[0].accepted_tokens > 0.8 * LONG.max_tokens


@pytest.mark.parametrize(
    ("draft", "mode"), [("right", "draft"), ("wrong", "draft"), ("right", "ngram")]
)
@pytest.mark.parametrize("seed", range(3))
def test_any_sampling_in_a_small_pool(engines, draft, mode, seed):
    generator = random.Random(seed)
    shared = random_prompts(40, seed=seed)[0]
    prompts = [shared[: generator.randint(1, 40)] for _ in range(12)]
    params = [
        SamplingParams(
            max_tokens=generator.randint(1, 70),
            seed=n,
            temperature=generator.choice([0, 0.1, 1]),
            frequency_penalty=generator.choice([0, 0.1]),
            logit_bias=generator.choice([{}, {5: 20, 6: 20}]),
            stop_token_ids=generator.sample(range(7, 512), 5),
            logprobs=2,
        )
        for n in range(len(prompts))
    ]
    tight = {"kv_cache_bytes": 24 * 2048, "max_batch_tokens": generator.choice([3, 20, 512])}
    with (
        Engine(engines[draft], speculate="off") as plain,
        Engine(engines[draft], speculate=mode, **tight) as engine,
    ):
        assert replies(engine.generate(prompts, params)) == replies(plain.generate(prompts, params))
        assert engine.stats().used_pages == 0


def test_a_draft_is_shortened_at_the_end_of_the_context(engines):
    with Engine(engines["right"], max_model_len=18) as engine:
        [result] = engine.generate(PROMPTS[1], LONG)
    assert (len(result.token_ids), result.finish_reason, result.drafted_tokens) == (3, "length", 1)


class AlwaysProposes30(NgramProposer):
    def propose(self, states, load):
        for state in states:
            state.append(30, 0)


class LenientExecutor:
    """Applies a biased rule, which also accepts the draft token 30 when 31 is sampled."""

    def __init__(self, executor):
        self.executor = executor

    def __getattr__(self, name):
        return getattr(self.executor, name)

    def forward(self, step, images):
        self.verifying = any(step.draft_counts)
        self.executor.forward(step, images)

    def collect(self):
        return [
            SimpleNamespace(token=30) if self.verifying and sample.token == 31 else sample
            for sample in self.executor.collect()
        ]


def generate_with_token_30_drafted(folder, jobs, wrap_executor):
    """Runs the jobs in lockstep, so that one step verifies every second token."""
    tokens = sum(len(job.prompt) for job in jobs)
    limits = Limits(context=32, sequences=len(jobs), max_batch_tokens=tokens, kv_cache_bytes=None)
    executor = wrap_executor(open_executor(folder, limits, threads=1))
    scheduler = _core.Scheduler(executor.pages, folder.spec.groups.windows, tokens, tokens, False)
    speculator = Speculator(AlwaysProposes30(), StepCost(folder, {1: 1, tokens: 1}), tokens)
    loop, events = StepLoop(scheduler, executor, speculator=speculator), queue.SimpleQueue()
    try:
        loop.submit([RequestState(job, None, events.put) for job in jobs])
        last_events = filter(is_last, iter(lambda: events.get(timeout=60), None))
        return [next(last_events).result for _ in jobs]
    finally:
        loop.close()


def test_sampled_output_has_the_models_distribution(windowed_engine, windowed):
    """It checks the second token, which is the first that can be drafted."""
    prompt, tokens = PROMPTS[1], [30, 31, 32, 33]
    params = SamplingParams(max_tokens=3, logit_bias=dict.fromkeys(tokens, 30), temperature=2)

    def chances(*reply):
        with torch.inference_mode():
            logits = windowed.model(torch.tensor([[*prompt, *reply]])).logits[0, -1]
        return (logits[tokens] / params.temperature).softmax(0)

    expected = 600 * sum(p * chances(first) for p, first in zip(chances(), tokens, strict=True))

    jobs = [Job(prompt, replace(params, seed=seed), 3, frozenset()) for seed in range(600)]

    def chi_squared(wrap_executor):
        results = generate_with_token_30_drafted(EngineFolder(windowed_engine), jobs, wrap_executor)
        assert all(result.drafted_tokens == 1 for result in results)
        assert sum(result.accepted_tokens for result in results) > 50
        counts = Counter(result.token_ids[1] for result in results)
        return sum((counts[t] - e) ** 2 / e for t, e in zip(tokens, expected, strict=True))

    assert chi_squared(lambda executor: executor) < CHI_SQUARED_LIMIT
    assert chi_squared(LenientExecutor) > CHI_SQUARED_LIMIT


def test_extra_rows_of_logits_are_not_taken_for_draft_tokens():
    """The first request has logits for three prompt tokens, and the second verifies a draft."""
    requests = {i: RequestState(Job([1], GREEDY, 9, frozenset()), None, print) for i in (0, 1)}
    for i, request in requests.items():
        request.id, request.draft_state = i, DraftState(None, None, None, [], tokens=[7, 8])
    step = SimpleNamespace(
        requests=[0, 1],
        sample_rows=range(5),
        sample_spans=lambda: {0: (0, 3), 1: (3, 5)},
        draft_counts=[0, 1],
    )
    batch, seven = Batch(step, requests), SimpleNamespace(token=7, logprobs=[])
    scheduler = SimpleNamespace(cached_tokens=lambda _: 0)
    assert batch.logit_rows() == [2, 3]
    batch.record([seven, seven], scheduler)
    assert batch.logit_rows() == [4]
    batch.record([seven], scheduler)
    assert (batch.sampling, batch.new_tokens()) == ([], [[7], [7, 7]])
    assert [(r.drafted_tokens, r.accepted_tokens) for r in requests.values()] == [(0, 0), (1, 1)]


def test_with_an_image_a_grammar_and_a_stop(vision_model, tmp_path):
    small = vision_model("small-3.1")
    folder = compile_engine(small.checkpoint, tmp_path / "e", "--draft", small.checkpoint)
    chat, params = asking(picture(70, 30), "What?"), replace(GREEDY, max_tokens=80)

    def answers(engine):
        async def streamed(**options):
            deltas = [delta async for delta in engine.stream_chat(**options)]
            assert "".join(delta.text for delta in deltas) == deltas[-1].result.text
            return deltas[-1].result

        free = asyncio.run(streamed(messages=asking("Hello"), params=params))
        return [
            free,
            engine.chat(asking("Hello"), replace(params, stop=free.text.strip("\ufffd")[20:23])),
            engine.chat(chat, params),
            engine.chat(chat, replace(params, regex="[a-z ]{60}", ignore_eos=False)),
            engine.chat(
                chat, replace(params, ignore_eos=False), tools=TOOLS, tool_choice="required"
            ),
        ]

    with Engine(folder, speculate="off") as plain, Engine(folder) as engine:
        results = answers(engine)
        assert replies(results) == replies(answers(plain))
    assert results[1].finish_reason == "stop"
    assert all(result.drafted_tokens for result in results)


def test_the_draft_travels_with_its_engine(engines, tmp_path):
    copy = compile_engine(engines["right"], tmp_path / "copy")
    assert "draft: layers: all agree" in mbuild("verify", copy, "--tokens", 8).stdout
    assert "\ndraft " in mbuild("inspect", copy).stdout
    mbuild("triton", copy, "-o", tmp_path / "repository")
    with Engine(tmp_path / "repository/copy/1/engine", speculate="draft") as engine:
        assert engine.generate(PROMPTS[0], LONG)[0].accepted_tokens


def test_what_cannot_speculate_is_refused(windowed_checkpoint, windowed_engine, tmp_path):
    with pytest.raises(InputError, match="without --draft"):
        Engine(windowed_engine, speculate="draft")
    miniature = Miniature("llama", vocab_size=2048, num_hidden_layers=1)
    first, second = (save_hugging_face(miniature, tmp_path / name) for name in "ab")
    command = ["compile", first, "-o", tmp_path / "e", "--draft"]
    assert "512 tokens, not 2048" in refusal(*command, windowed_checkpoint)
    write_tekken(first, "v7")
    path = write_tekken(second, "v7")
    path.write_text(
        path.read_text().replace('"token_bytes": "IHRoZQ=="', '"token_bytes": "IGVodA=="')
    )
    assert "is b' eht', not b' the'" in refusal(*command, second)


def test_a_drafts_scheduler_loses_no_page():
    generator, scheduler = random.Random(0), _core.Scheduler(16, [0, 20], 9, 4, True)
    for request in range(4):
        scheduler.add(request, [1] * generator.randint(1, 30), 170)
        scheduler.confirm(request, [])
    drafted = 0
    for _ in range(40):
        for request in range(4):
            scheduler.confirm(request, generator.choices([1, 1, 2], k=generator.randint(0, 3)))
        for _ in range(generator.randint(0, 6)):
            for request in generator.sample(range(4), 2):
                scheduler.draft_next(request)
            if (step := scheduler.plan()).requests:
                drafted += len(spans := step.sample_spans())
                scheduler.commit([[1] * (request in spans) for request in step.requests])
            assert scheduler.audit() == ""
    for request in range(4):
        scheduler.remove(request)
    assert drafted > 20
    assert scheduler.stats()["used_pages"] == 0
