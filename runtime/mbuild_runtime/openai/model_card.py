"""Describes the served model for /v1/models, in the fields that each SDK reads."""

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.openai.wire import Json
from mbuild_runtime.protocol.sampling_params import SamplingParams


def model_card(name: str, created: int, processor: InputProcessor) -> Json:
    """Returns OpenAI's model object, with vLLM's `max_model_len` and Mistral's fields."""
    tokenizer, context = processor.tokenizer, processor.admission.context
    takes_images = tokenizer and tokenizer.image_tokens and processor.admission.spec.vision
    temperature = processor.sampling_defaults.get("temperature", SamplingParams.temperature)
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "mbuild",
        "max_model_len": context,
        "type": "base",
        "name": name,
        "aliases": [],
        "max_context_length": context,
        "default_model_temperature": temperature,
        "capabilities": {
            "completion_chat": tokenizer is not None and tokenizer.has_chat,
            "completion_fim": tokenizer is not None and tokenizer.has_fim,
            "function_calling": tokenizer is not None and tokenizer.has_chat,
            "reasoning": tokenizer is not None and tokenizer.can_think,
            "vision": bool(takes_images),
        },
    }
