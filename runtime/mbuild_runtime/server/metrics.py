"""The Prometheus metrics that /metrics reports."""

import time
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.engine.request_state import Event
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.openai.wire import finish_reason
from mbuild_runtime.server.memory_budget import MemoryBudget
from mbuild_runtime.server.request_queue import RequestQueue

_LATENCY_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]


class Metrics(Collector):
    def __init__(
        self, loop: StepLoop, queue: RequestQueue, requests: MemoryBudget, replies: MemoryBudget
    ) -> None:
        self._loop, self._queue = loop, queue
        self._request_memory, self._reply_memory = requests, replies
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._first_token = self._histogram(
            "time_to_first_token", "Time from a request's arrival to its first token."
        )
        self._inter_token = self._histogram(
            "inter_token_latency", "Time between two consecutive outputs of a request."
        )
        self._prompt = self._counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._cached = self._counter(
            "prefix_cache_hit_tokens", "Prompt tokens that were found in the prefix cache."
        )
        self._generated = self._counter("generation_tokens", "Tokens generated.")
        self._drafted = self._counter("drafted_tokens", "Draft tokens that the model verified.")
        self._accepted = self._counter("accepted_tokens", "Draft tokens that the model accepted.")
        self._finished = self._counter(
            "requests_finished", "Requests finished, by reason. Each choice counts once.", "reason"
        )
        self.refused = self._counter(
            "requests_refused", "Requests rejected before they ran, by HTTP status.", "status"
        )

    def observer(self, jobs: Sequence[Job], arrival: float) -> Callable[[int, Event], None]:
        """Returns a callback that records the events of one HTTP request's jobs."""
        latest: dict[int, float] = {}

        def observe(index: int, event: Event) -> None:
            if isinstance(event, MbuildError):
                self._finished.labels("error").inc()
                return
            now = time.monotonic()
            histogram = self._inter_token if index in latest else self._first_token
            histogram.observe(now - latest.get(index, arrival))
            latest[index] = now
            self._generated.inc(len(event.token_ids))
            if event.result:
                self._prompt.inc(len(jobs[index].prompt))
                self._cached.inc(event.result.cached_tokens)
                self._drafted.inc(event.result.drafted_tokens)
                self._accepted.inc(event.result.accepted_tokens)
                self._finished.labels(finish_reason(event.result)).inc()

        return observe

    def collect(self) -> Iterator[Metric]:
        stats = self._loop.stats
        yield GaugeMetricFamily(
            "mbuild_requests_running", "Requests in the running batch.", stats.running
        )
        yield GaugeMetricFamily(
            "mbuild_requests_waiting", "Requests waiting to join the batch.", stats.waiting
        )
        yield GaugeMetricFamily(
            "mbuild_requests_paused",
            "Requests that wait for their reader.",
            self._loop.paused_requests,
        )
        yield GaugeMetricFamily(
            "mbuild_requests_preparing", "HTTP requests being prepared.", self._queue.preparing
        )
        yield GaugeMetricFamily(
            "mbuild_request_bytes", "Memory that open requests hold.", self._request_memory.used
        )
        yield GaugeMetricFamily(
            "mbuild_reply_bytes", "Memory that unfinished replies hold.", self._reply_memory.used
        )
        yield GaugeMetricFamily("mbuild_kv_pages", "Pages in the KV cache.", stats.total_pages)
        yield GaugeMetricFamily(
            "mbuild_kv_pages_used", "KV cache pages that requests hold.", stats.used_pages
        )
        yield CounterMetricFamily(
            "mbuild_preemptions",
            "Requests preempted because the KV cache was full.",
            stats.preemptions,
        )
        yield CounterMetricFamily(
            "mbuild_encoded_images",
            "Images encoded because they were not in the cache.",
            stats.encoded_images,
        )

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(
            f"mbuild_{name}_seconds", text, buckets=_LATENCY_BUCKETS, registry=self.registry
        )

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"mbuild_{name}", text, labels, registry=self.registry)
