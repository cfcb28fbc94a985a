"""Turns a request's text, token ids or messages into a prompt, and truncates it on request."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from mbuild_runtime.chat.normalize import normalize, tool_names
from mbuild_runtime.engine.admission import Admission
from mbuild_runtime.errors import InputError, in_field, past_context, prompt_too_long, require_text
from mbuild_runtime.images.placement import MAX_IMAGES, ImagePlacement, place
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.protocol.messages import ImagePart, Message
from mbuild_runtime.protocol.prompt_options import PromptOptions, ReplyForm
from mbuild_runtime.protocol.requests import ChatRequest, CompletionRequest
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.tokenizer.reasoning_effort import with_models_effort
from mbuild_runtime.utils.cancellation import raise_if_cancelled

if TYPE_CHECKING:
    from mbuild_runtime.images.loader import ImageLoader, InputImage

_HUGE_PROMPT_CHARACTERS, _CHUNK_CHARACTERS = 2**20, 2**14
_HUGE_TEXT_CHARACTERS = 2**22
"""The limit on a text that need not fit the context, because it is truncated or only tokenized."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    truncated: bool
    images: Sequence[ImagePlacement] = ()
    tool_names: Mapping[str, str] = field(default_factory=dict)
    """The name that the model sees for each tool."""


class PromptEncoder:
    """Measures each input before it does the slow work on it.

    Unless `must_fit`, a prompt may be empty or longer than the context, since it will not run.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        admission: Admission,
        sources: ImageSources,
        *,
        must_fit: bool = True,
    ) -> None:
        self._tokenizer, self._admission, self._sources = tokenizer, admission, sources
        self._must_fit = must_fit

    def completion(self, request: CompletionRequest) -> Prompt:
        if request.suffix is None:
            return self._plain(request)
        with in_field("suffix"):
            tokenizer = require_tokenizer(self._tokenizer, "a suffix")
            if not tokenizer.has_fim:
                raise InputError(
                    "fill-in-the-middle needs one of Mistral's tokenizers with the [PREFIX] and "
                    "[SUFFIX] tokens, which this model lacks"
                )
            suffix = require_text("suffix", request.suffix)
            if not isinstance(request.prompt, str) or request.images:
                raise InputError("a prompt with a suffix must be text, with no token ids or images")
        with in_field("prompt"):
            prefix = require_text("the prompt", request.prompt)
            self._reject_huge_text(tokenizer, [prefix, suffix], request.params)
            tokens = tokenizer.encode_fim(prefix, suffix)
            tokens = tokens if request.add_special_tokens else tokens[1:]
            return self._finish(tokenizer, tokens, [], request.params)

    @in_field("prompt")
    def _plain(self, request: CompletionRequest) -> Prompt:
        values = request.prompt
        if isinstance(values, str):
            tokenizer = require_tokenizer(self._tokenizer, "text")
            self._reject_huge_text(tokenizer, [require_text("the prompt", values)], request.params)
            images = self._load_images(tokenizer, request.images)
            tokens = tokenizer.encode(values, request.add_special_tokens)
            return self._finish(tokenizer, tokens, images, request.params)
        if isinstance(values, bytes | bytearray | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"a prompt is a string or token ids, not {type(values).__name__}")
        if not isinstance(values, Sized):
            values = list(values)
        kept = self._kept_positions(len(values), request.params)
        tokens = self._admission.token_ids("the prompt", islice(values, kept.start, kept.stop))
        return Prompt(tokens, len(kept) < len(values))

    def chat(self, request: ChatRequest) -> Prompt:
        with in_field("messages"):
            tokenizer = require_tokenizer(self._tokenizer, "messages")
        options = replace(
            with_models_effort(request.options, tokenizer.reasoning_efforts),
            reply_form=_reply_form(request),
            json_schema=request.params.json_schema,
        )
        return self._conversation(tokenizer, request, options)

    @in_field("messages")
    def _conversation(
        self, tokenizer: Tokenizer, request: ChatRequest, options: PromptOptions
    ) -> Prompt:
        self._reject_huge_text(tokenizer, _texts(request.messages), request.params)
        messages, tools = normalize(request.messages), request.tool_use.tools
        if not request.tool_use.callable and first_call_token(tokenizer) is None:
            tools = []  # no token can be banned, so this is what keeps the model from calling one
        called = [call.name for message in messages for call in message.calls]
        names = tool_names([tool.name for tool in tools] + called)
        images = self._load_images(tokenizer, [image for m in messages for image in m.images])
        raise_if_cancelled()
        tokens = tokenizer.encode_chat(messages, tools, names, options)
        return replace(self._finish(tokenizer, tokens, images, request.params), tool_names=names)

    def _finish(
        self,
        tokenizer: Tokenizer,
        tokens: list[int],
        images: list["InputImage"],
        params: SamplingParams,
    ) -> Prompt:
        """Places the images among the tokens, and truncates the result."""
        placements: list[ImagePlacement] = []
        if images and tokenizer.image_tokens:
            tokens, placements = place(tokens, images, tokenizer.image_tokens)
        kept = self._kept_positions(len(tokens), params)
        checked = self._admission.token_ids("the prompt", tokens[kept.start : kept.stop])
        return Prompt(checked, len(kept) < len(tokens), _kept_images(placements, kept))

    def _kept_positions(self, length: int, params: SamplingParams) -> range:
        """Returns the positions that truncation keeps, once it has checked that they fit."""
        count = params.truncate_prompt_tokens or length
        count = min(self._admission.context - 1 if count == -1 else count, length)
        if self._must_fit:
            self._admission.check_length(count)
        return range(count) if params.truncation_side == "right" else range(length - count, length)

    def _load_images(self, tokenizer: Tokenizer, images: Sequence[ImagePart]) -> list["InputImage"]:
        if images and self._admission.spec.vision is None:
            raise InputError(f"{images[0].name} is an image, and this engine takes only text")
        if images and not tokenizer.image_tokens:
            raise InputError(
                f"{images[0].name} is an image, and this model's tokenizer has no [IMG] token"
            )
        if len(images) > MAX_IMAGES:
            raise InputError(f"{images[MAX_IMAGES].name} is past the limit of {MAX_IMAGES} images")
        loaded = []
        for image in images:
            raise_if_cancelled()
            loaded.append(self._image_loader.read(image.name, image.source))
        return loaded

    @cached_property
    def _image_loader(self) -> "ImageLoader":
        from mbuild_runtime.images.loader import ImageLoader

        assert self._admission.spec.vision is not None
        return ImageLoader(self._admission.spec.vision, self._sources)

    def _reject_huge_text(
        self, tokenizer: Tokenizer, texts: list[str], params: SamplingParams
    ) -> None:
        """Tokenizing megabytes takes seconds, so this stops once the text clearly cannot fit."""
        must_fit = self._must_fit and params.truncate_prompt_tokens is None
        huge = _HUGE_PROMPT_CHARACTERS if must_fit else _HUGE_TEXT_CHARACTERS
        if sum(map(len, texts)) <= huge:
            return
        text, tokens, context = "".join(texts), 0, self._admission.context
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            raise_if_cancelled()
            tokens += len(tokenizer.encode_literal(text[start : start + _CHUNK_CHARACTERS]))
            if tokens > 2 * context:
                if must_fit:
                    raise past_context(f"more than {tokens}", context)
                taker = "truncate_prompt_tokens" if self._must_fit else "the tokenizer"
                raise prompt_too_long(
                    f"it has {len(text):,} characters, and {taker} takes at most {huge:,}", context
                )


def require_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise InputError(f"this engine has no tokenizer, so it takes token ids, not {purpose}")
    return tokenizer


def first_call_token(tokenizer: Tokenizer) -> int | None:
    """Returns the token that starts the model's tool calls, unless that takes several."""
    if tokenizer.call_tags:
        return tokenizer.call_tags.opening
    return tokenizer.call_format.calls if tokenizer.call_format else None


def _reply_form(request: ChatRequest) -> ReplyForm:
    if request.tool_use.mode == "required":
        return "calls"
    return "text" if request.params.json_schema is None else "json"


def _texts(messages: list[Message]) -> list[str]:
    texts = []
    for message in messages:
        texts += [*message.texts, message.reasoning, message.call_id]
        texts += [text for call in message.calls for text in (call.id, call.name, call.arguments)]
    return texts


def _kept_images(placements: list[ImagePlacement], kept: range) -> list[ImagePlacement]:
    images = []
    for placement in placements:
        if kept.start <= placement.start and placement.end <= kept.stop:
            images.append(replace(placement, start=placement.start - kept.start))
        elif kept.start < placement.end and placement.start < kept.stop:
            raise InputError(
                f"truncate_prompt_tokens would cut through the image at tokens {placement.start} "
                f"to {placement.end - 1} of the prompt: keep all of the image, or none of it"
            )
    return images
