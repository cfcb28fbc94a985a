"""Tests that speculation follows the costs that it measures.

The engines are real, and the clock is not: each step advances it by a given machine's time.
"""

from dataclasses import replace

import numpy as np
import pytest

from mbuild_runtime import Engine
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.cpu.executor import CpuExecutor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.speculation import choose, timing
from mbuild_runtime.speculation.cost import StepCost
from mbuild_runtime.speculation.draft import DraftModelProposer
from mbuild_runtime.speculation.draft_state import DraftRequest
from mbuild_runtime.speculation.ngram import NgramProposer
from mbuild_runtime.speculation.speculator import Speculator
from support.cli import compile_engine
from support.layouts import save_hugging_face
from support.miniature import WINDOW, Miniature
from support.parity import GREEDY, random_prompts

PARAMS = replace(GREEDY, max_tokens=96)
LIMITS = Limits(context=256, sequences=256, max_batch_tokens=512, kv_cache_bytes=2**23)


def free_up_to(tokens):
    return lambda size: 0.01 * max(1, size / tokens)


MACHINES = {
    "memory-bound": free_up_to(32),
    "between": free_up_to(8),
    "4-bit weights": free_up_to(3),
    "8 experts": lambda size: 0.01 * max(1 + 3 * (1 - 0.75**size), size / 8),
    "compute-bound": free_up_to(1),
}


class Clock:
    def __init__(self):
        self.now, self.steps, self.seconds = 0.0, [], MACHINES["between"]
        self.draft_steps = 0


@pytest.fixture
def clock(monkeypatch):
    """A step of the draft model, which is the first to open, takes a tenth of the time."""
    clock, forward, open_cpu = Clock(), CpuExecutor.forward, choose.open_proposer
    drafts = []

    def open_proposer(*arguments):
        *others, open_draft = arguments
        return open_cpu(*others, lambda *given: drafts.append(open_draft(*given)) or drafts[-1])

    def timed_forward(executor, step, images=None):
        clock.now += clock.seconds(len(step.tokens)) * (0.1 if executor in drafts else 1)
        clock.draft_steps += executor in drafts
        clock.steps.append(len(step.tokens))
        forward(executor, step, images)

    monkeypatch.setattr("mbuild_runtime.engine.runner.open_proposer", open_proposer)
    monkeypatch.setattr(CpuExecutor, "forward", timed_forward)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture(scope="module")
def folder(windowed_checkpoint, tmp_path_factory):
    """Its draft is a smaller model with other weights, whose guesses are wrong."""
    work = tmp_path_factory.mktemp("small-draft")
    draft = save_hugging_face(Miniature("ministral-8b", num_hidden_layers=1), work / "draft")
    return compile_engine(windowed_checkpoint, work / "engine", "--draft", draft)


def speedup(clock, folder, mode, batches, params=PARAMS):
    """Runs the batches one after another, with speculation and without."""
    seconds, replies = [], []
    for speculate in ("off", mode):
        with Engine(folder, speculate=speculate, threads=1) as engine:
            start, clock.draft_steps = clock.now, 0
            results = [result for batch in batches for result in engine.generate(batch, params)]
            seconds.append(clock.now - start)
        replies.append([(result.token_ids, result.logprobs) for result in results])
    assert replies[0] == replies[1]
    return seconds[0] / seconds[1]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("streams", "batches"), [(1, 6), (16, 1)])
def test_wrong_guesses_cost_at_most_2_percent(clock, folder, machine, streams, batches):
    clock.seconds = MACHINES[machine]
    prompts = [random_prompts(*[30] * streams, seed=seed) for seed in range(batches)]
    assert speedup(clock, folder, "draft", prompts) >= 0.98


@pytest.mark.parametrize(
    ("timed", "seconds"),
    [
        *(pytest.param(machine, machine, id=name) for name, machine in MACHINES.items()),
        pytest.param(free_up_to(128), lambda size: 1 + size / 16, id="timed with noise"),
    ],
)
@pytest.mark.parametrize("streams", [1, 16])
def test_wrong_ngrams_cost_at_most_2_percent(windowed_engine, timed, seconds, streams):
    """The output counts upwards, and in the prompt each of its pairs is followed by token 0."""
    cost = StepCost(EngineFolder(windowed_engine), {2**n: timed(2**n) for n in range(8)})
    speculator, output = Speculator(NgramProposer(), cost, max_samples=256), []
    prompt = [token for n in range(1, 97) for token in (n, n + 1, 0)]
    request = DraftRequest(id=0, text_prompt=prompt, prompt_length=1, output=output, max_tokens=97)
    states, spent = [speculator.add(replace(request, id=i)) for i in range(streams)], 0
    for token in range(1, 97):
        output.append(token)
        spent += seconds(streams + sum(map(len, speculator.propose(states).values())))
    assert states[0].overall_rate.value < 0.1
    assert 96 * seconds(streams) / spent >= 0.98


def test_the_first_request_loses_little_to_noise(clock, folder):
    noise = replace(PARAMS, temperature=4, seed=0)
    assert speedup(clock, folder, "draft", [random_prompts(30)], noise) >= 0.98


def test_a_long_prompt_is_not_read_by_the_draft_for_a_short_reply(clock, folder):
    speedup(clock, folder, "draft", [random_prompts(200)], replace(PARAMS, max_tokens=4))
    assert clock.draft_steps == 0


@pytest.mark.parametrize(
    ("machine", "least"), [("memory-bound", 5), ("4-bit weights", 2), ("compute-bound", 0.999)]
)
def test_right_guesses_gain_what_the_machine_allows(clock, folder, machine, least):
    clock.seconds, looping = MACHINES[machine], replace(PARAMS, logit_bias={7: 100})
    assert speedup(clock, folder, "ngram", [random_prompts(1)], looping) >= least


def test_the_steps_that_are_timed_leave_no_trace(clock, folder):
    with Engine(folder, speculate="off") as plain:
        assert clock.steps == []
        with Engine(folder) as engine:
            assert clock.steps
            assert clock.draft_steps
            assert replace(engine.stats(), total_pages=0) == replace(plain.stats(), total_pages=0)


def time_steps(windowed_engine, limits=LIMITS):
    folder = EngineFolder(windowed_engine)
    return timing.time_steps(open_executor(folder, limits, threads=1), folder.spec, limits)


@pytest.mark.parametrize(
    ("seconds", "limits", "largest"),
    [
        (free_up_to(32), {}, 64),
        (free_up_to(1), {}, 16),
        (lambda size: 1, {}, 16),
        (free_up_to(32), {"max_batch_tokens": 7}, 4),
        (free_up_to(32), {"context": 2}, 2),
        (free_up_to(32), {"kv_cache_bytes": 4 * 2048}, 16),
    ],
)
def test_steps_are_timed_until_they_are_compute_bound_or_long_or_do_not_fit(
    clock, windowed_engine, seconds, limits, largest
):
    clock.seconds = seconds
    timings = time_steps(windowed_engine, replace(LIMITS, **limits))
    assert timings == pytest.approx({2**n: seconds(2**n) for n in range(largest.bit_length())})


def test_steps_are_timed_without_the_first_step_or_a_delay(clock, windowed_engine):
    machine = MACHINES["between"]
    clock.seconds = lambda size: machine(size) + (not clock.steps or size == 2)
    assert time_steps(windowed_engine) == pytest.approx({n: machine(n) for n in (1, 2, 4, 8, 16)})


def test_steps_are_timed_without_the_capture_of_a_graph(clock, windowed_engine, monkeypatch):
    monkeypatch.setattr(CpuExecutor, "runs_ahead", True)
    machine = MACHINES["between"]
    clock.seconds = lambda size: machine(size) + (size not in clock.steps)
    assert time_steps(windowed_engine) == pytest.approx({n: machine(n) for n in (1, 2, 4, 8, 16)})


def test_a_slow_model_is_timed_in_six_steps(clock, windowed_engine):
    clock.seconds = lambda size: 0.2
    time_steps(windowed_engine)
    assert clock.steps == [16, 1, 2, 4, 8, 16]


def test_a_draft_that_has_stopped_starts_again_when_it_is_right(windowed_engine):
    """The model drafts for itself, and the output is first anything else and then its draft."""
    folder = EngineFolder(windowed_engine)
    executor = open_executor(folder, LIMITS, threads=1)
    proposer = DraftModelProposer(executor, folder.spec, LIMITS, StepCost(folder, {1: 1, 32: 1}))
    speculator = Speculator(proposer, StepCost(folder, {1: 10, 8: 10}), max_samples=16)
    output = [5]
    request = DraftRequest(id=0, text_prompt=[5], prompt_length=1, output=output, max_tokens=250)
    state, drafts = speculator.add(request), []
    for step in range(120):
        speculator.propose([state])
        drafts.append(bool(state.tokens))
        output.append((state.tokens[0] + (step < 60)) % 512 if state.tokens else 5)
    assert all(drafts[:3])
    assert sum(drafts[40:60]) <= 3
    assert all(drafts[-20:])


@pytest.mark.parametrize(("right", "drafts"), [(1, False), (8, True)])
def test_a_batch_waits_for_the_draft_only_if_enough_of_it_gains(windowed_engine, right, drafts):
    folder = EngineFolder(windowed_engine)
    executor = open_executor(folder, LIMITS, threads=1)
    proposer = DraftModelProposer(executor, folder.spec, LIMITS, StepCost(folder, {1: 2, 64: 2}))
    speculator = Speculator(proposer, StepCost(folder, {1: 10, 64: 20}), max_samples=64)
    states = [
        speculator.add(
            DraftRequest(id=i, text_prompt=[5], prompt_length=1, output=[5], max_tokens=99)
        )
        for i in range(8)
    ]
    for state in states[right:]:
        for _ in range(30):
            state.overall_rate.record(False)
    assert bool(speculator.propose(states)) == drafts


def test_the_cost_of_a_draft_token_follows_the_context(windowed_engine):
    """A long context adds arithmetic to a token, and reads of the KV cache to a request."""
    folder = EngineFolder(windowed_engine)
    cost, keys = StepCost(folder, {1: 1, 128: 1}), 2000 + 3 * WINDOW
    one, two = cost.seconds(np.array([1, 2]), 1, 2000)
    assert two - one == pytest.approx(
        keys * 4 * folder.spec.heads * 16 / folder.spec.flops_per_token / 128
    )
    [two_requests] = cost.seconds(np.array([2]), 2, 2000)
    assert two_requests - two == pytest.approx(keys * 2 * 2 * 16 * 2 / folder.step_bytes())
