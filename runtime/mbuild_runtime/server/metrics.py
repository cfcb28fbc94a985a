"""The Prometheus metrics that /metrics reports. Each has the label `model_name`."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.engine.request_state import Event
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.openai.wire import finish_reason
from mbuild_runtime.server.memory_budget import MemoryBudget
from mbuild_runtime.server.request_log import RequestRecord
from mbuild_runtime.server.request_queue import RequestQueue

_LATENCY_BUCKETS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2, 5)]


class _Histogram:
    def __init__(self) -> None:
        self.counts, self.sum = [0] * (len(_LATENCY_BUCKETS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_LATENCY_BUCKETS, seconds)] += 1
        self.sum += seconds


class Metrics(Collector):
    """Counts in plain numbers, because prometheus_client's would take three locks for each token.

    Only the engine's thread counts tokens and times, and only the event loop counts refusals.
    """

    def __init__(
        self,
        model_name: str,
        loop: StepLoop,
        queue: RequestQueue,
        requests: MemoryBudget,
        replies: MemoryBudget,
    ) -> None:
        self._labels, self._loop, self._queue = {"model_name": model_name}, loop, queue
        self._request_memory, self._reply_memory = requests, replies
        self._queue_time, self._first_token = _Histogram(), _Histogram()
        self._inter_token, self._end_to_end = _Histogram(), _Histogram()
        self._prompt = self._cached = self._generated = self._drafted = self._accepted = 0
        self._finished: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self._created = time.time()
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def observer(self, jobs: Sequence[Job], record: RequestRecord) -> Callable[[int, Event], None]:
        """Returns a callback that counts the events of a request's jobs, here and in `record`."""
        # As in the reply's usage, the log counts a prompt once, however many choices it has.
        first_choices: dict[int, int] = {}
        for index, job in enumerate(jobs):
            first_choices.setdefault(id(job.prompt), index)
        if jobs:
            record.prompt_tokens = sum(len(jobs[index].prompt) for index in first_choices.values())
        latest: dict[int, float] = {}

        def observe(index: int, event: Event) -> None:
            if isinstance(event, MbuildError):
                self._finished["error"] += 1
                return
            now, tokens = time.monotonic(), len(event.token_ids)
            if index in latest:
                self._inter_token.observe(now - latest[index])
            else:
                self._first_token.observe(now - record.arrival)
                if event.queue_seconds is not None:
                    self._queue_time.observe(event.queue_seconds)
                if not latest:
                    record.first_token_seconds = now - record.arrival
                    record.queue_seconds = event.queue_seconds
            latest[index] = now
            self._generated += tokens
            record.output_tokens += tokens
            if result := event.result:
                self._end_to_end.observe(now - record.arrival)
                self._prompt += len(jobs[index].prompt)
                self._cached += result.cached_tokens
                self._drafted += result.drafted_tokens
                self._accepted += result.accepted_tokens
                self._finished[reason := finish_reason(result)] += 1
                record.finish_reasons |= {reason}
                if first_choices[id(jobs[index].prompt)] == index:
                    record.cached_tokens += result.cached_tokens

        return observe

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        for metric in (*self._histograms(), *self._counters()):
            for sample in list(metric.samples):
                if sample.name.endswith(("_total", "_count")):
                    metric.add_sample(f"{metric.name}_created", sample.labels, self._created)
            yield metric

    def _histograms(self) -> Iterator[Metric]:
        for name, text, histogram in (
            ("request_queue_time", "Time in the queue, until the first step.", self._queue_time),
            ("time_to_first_token", "Time from arrival to the first token.", self._first_token),
            ("inter_token_latency", "Time between two outputs of a request.", self._inter_token),
            ("e2e_request_latency", "Time from arrival to the last token.", self._end_to_end),
        ):
            metric = Metric(f"mbuild_{name}_seconds", text, "histogram")
            counts = list(accumulate(histogram.counts))
            for bound, count in zip([*map(str, _LATENCY_BUCKETS), "+Inf"], counts, strict=True):
                metric.add_sample(f"{metric.name}_bucket", self._labels | {"le": bound}, count)
            metric.add_sample(f"{metric.name}_count", self._labels, counts[-1])
            metric.add_sample(f"{metric.name}_sum", self._labels, histogram.sum)
            yield metric

    def _gauges(self) -> Iterator[Metric]:
        stats = self._loop.stats
        for name, text, value in (
            ("requests_running", "Requests in the running batch.", stats.running),
            ("requests_waiting", "Requests waiting to join the batch.", stats.waiting),
            ("requests_paused", "Requests that wait for their reader.", self._loop.paused_requests),
            ("requests_preparing", "HTTP requests being prepared.", self._queue.preparing),
            ("request_bytes", "Memory that open requests hold.", self._request_memory.used),
            ("reply_bytes", "Memory that unfinished replies hold.", self._reply_memory.used),
            ("kv_pages", "Pages in the KV cache.", stats.total_pages),
            ("kv_pages_used", "KV cache pages that requests hold.", stats.used_pages),
        ):
            metric = Metric(f"mbuild_{name}", text, "gauge")
            metric.add_sample(metric.name, self._labels, value)
            yield metric

    def _counters(self) -> Iterator[Metric]:
        stats = self._loop.stats
        for name, text, value in (
            ("preemptions", "Requests preempted because the KV cache was full.", stats.preemptions),
            ("encoded_images", "Images encoded, and not found in the cache.", stats.encoded_images),
            ("prompt_tokens", "Prompt tokens of finished requests.", self._prompt),
            ("prefix_cache_hit_tokens", "Prompt tokens found in the prefix cache.", self._cached),
            ("generation_tokens", "Tokens generated.", self._generated),
            ("drafted_tokens", "Draft tokens that the model verified.", self._drafted),
            ("accepted_tokens", "Draft tokens that the model accepted.", self._accepted),
        ):
            metric = Metric(f"mbuild_{name}", text, "counter")
            metric.add_sample(f"{metric.name}_total", self._labels, value)
            yield metric
        finished = "Requests finished, by reason. Each choice counts once."
        yield self._counter_by("reason", "requests_finished", finished, self._finished)
        refused = "Requests rejected before they ran, by HTTP status."
        yield self._counter_by("status", "requests_refused", refused, self.refused)

    def _counter_by(self, label: str, name: str, text: str, counts: Counter[str]) -> Metric:
        metric = Metric(f"mbuild_{name}", text, "counter")
        for key, value in list(counts.items()):  # the engine's thread may add a key
            metric.add_sample(f"{metric.name}_total", self._labels | {label: key}, value)
        return metric
