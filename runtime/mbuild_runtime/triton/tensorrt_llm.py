"""Translates the inputs of Triton's TensorRT-LLM backend into the vLLM fields that do the same."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.prompt_encoder import require_tokenizer
from mbuild_runtime.errors import InputError, in_field, require_number
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.protocol.sampling_params import checked_texts

UNSUPPORTED = {
    "decoder_text_input": "the model has no text encoder",
    "image_input": "send images as image, or inside messages",
    "lora_config": "an engine holds one model",
    "lora_task_id": "an engine holds one model",
    "lora_weights": "an engine holds one model",
    "prompt_embedding_table": "a prompt must be text",
    "return_context_logits": "logits are not returned",
    "return_generation_logits": "logits are not returned",
}
"""The inputs that would change the reply, and the reason that each is refused."""

_ALIASES = {"num_return_sequences": "n", "min_length": "min_tokens"}
_GUIDE_KINDS = {"json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}


class _Fields(Struct):
    stop_words: str | list[Any] = ""
    end_id: Annotated[int, Meta(ge=-1)] | None = None
    pad_id: int | None = None
    """This has no effect, because no output is padded."""
    embedding_bias_words: str | list[Any] = ""
    embedding_bias_weights: float | list[Any] = []
    guided_decoding_guide_type: Literal["", "json", "json_schema", "regex", "ebnf_grammar"] = ""
    guided_decoding_guide: Any = None
    return_log_probs: bool = False


class _SharedFields(Struct):
    """The fields of vLLM's that the translation adds to, or whose values differ."""

    stop: str | list[Any] = []
    stop_token_ids: list[Any] | Literal[""] = []
    bad_words: str | list[Any] = []
    top_p: float | None = None


@dataclass(frozen=True)
class TensorRtLlmOptions:
    """What the translated body cannot say."""

    end_id: int | None
    return_log_probs: bool


def translate_inputs(body: RequestBody, processor: InputProcessor) -> TensorRtLlmOptions:
    """Replaces TensorRT-LLM's fields in `body` with vLLM's."""
    for alias, name in _ALIASES.items():
        body.rename(alias, name)
    fields, shared = body.read(_Fields), body.read(_SharedFields)
    if shared.top_p:  # TensorRT-LLM's 0 means that it is not set
        body.put("top_p", shared.top_p)
    body.put("bad_words", _words(shared.bad_words))
    _translate_stops(body, fields, shared, processor)
    if biases := _embedding_bias(fields, processor):
        body.put("logit_bias", biases, spelling="embedding_bias_words")
    if kind := fields.guided_decoding_guide_type:
        if kind != "json" and not fields.guided_decoding_guide:
            raise InputError(f"guided_decoding_guide_type {kind} needs a guided_decoding_guide")
        guide = {_GUIDE_KINDS[kind]: fields.guided_decoding_guide} if kind != "json" else {}
        output = guide or {"json_object": True}
        body.put("structured_outputs", output, spelling="guided_decoding_guide")
    elif fields.guided_decoding_guide:
        raise InputError("guided_decoding_guide needs a guided_decoding_guide_type")
    return TensorRtLlmOptions(fields.end_id, fields.return_log_probs)


def _translate_stops(
    body: RequestBody, fields: _Fields, shared: _SharedFields, processor: InputProcessor
) -> None:
    """A stop word stays in the text, and `end_id` takes the place of the model's end tokens."""
    stops = [shared.stop] if isinstance(shared.stop, str) else shared.stop
    stop_tokens = list(shared.stop_token_ids)
    for word in checked_texts("stop_words", _words(fields.stop_words), like="stop"):
        tokenizer = require_tokenizer(processor.tokenizer, "stop_words")
        tokens = tokenizer.encode(word, add_special_tokens=False)
        if len(tokens) == 1 and tokenizer.control_text(tokens[0]):
            stop_tokens += tokens  # a control token has no text to match
        else:
            stops.append(word)
            body.set_default("include_stop_str_in_output", True)
    if fields.end_id is not None:
        end_tokens = [] if fields.end_id == -1 else [fields.end_id]
        with in_field("end_id"):
            stop_tokens += processor.admission.token_ids("end_id", end_tokens)
        if fields.end_id not in processor.admission.spec.eos_token_ids:
            body.set_default("ignore_eos", True)
    body.put("stop", stops)
    body.put("stop_token_ids", stop_tokens)


def _embedding_bias(fields: _Fields, processor: InputProcessor) -> dict[str, float]:
    """Returns the `logit_bias` that adds each word's weight to every one of its tokens."""
    name, weights = "embedding_bias_words", fields.embedding_bias_weights
    words = checked_texts(name, _words(fields.embedding_bias_words), like="bad_words")
    weights = weights if isinstance(weights, list) else [weights]
    if len(words) != len(weights):
        raise InputError(f"{name} and embedding_bias_weights must have the same length")
    biases: dict[str, float] = defaultdict(float)
    for word, weight in zip(words, weights, strict=True):
        weight = require_number("each of embedding_bias_weights", weight, -1e30, 1e30)
        for token in require_tokenizer(processor.tokenizer, name).encode(word, False):
            biases[str(token)] += weight
    return biases


def _words(value: str | list[Any]) -> list[Any]:
    """Clients send an empty string, alone or in a list, to mean that there are no words."""
    return [word for word in ([value] if isinstance(value, str) else value) if word != ""]
