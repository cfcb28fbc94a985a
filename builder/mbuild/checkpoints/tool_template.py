"""Finds the second chat template that some checkpoints have, for conversations with tools."""

from collections.abc import Mapping
from pathlib import Path

from jinja2 import TemplateSyntaxError

from mbuild.checkpoints.chat_template import read_template_file
from mbuild.utils.progress import note
from mbuild_runtime.tokenizer.template import ChatTemplate
from mbuild_runtime.utils.json_file import read_json_object


def find_tool_template(default: Path, variables: Mapping[str, str]) -> str:
    """Returns the template that transformers names "tool_use" beside `default`, or else ""."""
    source = _read_source(default)
    try:
        _ = ChatTemplate(source, variables).compiled
    except TemplateSyntaxError as error:
        note(f"the tool_use template is not used: line {error.lineno}: {error.message}")
        return ""
    return source


def _read_source(default: Path) -> str:
    beside = default.parent / "additional_chat_templates/tool_use.jinja"
    if default.name == "chat_template.jinja" and beside.is_file():
        return read_template_file(beside).source
    named = read_json_object(default).get("chat_template") if default.suffix == ".json" else None
    for entry in named if isinstance(named, list) else ():
        match entry:
            case {"name": "tool_use", "template": str(source)}:
                return source
    return ""
