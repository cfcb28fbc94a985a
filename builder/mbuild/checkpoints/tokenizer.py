"""Copies a checkpoint's tokenizer and chat template into the engine folder."""

import json
from pathlib import Path
from typing import Any

from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.tekken_from_json import tekken_from
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.tokenizer.choose import HUGGING_FACE, TEKKEN, TEMPLATE, open_tokenizer
from mbuild_runtime.utils.json_file import read_json_object, refuse_lfs_pointer


def copy_tokenizer(checkpoint: Path, destination: Path, chat_template: Path | None = None) -> None:
    # Tekken first: some of Mistral's tokenizer.json files split text differently from training.
    name = next((name for name in (TEKKEN, HUGGING_FACE) if (checkpoint / name).is_file()), None)
    if name is None:
        note(f"there is no {TEKKEN} or {HUGGING_FACE}, so the engine will take token ids only")
        return
    content = read_json_object(checkpoint / name)
    destination.mkdir()
    try:
        files = {name: content} if name == TEKKEN else _from_tokenizer_json(checkpoint, content)
        for file, kept in files.items():
            (destination / file).write_text(json.dumps(kept, separators=(",", ":")))
        open_tokenizer(destination)
    except (MbuildError, OSError):
        raise
    except Exception as error:  # tokenizers raises the base class
        raise MbuildError(f"{checkpoint / name} is not a usable tokenizer: {error!r}") from None


def _from_tokenizer_json(checkpoint: Path, content: dict[str, Any]) -> dict[str, dict[str, Any]]:
    template = _template(checkpoint)
    if tekken := tekken_from(content, template):
        note(f"{HUGGING_FACE} is Mistral's Tekken {tekken['config']['version']}")
        return {TEKKEN: tekken}
    variables = _named_tokens(checkpoint)
    return {HUGGING_FACE: content, TEMPLATE: {"source": template, "variables": variables}}


def end_tokens(checkpoint: Path) -> list[int]:
    """Returns the EOS tokens named outside the config, since chat fine-tunes often add one."""
    tokens = []
    if (path := checkpoint / "generation_config.json").is_file():
        fields = Fields.read(path)
        tokens = [
            fields.as_count("eos_token_id", t, minimum=0) for t in fields.items("eos_token_id")
        ]
    if not (checkpoint / TEKKEN).is_file() and (name := _named_tokens(checkpoint).get("eos_token")):
        added = _optional(checkpoint / HUGGING_FACE).get("added_tokens") or []
        tokens += [token["id"] for token in added if token["content"] == name]
    return tokens


def _template(checkpoint: Path) -> str | None:
    if (path := checkpoint / "chat_template.jinja").is_file():
        refuse_lfs_pointer(path, path.read_bytes())
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise MbuildError(f"{path} is not UTF-8: {error}") from None
    for file in ("chat_template.json", "tokenizer_config.json"):
        match _optional(checkpoint / file).get("chat_template"):
            case str(source):
                return source
            case list(named):
                return next((t["template"] for t in named if t["name"] == "default"), None)
    return None


def _named_tokens(checkpoint: Path) -> dict[str, str]:
    """Returns the variables that a chat template can use, such as `bos_token`."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in _optional(checkpoint / file).items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
