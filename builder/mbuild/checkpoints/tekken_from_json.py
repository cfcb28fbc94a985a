"""Recovers tekken.json from a Mistral checkpoint that has only tokenizer.json.

Prompts and tool calls are then encoded as for a checkpoint that ships tekken.json.
"""

import base64
import re
from typing import Any

from mbuild_runtime.tokenizer.hugging_face import BYTE_OF
from mbuild_runtime.tokenizer.reasoning_effort import efforts_of_template

# Every Tekken version splits text by this pattern, whatever its tokenizer.json states.
PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONTROLS = 1000
_NEEDED = {"<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]"}


def tekken_from(tokenizer: dict[str, Any], template: str) -> dict[str, Any] | None:
    """Returns the content of tekken.json, or None if the tokenizer is not Tekken.

    A fine-tune with a larger vocabulary also gives None.
    """
    added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}
    if not set(added.values()) >= _NEEDED:
        return None
    pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()}
    texts = [pieces.get(token, "\0") for token in range(_CONTROLS, max(pieces) + 1)]
    if max(added) >= _CONTROLS or not all(c in BYTE_OF for text in texts for c in text):
        return None
    ranks = [bytes(BYTE_OF[c] for c in text) for text in texts]
    if ranks[:256] != [bytes([byte]) for byte in range(256)]:
        return None

    controls = [added.get(token, f"<SPECIAL_{token}>") for token in range(_CONTROLS)]
    version = _version(set(controls), template)
    return {
        "config": {
            "pattern": PATTERN,
            "num_vocab_tokens": len(ranks),
            "default_vocab_size": _CONTROLS + len(ranks),
            "default_num_special_tokens": _CONTROLS,
            "version": version,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(data).decode(), "token_str": None}
            for rank, data in enumerate(ranks)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(controls)
        ],
    } | ({"model_settings_builder": _settings(template)} if version == "v15" else {})


def _settings(template: str) -> dict[str, Any]:
    """Takes the efforts from the template, or else those of Small 4 and Medium 3.5."""
    values = efforts_of_template(template) or ("none", "high")
    stated = re.search(r"""set reasoning_effort = ['"](\w+)['"]""", template)
    default = stated[1] if stated and stated[1] in values else values[0]
    effort = {"type": "enum", "accepts_none": True, "default": default, "values": values}
    schema = {"json_schema": {"type": "json_schema"}} if '"json_schema": ' in template else {}
    return {"reasoning_effort": effort} | schema


def _version(controls: set[str], template: str) -> str:
    """Infers the version from the control tokens, or from the template if they are ambiguous."""
    if "[ARGS]" not in controls:
        in_use = "[SYSTEM_PROMPT]" in controls and "[SYSTEM_PROMPT]" in (template or controls)
        return "v7" if in_use else "v3"
    if "[MODEL_SETTINGS]" in controls and "[MODEL_SETTINGS]" in (template or controls):
        return "v15"
    if "[ARGS]" in template:
        return "v11" if "[CALL_ID]" in template else "v13"
    return "v13" if "[THINK]" in controls else "v11"
