"""One planned step with its requests, from the plan until the commit."""

from collections.abc import Mapping, Sequence
from typing import Any

from mbuild_runtime import _core
from mbuild_runtime.engine.request_state import Event, RequestState, is_last
from mbuild_runtime.executors.interface import Sample
from mbuild_runtime.grammar.matcher import GrammarMatcher
from mbuild_runtime.utils.arrays import Mask


class Batch:
    """Tracks which of a step's requests sample next, and collects their tokens and events."""

    def __init__(self, step: _core.Step, requests: Mapping[int, RequestState]) -> None:
        self.step, self.request_ids = step, step.requests
        self._spans = step.sample_spans()
        self.sampling = [requests[request_id] for request_id in self._spans]
        """The requests that are due a sample. An unfinished prefill is not among them."""
        self.events: list[tuple[RequestState, Event]] = []
        self._tokens: dict[int, list[int]] = {request_id: [] for request_id in self.request_ids}
        self._num_logit_rows = len(step.sample_rows)
        draft_counts = step.draft_counts
        if any(draft_counts):
            for request_id, count in zip(self.request_ids, draft_counts, strict=True):
                if count:
                    requests[request_id].start_verifying(count)

    def samplers(self) -> list[Any]:
        return [request.sampler for request in self.sampling]

    def matchers(self) -> list[GrammarMatcher]:
        """Returns the matchers that constrain the next token of a sampling request."""
        return [
            m for request in self.sampling if request.matcher and (m := request.active_matcher())
        ]

    def drop_late_requests(self) -> list[RequestState]:
        """Removes the sampling requests whose masks have not come, and returns them."""
        late = [r for r in self.sampling if (m := r.active_matcher()) and not m.is_ready]
        for request in late:
            self.sampling.remove(request)
            request.draft_tokens.clear()
        return late

    def masks(self) -> list[Mask]:
        """Returns each sampling request's mask, from its grammar and its own restrictions."""
        return [r.restrict(r.matcher.mask if r.matcher else None) for r in self.sampling]

    def logit_rows(self) -> list[int] | None:
        """Returns the row of the logits for each sampling request, or None if that is every row."""
        if len(self.sampling) == self._num_logit_rows:
            return None
        # A request's rows end with one for each draft token that is still to be verified.
        return [self._spans[r.id][1] - 1 - len(r.draft_tokens) for r in self.sampling]

    def record(self, samples: Sequence[Sample], scheduler: _core.Scheduler) -> None:
        """Gives each sampling request its token. Those that accept a draft token keep sampling."""
        sampled, self.sampling = self.sampling, []
        for request, sample in zip(sampled, samples, strict=True):
            token = sample.token
            self._tokens[request.id].append(token)
            if request.ended:  # it has finished or been cancelled since the plan
                continue
            if not request.tokens:
                request.cached_tokens = scheduler.cached_tokens(request.id)
            accepted = request.verify(token) if request.draft_tokens else False
            event = request.advance(sample)
            self.events.append((request, event))
            if accepted and not is_last(event):
                self.sampling.append(request)

    def new_tokens(self) -> list[list[int]]:
        """Returns each sequence's sampled tokens, in the order that the scheduler commits them."""
        return list(self._tokens.values())
