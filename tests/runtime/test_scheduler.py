"""Tests the scheduler against a simulation of what each page holds. No weights are loaded."""

import itertools
import random
from collections import deque

import pytest

from mbuild_plugins.step_inputs import STEP_INPUTS
from mbuild_runtime import _core

PAGE = _core.PAGE_TOKENS


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class Simulation:
    """Runs steps as an executor would. Each cache slot stores its token's whole prefix."""

    def __init__(self, windows, expected):
        self.windows = windows
        self.slots = {}
        self.expected = expected
        self.sampled = []
        self.scored = {}

    def run(self, step):
        """Returns the tokens to commit."""
        rows, tokens, positions = [], step.tokens, step.positions
        for s, (start, end) in enumerate(itertools.pairwise(step.sequence_offsets)):
            text = list(self.expected[step.requests[s]])
            for row in range(start, end):
                token = tokens[row] if tokens[row] >= 0 else self.sampled[-1 - tokens[row]]
                text[positions[row] :] = [token]
                rows.append((s, tuple(text)))
        self._check_cache(step, rows)

        self.sampled = [next_token(rows[row][1]) for row in step.sample_rows]
        accepted = []
        spans = itertools.pairwise(step.sample_offsets)
        scored_rows = iter(step.sample_rows[step.sample_offsets[-1] :])
        for request, position, count in step.scored_spans:
            for offset, row in zip(range(count), scored_rows, strict=False):
                assert rows[row][1] == tuple(self.expected[request][: position + offset + 1])
                self.scored.setdefault(request, []).append(position + offset)
        assert next(scored_rows, None) is None
        for (start, end), draft_count in zip(spans, step.draft_counts, strict=True):
            drafts = [tokens[row] for row in step.sample_rows[start + 1 : end]]
            assert draft_count == len(drafts)
            right = [a == b for a, b in zip(drafts, self.sampled[start:end], strict=False)]
            accepted.append(self.sampled[start:end][: [*right, False].index(False) + 1])
        return accepted

    def _check_cache(self, step, rows):
        table, offsets = step.page_table.tolist(), step.table_offsets

        def slot(group, s, position):
            return table[
                offsets[group * len(step.requests) + s] + position // PAGE
            ], position % PAGE

        written = {
            slot(group, s, len(text) - 1): (group, text)
            for s, text in rows
            for group in range(len(self.windows))
        }
        assert len(written) == len(rows) * len(self.windows), "two rows write one slot"
        self.slots |= written
        for s, texts in itertools.groupby(rows, lambda row: row[0]):
            texts = [text for _, text in texts]
            for group, window in enumerate(self.windows):
                oldest = max(0, len(texts[0]) - window) if window else 0
                for position in range(oldest, len(texts[-1])):
                    assert self.slots[slot(group, s, position)] == (
                        group,
                        texts[-1][: position + 1],
                    )


def continuation(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(next_token(tokens))
    return tokens


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_loses_no_page_and_ends_every_request(seed):
    rng = random.Random(seed)
    windows = rng.choice([[0], [0, 20, 20, 20], [5], [0, 16, 33]])
    pages = _core.pages_needed(windows, 100) + rng.randrange(8)
    budget, depth = rng.choice([1, 7, 16, 64, 500]), rng.choice([1, 2])
    scheduler = _core.Scheduler(pages, windows, budget, rng.choice([2, 8]), seed % 4 > 0)
    scheduler.limit_logit_rows(max_rows := rng.choice([8, 11, 1000]))
    to_score = {}
    stems = [[rng.randrange(3) for _ in range(70)] for _ in range(2)]
    expected, texts, cancelled, in_flight = {}, {}, set(), deque()
    simulation, paused = Simulation(windows, expected), set()

    def live():
        return [r for r in texts if r not in cancelled and len(texts[r]) < len(expected[r])]

    for _ in range(20_000):
        if len(texts) < 14 and rng.random() < 0.3:
            prompt = [*rng.choice(stems)[: rng.randrange(70)], rng.randrange(3)]
            request, length = len(texts), rng.randint(len(prompt) + 1, 100)
            texts[request], expected[request] = prompt, continuation(prompt, length)
            to_score[request] = rng.choice([0, len(prompt) - 1])
            salt = rng.choice([None, [1] * 8])
            scheduler.add(request, prompt, length, (0, to_score[request]), salt)
        if live() and rng.random() < 0.01:
            cancelled.add(request := rng.choice(live()))
            scheduler.remove(request)
        if live() and not in_flight and rng.random() < 0.2:
            request = rng.choice(live())
            right = expected[request][len(texts[request]) :][: rng.randrange(4)]
            scheduler.propose(request, [*right, rng.randrange(3)])

        for request in [r for r in paused if rng.random() < 0.3 or r in cancelled]:
            paused.remove(request)
            if request not in cancelled:
                scheduler.set_paused(request, False)

        step = scheduler.plan()
        assert len(step.tokens) <= budget
        assert len(step.sample_rows) <= max_rows
        assert not paused.intersection(step.requests)
        if step.requests:
            in_flight.append((step.requests, simulation.run(step)))
        if in_flight and (len(in_flight) == depth or not step.requests):
            requests, tokens = in_flight.popleft()
            if not in_flight and rng.random() < 0.1:  # the first sequence's mask is late
                tokens[0] = []
                if requests[0] not in cancelled:
                    paused.add(requests[0])
                    scheduler.set_paused(requests[0], True)
            scheduler.commit(tokens)
            for request, new in zip(requests, tokens, strict=True):
                texts[request] = texts[request] + new
        assert scheduler.audit() == ""
        if len(texts) == 14 and not live() and not in_flight:
            break

    assert not live()
    assert all(texts[request] == expected[request] for request in texts.keys() - cancelled)
    for request in texts.keys() - cancelled:
        assert simulation.scored.get(request, []) == list(range(to_score[request]))
    stats = scheduler.stats()
    assert stats["used_pages"] == stats["waiting"] == stats["running"] == 0


def finish(scheduler):
    while (step := scheduler.plan()).requests:
        scheduler.commit([[0] * (b - a) for a, b in itertools.pairwise(step.sample_offsets)])


def test_decodes_go_before_prefill():
    scheduler = _core.Scheduler(64, [0], 8, 4, False)
    scheduler.add(0, [1, 2], 10)
    scheduler.plan()
    scheduler.commit([[3]])
    scheduler.add(1, [4] * 100, 101)
    step = scheduler.plan()
    assert (step.requests, step.sequence_offsets, step.sample_rows) == ([0, 1], [0, 1, 8], [0])


def steps_until_sampled(scheduler, request, before_each=lambda count: None):
    for count in range(1, 5000):
        before_each(count)
        step = scheduler.plan()
        scheduler.commit([[0] * (b - a) for a, b in itertools.pairwise(step.sample_offsets)])
        if request in step.sample_spans():
            return count
    pytest.fail("the request has starved")


@pytest.mark.parametrize(("budget", "steps"), [(512, 1), (2, 3), (1, 5)])
@pytest.mark.parametrize("long_prompts", [1, 5])
def test_a_short_prompt_passes_long_prefills(long_prompts, budget, steps):
    scheduler = _core.Scheduler(20_000, [0], budget, 8, True)
    for request in range(long_prompts):
        scheduler.add(request, [request] * 30_000, 30_001)
    scheduler.add(9, [1, 2, 3], 4)
    assert steps_until_sampled(scheduler, 9) == steps


def test_a_long_history_with_a_short_new_turn_passes_too():
    scheduler = _core.Scheduler(20_000, [0], 512, 8, True)
    scheduler.add(0, [1] * 40_000, 40_001)
    finish(scheduler)
    scheduler.add(1, [2] * 30_000, 30_001)
    scheduler.add(2, [1] * 40_000 + [3] * 20, 40_021)
    assert steps_until_sampled(scheduler, 2) == 1


def test_a_flood_of_short_prompts_takes_only_half_of_a_long_prefills_budget():
    scheduler = _core.Scheduler(4000, [0], 512, 256, False)
    scheduler.add(0, [1] * 30_000, 30_001)

    def flood(count):
        for i in range(10):
            scheduler.add(10 * count + i, [2] * 100, 101)

    assert steps_until_sampled(scheduler, 0, flood) <= 30_000 // 256 + 1


def test_short_prompts_pass_one_that_waits_for_pages_but_not_for_ever():
    scheduler = _core.Scheduler(40, [0], 512, 256, False)
    scheduler.add(0, [1] * 20 * PAGE, 20 * PAGE + 30)
    scheduler.add(1, [2] * 39 * PAGE, 40 * PAGE)
    scheduler.add(2, [3] * 3, 13)
    assert steps_until_sampled(scheduler, 2) == 1
    waited = steps_until_sampled(scheduler, 1, lambda count: scheduler.add(2 + count, [3] * 3, 13))
    assert waited <= 30 + 10 + 3  # the older request, the last to pass, and its own prefill
    assert scheduler.stats()["preemptions"] == 0


def test_a_scored_prompt_takes_few_rows_of_logits_and_lets_a_short_one_pass():
    scheduler = _core.Scheduler(4000, [0], 2**20, 8, True)
    scheduler.add(0, [1] * 32_768, 32_769, (0, 32_767))
    scheduler.add(1, [2] * 3, 4, (0, 2))
    step = scheduler.plan()
    assert (step.scored_spans, len(step.sample_rows)) == ([(1, 0, 2), (0, 0, 254)], 257)


def test_copies_of_a_prompt_wait_for_its_prefill_and_share_it():
    scheduler = _core.Scheduler(1000, [0], 64, 8, True)
    for request in (0, 1):
        scheduler.add(request, [1] * 1025, 1100)
    steps_until_sampled(scheduler, 1)
    assert scheduler.cached_tokens(1) == 1024


def test_the_newest_request_is_the_one_preempted():
    scheduler = _core.Scheduler(2, [0], 64, 4, False)
    for request in (0, 1):
        scheduler.add(request, [1] * PAGE, 2 * PAGE)
    assert scheduler.plan().requests == [0, 1]
    scheduler.commit([[1], [1]])
    assert scheduler.plan().requests == [0]
    assert scheduler.stats()["preemptions"] == 1


def test_a_window_group_hits_a_long_prefix_after_its_start_is_gone():
    scheduler = _core.Scheduler(4, [PAGE], PAGE, 4, True)
    prompt = list(range(10 * PAGE + 1))
    for request, (length, cached) in enumerate([(161, 0), (161, 160), (3 * PAGE + 1, 0)]):
        scheduler.add(request, prompt[:length], length + 1)
        step = scheduler.plan()
        assert scheduler.cached_tokens(request) == cached
        scheduler.commit([[0] * len(step.sample_rows)])
        finish(scheduler)


def test_a_wrong_commit_changes_nothing():
    scheduler = _core.Scheduler(8, [0], 64, 4, False)
    scheduler.add(0, [1], 4)
    scheduler.add(1, [1], 4)
    scheduler.plan()
    with pytest.raises(ValueError, match="wrong number of tokens"):
        scheduler.commit([[5], [5, 6]])
    scheduler.commit([[7], [8]])
    assert scheduler.plan().tokens == [7, 8]


def test_a_step_counts_only_the_draft_tokens_that_fit():
    scheduler = _core.Scheduler(8, [0], 4, 4, False)
    for request in (0, 1):
        scheduler.add(request, [1], 10)
    scheduler.plan()
    scheduler.commit([[2], [2]])
    scheduler.propose(0, [3, 4, 5])
    step = scheduler.plan()
    assert (step.tokens, step.draft_counts) == ([2, 3, 4, 2], [2, 0])


def test_a_step_takes_exactly_the_arrays_in_the_table():
    names = [name for name, array in STEP_INPUTS.items() if array.from_scheduler]
    arrays = {name: [0, i] for i, name in enumerate(names)}
    step = _core.Step(**arrays)
    assert {name: list(getattr(step, name)) for name in names} == arrays
    for missing in names:
        with pytest.raises(ValueError, match=missing):
            _core.Step(**{name: arrays[name] for name in names if name != missing})
    with pytest.raises(ValueError, match="unknown"):
        _core.Step(**arrays, kv_pool=[0])
