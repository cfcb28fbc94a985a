"""The control tokens with which a tokenizer version writes tool calls and reasoning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCallFormat:
    """The ids of a reply's control tokens. An id is None if this version lacks the token."""

    calls: int
    arguments: int | None
    """The id of [ARGS]. Without it, as in v2 to v7, the calls are one JSON list."""
    call_id: int | None
    think: int | None
    end_think: int | None


def choose_call_format(
    ids: Mapping[str, int], version: int | None, template: str
) -> ToolCallFormat | None:
    """Returns the format that a chat template writes calls in, or else that of Mistral's `version`.

    `ids` has the vocabulary's control tokens. The result is None if it has no such format.
    """
    if "[TOOL_CALLS]" not in ids:
        return None
    if "[TOOL_CALLS]" in template:
        has_arguments, has_id = "[ARGS]" in template, "[CALL_ID]" in template
    elif version is not None:
        has_arguments, has_id = version >= 11, version == 11
    else:
        return None
    can_think = {"[THINK]", "[/THINK]"} <= ids.keys() and (template or (version or 0) >= 13)
    return ToolCallFormat(
        calls=ids["[TOOL_CALLS]"],
        arguments=ids.get("[ARGS]") if has_arguments else None,
        call_id=ids.get("[CALL_ID]") if has_id else None,
        think=ids["[THINK]"] if can_think else None,
        end_think=ids["[/THINK]"] if can_think else None,
    )


def suits_mistrals_format(template: str) -> bool:
    """Returns whether a chat template lists tools, and asks for no other form of call."""
    has_other_form = "[TOOL_CALLS]" not in template and re.search(
        "tool_calls|<tool_call>", template
    )
    return bool(re.search(r"\btools\b", template)) and not has_other_form
