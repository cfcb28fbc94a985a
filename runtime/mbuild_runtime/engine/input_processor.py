"""Turns a request into jobs: it tokenizes, loads images, checks limits and compiles grammars."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from mbuild_runtime.chat.normalize import normalize, tool_names
from mbuild_runtime.chat.output_parser import OutputFormat
from mbuild_runtime.engine.admission import Admission
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import ContextError, InputError, in_field, require_text
from mbuild_runtime.grammar.compiler import GrammarCompiler
from mbuild_runtime.images.placement import MAX_IMAGES, ImagePlacement, place
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.protocol.messages import ImagePart
from mbuild_runtime.protocol.requests import ChatRequest, CompletionRequest, Request
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat

if TYPE_CHECKING:
    from mbuild_runtime.images.loader import ImageLoader, InputImage

_HUGE_PROMPT_CHARACTERS, _CHUNK_CHARACTERS = 2**20, 2**14
_SEED_STRIDE = 0x9E3779B97F4A7C15  # large and odd: seed 1's second reply is not seed 2's first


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
        self._sources, self._grammars = sources, grammars
        self.tokenizer, self.admission = tokenizer, admission
        self.sampling_defaults = sampling_defaults

    def warm_up(self) -> None:
        """Loads the tokenizer and the grammars' token trie, so that no request waits for them."""
        if self.tokenizer:
            self.tokenizer.encode_literal("a")
            self._grammars.warm_up()

    def process(self, request: Request) -> list[Job]:
        """Returns a job for each of the request's `n` replies. It may block for seconds."""
        if isinstance(request, ChatRequest):
            job = self._chat_job(request)
        else:
            job = self._completion_job(request)
        return [_reseeded(job, index) for index in range(request.n)]

    def _completion_job(self, request: CompletionRequest) -> Job:
        prompt = request.prompt
        if isinstance(prompt, str):
            tokenizer = self._require_tokenizer("text")
            with in_field("prompt"):
                self._reject_huge_prompt(tokenizer, [require_text("the prompt", prompt)])
                prompt = tokenizer.encode(prompt)
        elif isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
            raise InputError(f"a prompt is a string or token ids, not {type(prompt).__name__}")
        return self._job(prompt, request.params)

    def _chat_job(self, request: ChatRequest) -> Job:
        tokenizer = self._require_tokenizer("messages")
        call_format, use, params = tokenizer.call_format, request.tool_use, request.params
        if use.callable and not call_format:
            raise InputError(
                "tools need Mistral's Tekken tokenizer, and this model has another", field="tools"
            )
        prompt, images, names = self._encode_chat(tokenizer, request)
        if call_format is None:
            return self._job(prompt, params)

        if use.tools and use.mode == "none":
            params = replace(params, logit_bias={**params.logit_bias, call_format.calls: -math.inf})
        client_names = {names[tool.name]: tool.name for tool in use.callable}
        output_format = OutputFormat(call_format, client_names, _is_thinking(prompt, call_format))
        job = replace(self._job(prompt, params), output_format=output_format, images=images)
        self.admission.check_images(job)
        if use.callable:
            job = replace(job, grammar=self._grammars.for_calls(use, names, call_format, params))
        return job

    def _job(self, prompt: Iterable[int], params: SamplingParams) -> Job:
        if params.stop:
            self._require_tokenizer("stop strings")
        job = self.admission.check(prompt, params)
        if field := params.structured_output_field:
            self._require_tokenizer(field)
            return replace(job, grammar=self._grammars.for_answer(params))
        return job

    @in_field("messages")
    def _encode_chat(
        self, tokenizer: Tokenizer, request: ChatRequest
    ) -> tuple[list[int], list[ImagePlacement], dict[str, str]]:
        """Returns the prompt, its images, and the name that the model sees for each tool."""
        messages, tools = normalize(request.messages), request.tool_use.tools
        self._reject_huge_prompt(tokenizer, [text for m in messages for text in m.texts])
        called = [call.name for message in messages for call in message.calls]
        names = tool_names([tool.name for tool in tools] + called)
        images = self._load_images(tokenizer, [image for m in messages for image in m.images])
        prompt = tokenizer.encode_chat(messages, tools, names)
        placements: list[ImagePlacement] = []
        if images and tokenizer.image_tokens:
            prompt, placements = place(prompt, images, tokenizer.image_tokens)
        return prompt, placements, names

    def _load_images(self, tokenizer: Tokenizer, images: list[ImagePart]) -> list["InputImage"]:
        if images and self.admission.spec.vision is None:
            raise InputError(f"{images[0].name} is an image, and this engine takes only text")
        if images and not tokenizer.image_tokens:
            raise InputError(
                f"{images[0].name} is an image, which needs Mistral's Tekken tokenizer"
            )
        if len(images) > MAX_IMAGES:
            raise InputError(f"{images[MAX_IMAGES].name} is past the limit of {MAX_IMAGES} images")
        return [self._image_loader.read(image.name, image.source) for image in images]

    @cached_property
    def _image_loader(self) -> "ImageLoader":
        from mbuild_runtime.images.loader import ImageLoader

        assert self.admission.spec.vision is not None
        return ImageLoader(self.admission.spec.vision, self._sources)

    def _reject_huge_prompt(self, tokenizer: Tokenizer, texts: list[str]) -> None:
        """Tokenizing megabytes takes seconds, so this stops once the text clearly cannot fit."""
        if sum(map(len, texts)) < _HUGE_PROMPT_CHARACTERS:
            return
        text, tokens, context = "".join(texts), 0, self.admission.context
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            tokens += len(tokenizer.encode_literal(text[start : start + _CHUNK_CHARACTERS]))
            if tokens > 2 * context:
                raise ContextError(
                    f"the prompt has more than {tokens} tokens, and the context is {context}"
                )

    def _require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"this engine has no tokenizer, so it takes token ids, not {purpose}")
        return self.tokenizer


def _reseeded(job: Job, index: int) -> Job:
    """Gives each of a seeded request's replies its own seed."""
    if index == 0 or job.params.seed is None:
        return job
    seed = (job.params.seed + index * _SEED_STRIDE) % 2**64
    return replace(job, params=replace(job.params, seed=seed))


def _is_thinking(prompt: list[int], call_format: ToolCallFormat) -> bool:
    """Returns whether the prompt ends inside a [THINK] block."""
    for token in reversed(prompt):
        if token in (call_format.think, call_format.end_think):
            return token == call_format.think
    return False
