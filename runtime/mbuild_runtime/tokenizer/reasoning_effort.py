"""Fits the `reasoning_effort` of a request to the values that a model was trained on."""

import re
from collections.abc import Sequence
from dataclasses import replace

from mbuild_runtime.errors import InputError, brief_repr
from mbuild_runtime.protocol.prompt_options import EFFORTS, PromptOptions
from mbuild_runtime.utils.log import warn_once

_TEMPLATES_CHECK = re.compile(r"\breasoning_effort\s+not\s+in\s+\[([^]]*)\]")


def efforts_of_template(source: str) -> tuple[str, ...] | None:
    """Returns a template's `Tokenizer.reasoning_efforts`. Mistral's list theirs in a check."""
    if "reasoning_effort" not in source:
        return None
    check = _TEMPLATES_CHECK.search(source)
    listed = tuple(re.findall(r"\w+", check[1])) if check else ()
    return listed if set(listed) <= set(EFFORTS) else ()


def with_models_effort(options: PromptOptions, listed: Sequence[str] | None) -> PromptOptions:
    """Replaces an effort that is not `listed` by the nearest that is, or the higher of two."""
    effort = options.reasoning_effort
    if listed is None and effort not in (None, "none"):
        warn_once("reasoning_effort has no effect, since this model's prompt has no such setting")
    if not listed or effort is None or effort in listed:
        return options
    if effort not in EFFORTS:
        raise InputError(
            f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {brief_repr(effort)}",
            field="reasoning_effort",
        )
    rank = EFFORTS.index
    nearest = min(listed, key=lambda each: (abs(rank(each) - rank(effort)), -rank(each)))
    warn_once(f"reasoning_effort {effort} runs as {nearest}: this model has {', '.join(listed)}")
    variables = {**options.chat_template_kwargs, "reasoning_effort": nearest}
    return replace(options, chat_template_kwargs=variables)
