"""Turns requests into jobs: it checks limits, encodes prompts, and compiles bans and grammars."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mbuild_runtime.chat.output_parser import OutputFormat
from mbuild_runtime.engine.admission import Admission
from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.prompt_encoder import (
    Prompt,
    PromptEncoder,
    first_call_token,
    require_tokenizer,
)
from mbuild_runtime.engine.token_bans import TokenBans
from mbuild_runtime.errors import InputError, in_field
from mbuild_runtime.grammar.compiler import GrammarCompiler
from mbuild_runtime.grammar.matcher import CompiledGrammar
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.protocol.requests import ChatRequest, CompletionRequest, Request
from mbuild_runtime.protocol.sampling_params import SamplingParams, with_defaults, with_seed
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.utils.cancellation import raise_if_cancelled
from mbuild_runtime.utils.log import warn_once

_SEED_STRIDE = 0x9E3779B97F4A7C15  # large and odd: seed 1's second reply is not seed 2's first


@dataclass(frozen=True)
class _Sampling:
    """The parts of a job that do not depend on its prompt."""

    params: SamplingParams
    stop_tokens: frozenset[int]
    bans: TokenBans | None


class InputProcessor:
    """Prepares requests on the caller's thread. Any number of threads may use it at once."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        admission: Admission,
        sources: ImageSources,
        grammars: GrammarCompiler,
        sampling_defaults: Mapping[str, int | float],
    ) -> None:
        self._prompts, self._grammars = PromptEncoder(tokenizer, admission, sources), grammars
        self._prompts_of_any_length = PromptEncoder(tokenizer, admission, sources, must_fit=False)
        self.tokenizer, self.admission = tokenizer, admission
        self.sampling_defaults = sampling_defaults

    def warm_up(self) -> None:
        """Loads the tokenizer and the grammars' token trie, so that no request waits for them."""
        if self.tokenizer:
            self.tokenizer.warm_up()
            self._grammars.warm_up()

    def tokenize(self, request: Request) -> list[int]:
        """Returns the ids of the request's prompt, and compiles no grammar. It may block.

        The prompt may be empty, or longer than the context. Its text may have 4,194,304
        characters, or more if that is at most twice the context's tokens.
        """
        if isinstance(request, CompletionRequest):
            return self._prompts_of_any_length.completion(request).tokens
        return self._prompts_of_any_length.chat(request).tokens

    def process(self, request: Request) -> list[Job]:
        """Returns a job for each of the request's `n` replies. It may block for seconds."""
        if isinstance(request, CompletionRequest):
            return self.process_completions([request])
        job = self._chat_job(request)
        return [_reseeded(job, index) for index in range(request.n)]

    def process_completions(self, requests: Sequence[CompletionRequest]) -> list[Job]:
        """Returns the jobs of every request. Requests that share `params` share its preparation.

        Every prompt is checked before any grammar is compiled.
        """
        distinct = {id(request.params): request for request in requests}
        samplings = {
            key: self._sampling(request.params, request.exact_bad_words)
            for key, request in distinct.items()
        }
        firsts = []
        for request in requests:
            raise_if_cancelled()
            prompt = self._prompts.completion(request)
            firsts.append(self._job(prompt, samplings[id(request.params)]))
        grammars = {key: self._answer_grammar(each.params) for key, each in samplings.items()}
        jobs = []
        for request, first in zip(requests, firsts, strict=True):
            job = replace(first, grammar=grammars[id(request.params)])
            jobs += [_reseeded(job, index) for index in range(request.n)]
        return jobs

    def _chat_job(self, request: ChatRequest) -> Job:
        tokenizer = require_tokenizer(self.tokenizer, "messages")
        use, params = request.tool_use, request.params
        if use.tools and use.mode == "none" and (first := first_call_token(tokenizer)) is not None:
            params = replace(params, logit_bias={**params.logit_bias, first: -math.inf})
        params = _with_effort(params, request, tokenizer)
        sampling = self._sampling(params, request.exact_bad_words)
        prompt = self._prompts.chat(request)
        starts_afresh = not request.messages[-1].unfinished and not params.structured_output_field
        output_format = OutputFormat(
            tokenizer.call_format,
            {prompt.tool_names[tool.name]: tool.name for tool in use.callable},
            thinking=_is_thinking(prompt.tokens, tokenizer),
            leading_space=tokenizer.adds_leading_space and starts_afresh,
            tags=tokenizer.call_tags if use.callable else None,
            free_text=not params.structured_output_field,
        )
        job = replace(self._job(prompt, sampling), output_format=output_format)
        raise_if_cancelled()
        if use.callable:
            grammar = self._grammars.for_calls(use, prompt.tool_names, tokenizer, params)
            return replace(job, grammar=grammar)
        return replace(job, grammar=self._answer_grammar(params))

    def _job(self, prompt: Prompt, sampling: _Sampling) -> Job:
        job = Job(
            prompt.tokens,
            sampling.params,
            self.admission.max_tokens(len(prompt.tokens), sampling.params),
            sampling.stop_tokens,
            images=prompt.images,
            truncated=prompt.truncated,
            bans=sampling.bans,
        )
        self.admission.check_images(job)
        return job

    def _answer_grammar(self, params: SamplingParams) -> CompiledGrammar | None:
        raise_if_cancelled()
        return self._grammars.for_answer(params) if params.structured_output_field else None

    def _sampling(self, params: SamplingParams, exact_bad_words: bool) -> _Sampling:
        if params.stop:
            require_tokenizer(self.tokenizer, "stop strings")
        if field := params.structured_output_field:
            require_tokenizer(self.tokenizer, field)
        self.admission.check_params(params)
        every_stop = frozenset((*params.stop_token_ids, *self.admission.spec.eos_token_ids))
        return _Sampling(
            with_defaults(params, self.sampling_defaults),
            frozenset(params.stop_token_ids) if params.ignore_eos else every_stop,
            self._bans(params, every_stop, exact_bad_words),
        )

    def _bans(self, params: SamplingParams, stops: frozenset[int], exact: bool) -> TokenBans | None:
        has_budget = params.thinking_token_budget is not None
        if not (params.allowed_token_ids or params.bad_words or params.min_tokens or has_budget):
            return None
        sequences = [s for word in params.bad_words for s in self._spellings(word, exact)]
        bans = TokenBans(params, self.admission.spec.vocab_size, stops, sequences)
        impossible = [token for token, bias in params.logit_bias.items() if bias == -math.inf]
        if params.allowed_token_ids and not (bans.allowed & ~bans.only(impossible)).any():
            raise InputError(
                "allowed_token_ids holds only tokens that the request bans in another field",
                field="allowed_token_ids",
            )
        return bans

    @in_field("bad_words")
    def _spellings(self, word: str, exact: bool) -> list[list[int]]:
        """Returns a bad word's tokens. Unless `exact`, that is both with a space before and not."""
        tokenizer, bare = require_tokenizer(self.tokenizer, "bad_words"), word.lstrip() or word
        texts = [word] if exact else [bare, f" {bare}"]
        sequences = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        if tokenizer.adds_leading_space and not exact:
            sequences.append(tokenizer.encode_literal(bare))
        return [self.admission.token_ids("bad_words", tokens) for tokens in sequences if tokens]


def _with_effort(
    params: SamplingParams, request: ChatRequest, tokenizer: Tokenizer
) -> SamplingParams:
    """An effort of none allows no thinking, even where the prompt cannot say so."""
    effort = request.options.reasoning_effort if tokenizer.can_think else None
    if effort == "none" and params.thinking_token_budget is None:
        return replace(params, thinking_token_budget=0)
    is_constrained = params.structured_output_field or request.tool_use.mode == "required"
    if is_constrained and effort not in (None, "none"):
        warn_once("structured output and required calls have no thinking, at any reasoning_effort")
    return params


def _reseeded(job: Job, index: int) -> Job:
    """Gives each of a seeded request's replies its own seed."""
    if index == 0 or job.params.seed is None:
        return job
    seed = (int(job.params.seed) + index * _SEED_STRIDE) % 2**64
    return replace(job, params=with_seed(job.params, seed))


def _is_thinking(prompt: list[int], tokenizer: Tokenizer) -> bool:
    """Returns whether the prompt ends inside a [THINK] block, which any control token ends."""
    think = tokenizer.call_format.think if tokenizer.call_format else None
    return (
        think is not None and next(filter(tokenizer.control_text, reversed(prompt)), None) == think
    )
