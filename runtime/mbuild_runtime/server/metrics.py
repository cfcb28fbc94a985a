"""What /metrics reports."""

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

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]


class Metrics(Collector):
    def __init__(self, loop: StepLoop) -> None:
        self._loop = loop
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._first = self._histogram("time_to_first_token", "From a request's arrival.")
        self._between = self._histogram("inter_token_latency", "Between two steps of a reply.")
        self._prompt = self._counter("prompt_tokens", "Of finished replies.")
        self._cached = self._counter("prefix_cache_hit_tokens", "Prompt tokens not computed again.")
        self._generated = self._counter("generation_tokens", "Sampled tokens.")
        self._drafted = self._counter("drafted_tokens", "Guesses that were verified.")
        self._accepted = self._counter("accepted_tokens", "Guesses that were right.")
        self._finished = self._counter("requests_finished", "One for each choice.", "reason")
        self.refused = self._counter("requests_refused", "By HTTP status.", "status")

    def watcher(self, jobs: Sequence[Job], arrival: float) -> Callable[[int, Event], None]:
        latest: dict[int, float] = {}

        def watch(index: int, event: Event) -> None:
            if isinstance(event, MbuildError):
                self._finished.labels("error").inc()
                return
            now = time.monotonic()
            (self._between if index in latest else self._first).observe(
                now - latest.get(index, arrival)
            )
            latest[index] = now
            self._generated.inc(len(event.token_ids))
            if event.result:
                self._prompt.inc(len(jobs[index].prompt))
                self._cached.inc(event.result.cached_tokens)
                self._drafted.inc(event.result.drafted_tokens)
                self._accepted.inc(event.result.accepted_tokens)
                self._finished.labels(finish_reason(event.result)).inc()

        return watch

    def collect(self) -> Iterator[Metric]:
        stats = self._loop.stats
        yield GaugeMetricFamily("mbuild_requests_running", "In the batch.", stats.running)
        yield GaugeMetricFamily("mbuild_requests_waiting", "In the queue.", stats.waiting)
        yield GaugeMetricFamily("mbuild_kv_pages", "In the pool.", stats.total_pages)
        yield GaugeMetricFamily("mbuild_kv_pages_used", "Held by requests.", stats.used_pages)
        yield CounterMetricFamily("mbuild_preemptions", "For want of pages.", stats.preemptions)
        yield CounterMetricFamily("mbuild_encoded_images", "Not cached.", stats.encoded_images)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"mbuild_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"mbuild_{name}", text, labels, registry=self.registry)
