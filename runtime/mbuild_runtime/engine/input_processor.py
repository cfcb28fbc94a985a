"""From a caller's prompt or messages to a job: tokens, limits, grammar and reply format."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from mbuild_runtime.chat.normalize import normalize, tool_names
from mbuild_runtime.chat.output_parser import OutputFormat
from mbuild_runtime.engine.admission import Admission
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import ContextError, InputError, require_flag, require_text
from mbuild_runtime.grammar.matcher import GrammarCompiler
from mbuild_runtime.grammar.sources import answer_grammar, calls_grammar
from mbuild_runtime.images.placement import MAX_IMAGES, ImagePlacement, place
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.protocol.messages import ImagePart, read_messages
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.protocol.tools import read_tool_use
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat

if TYPE_CHECKING:
    from mbuild_runtime.images.loader import ImageLoader, InputImage

_VAST_CHARACTERS, _PIECE = 2**20, 2**14


class InputProcessor:
    """Its methods block while they tokenize and compile, and may run on any thread."""

    def __init__(
        self, tokenizer: Tokenizer | None, admission: Admission, sources: ImageSources
    ) -> None:
        self._sources = sources
        self.tokenizer, self.admission = tokenizer, admission
        spec = admission.spec
        self._grammars = (
            GrammarCompiler(tokenizer, spec.vocab_size, spec.eos_token_ids) if tokenizer else None
        )

    def warm_up(self) -> None:
        """Loads what the first text or grammar would otherwise wait for."""
        if self.tokenizer and self._grammars:
            self.tokenizer.encode_literal("a")
            self._grammars.token_trie()

    def completion(self, prompt: object, params: SamplingParams | None) -> Job:
        params = _checked(params)
        if isinstance(prompt, str):
            self._refuse_vast([require_text("the prompt", prompt)])
            prompt = self._tokenizer_for("text").encode(prompt)
        elif isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
            raise InputError(f"a prompt is a string or token ids, not {type(prompt).__name__}")
        if params.stop:
            self._tokenizer_for("stop strings")
        job = self.admission.check(prompt, params)
        if answer := answer_grammar(params):
            self._tokenizer_for(answer[0])
            assert self._grammars is not None
            return replace(job, grammar=self._grammars.compile(*answer))
        return job

    def chat(
        self,
        messages: object,
        params: SamplingParams | None,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: object = True,
        continue_final_message: object = False,
    ) -> Job:
        tokenizer, params = self._tokenizer_for("messages"), _checked(params)
        form, use = tokenizer.call_format, read_tool_use(tools, tool_choice, parallel_tool_calls)
        if use.callable and not form:
            raise InputError(
                "tools need a model with Mistral's Tekken tokenizer, and this has another"
            )
        continuing = require_flag("continue_final_message", continue_final_message)
        conversation = normalize(read_messages(messages, continuing))
        self._refuse_vast([text for message in conversation for text in message.texts])
        called = (call.name for message in conversation for call in message.calls)
        names = tool_names([*(tool.name for tool in use.tools), *called])
        pictures = self._pictures([image for message in conversation for image in message.images])
        prompt = tokenizer.encode_chat(conversation, use.tools, names)
        images: list[ImagePlacement] = []
        if pictures and tokenizer.image_tokens:
            prompt, images = place(prompt, pictures, tokenizer.image_tokens)
        if form is None:
            return self.completion(prompt, params)

        if use.tools and use.mode == "none":
            params = replace(params, logit_bias={**params.logit_bias, form.calls: -math.inf})
        restored = {names[tool.name]: tool.name for tool in use.callable}
        reply = OutputFormat(form, restored, _ends_thinking(prompt, form))
        job = replace(self.completion(prompt, params), output_format=reply, images=images)
        self.admission.check_images(job)
        if not use.callable:
            return job
        answer = answer_grammar(params) if use.mode == "auto" else None
        grammars = calls_grammar(use, names, form, answer and answer[1])
        free_text = use.mode == "auto" and not answer
        assert self._grammars is not None
        rule = self._grammars.compile("tools", grammars, form.calls if free_text else None)
        return replace(job, grammar=rule)

    def _pictures(self, images: list[ImagePart]) -> list["InputImage"]:
        if images and self.admission.spec.vision is None:
            raise InputError(f"{images[0].name} is an image, and this engine takes only text")
        if images and not self._tokenizer_for("images").image_tokens:
            raise InputError(
                f"{images[0].name} is an image, which needs Mistral's Tekken tokenizer"
            )
        if len(images) > MAX_IMAGES:
            raise InputError(f"{images[MAX_IMAGES].name} is past the limit of {MAX_IMAGES} images")
        return [self._picture_reader.read(image.name, image.source) for image in images]

    @cached_property
    def _picture_reader(self) -> "ImageLoader":
        from mbuild_runtime.images.loader import ImageLoader

        assert self.admission.spec.vision is not None
        return ImageLoader(self.admission.spec.vision, self._sources)

    def _refuse_vast(self, texts: list[str]) -> None:
        """Tokenizing megabytes takes seconds, so count only until the answer is clear."""
        if sum(map(len, texts)) < _VAST_CHARACTERS:
            return
        text, tokens, context = "".join(texts), 0, self.admission.context
        for start in range(0, len(text), _PIECE):
            tokens += len(self._tokenizer_for("text").encode_literal(text[start : start + _PIECE]))
            if tokens > 2 * context:
                raise ContextError(
                    f"the prompt has more than {tokens} tokens, and the context is {context}"
                )

    def _tokenizer_for(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"this engine has no tokenizer, so it takes token ids, not {purpose}")
        return self.tokenizer


def _checked(params: SamplingParams | None) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise InputError(f"params must be SamplingParams, not {type(params).__name__}")
    return params or SamplingParams()


def _ends_thinking(prompt: list[int], form: ToolCallFormat) -> bool:
    marks = (token for token in reversed(prompt) if token in (form.think, form.end_think))
    return form.think is not None and next(marks, None) == form.think
