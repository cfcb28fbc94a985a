"""Checks a request's grammar before the request runs, by compiling it in a worker."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mbuild_runtime.errors import InputError, in_field
from mbuild_runtime.grammar.matcher import CompiledGrammar, Trigger, tag_trigger, token_trigger
from mbuild_runtime.grammar.pool import WorkerPool, readable
from mbuild_runtime.grammar.request import GrammarRequest, describe_answer, describe_calls
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.protocol.tools import ToolUse
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.utils.cancellation import raise_if_cancelled
from mbuild_runtime.utils.log import warn_once

_POLL_SECONDS = 0.05


class GrammarCompiler:
    """Starts no process until a request has a grammar, or until `warm_up`."""

    def __init__(self, tokenizer: Path, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._has_end_token = bool(end_tokens)
        self._pool = WorkerPool(tokenizer, vocabulary, list(end_tokens))

    def warm_up(self) -> None:
        if self._has_end_token:
            self._pool.wait_until_started()

    def close(self) -> None:
        self._pool.close()

    def for_answer(self, params: SamplingParams) -> CompiledGrammar:
        """Returns the grammar of a request that has structured output."""
        with in_field(params.structured_output_field):
            return self._compile(GrammarRequest(describe_answer(params)), None)

    def for_calls(
        self,
        use: ToolUse,
        names: Mapping[str, str],
        tokenizer: Tokenizer,
        params: SamplingParams,
    ) -> CompiledGrammar:
        """Under "auto", the reply may also be structured output, or else free text."""
        with in_field(params.structured_output_field):
            answer = describe_answer(params) if use.mode == "auto" else None
        free_text = use.mode == "auto" and not answer
        if tags := tokenizer.call_tags:
            trigger = tag_trigger(tags, tokenizer)
        else:
            assert tokenizer.call_format is not None
            trigger = token_trigger(tokenizer.call_format.calls)
        try:
            with in_field("tools"):
                calls = describe_calls(use, names, tokenizer)
                return self._compile(GrammarRequest(answer, calls), trigger if free_text else None)
        except InputError:
            if answer:
                self.for_answer(params)  # if the error is the answer's, this names its field
            raise

    def _compile(
        self, request: GrammarRequest, trigger: Callable[[], Trigger] | None
    ) -> CompiledGrammar:
        if not self._has_end_token:
            raise InputError(f"{request.field} cannot be enforced: this model has no end token")
        self._pool.wait_until_started()
        worker = self._pool.acquire(request)
        try:
            while (reply := worker.poll_loaded()) is None:
                raise_if_cancelled()
                readable([worker], _POLL_SECONDS)
        finally:
            self._pool.release(worker)
        if reply.error:
            raise InputError(reply.error)
        for warning in reply.warnings:
            warn_once(warning)
        return CompiledGrammar(self._pool, request, trigger)
