"""Copies a checkpoint's tokenizer and chat template into the engine folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mbuild.checkpoints import sentence_piece
from mbuild.checkpoints.chat_template import (
    check_template,
    find_template,
    named_tokens,
    read_template_file,
)
from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.tekken_from_json import tekken_from
from mbuild.checkpoints.tool_template import find_tool_template
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.tokenizer.base import BaseTokenizer
from mbuild_runtime.tokenizer.choose import (
    ADDED_TOKENS,
    HUGGING_FACE,
    SENTENCEPIECE,
    TEKKEN,
    TEMPLATE,
    open_tokenizer,
)
from mbuild_runtime.tokenizer.tekken import TekkenTokenizer
from mbuild_runtime.utils.json_file import read_json_object, refuse_lfs_pointer

_DEFAULT_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, as the files that an engine holds for it."""

    source: Path
    files: dict[str, bytes]
    mistral_version: str | None = None
    """A name such as "Tekken v7", if mistral-common can encode this model's conversations."""

    def write(self, destination: Path) -> BaseTokenizer:
        destination.mkdir()
        for name, content in self.files.items():
            (destination / name).write_bytes(content)
        with _reading(self.source):
            tokenizer = open_tokenizer(destination)
        assert tokenizer is not None
        return tokenizer


def copy_tokenizer(checkpoint: Path, destination: Path, chat_template: Path | None = None) -> None:
    """Copies the tokenizer, and says what will encode conversations.

    That is `chat_template` if it is given, or else mistral-common, or else the checkpoint's own.
    """
    chosen = read_template_file(chat_template) if chat_template else None
    template = chosen or find_template(checkpoint)
    vocabulary = read_vocabulary(checkpoint, template.source if template else "", bool(chosen))
    if vocabulary is None:
        missing = f"there is no {TEKKEN}, {HUGGING_FACE} or {SENTENCEPIECE}"
        if chosen:
            raise MbuildError(f"the chat template needs a tokenizer, and {missing}")
        note(f"{missing}, so the engine will take token ids only")
        return
    controls = vocabulary.write(destination).controls.ids

    if vocabulary.mistral_version and not chosen:
        used = f"prompts follow mistral-common: {vocabulary.source.name} is "
        used += f"Mistral's {vocabulary.mistral_version}"
        if template:
            used += f". The chat template in {template.path.name} is not used: to use it, add "
            used += f"--chat-template {template.path}"
        note(used)
    elif template:
        variables = {key: name for key, name in _DEFAULT_NAMES.items() if name in controls}
        variables |= named_tokens(checkpoint)
        check_template(template, variables, chosen=bool(chosen))
        content = {"source": template.source, "variables": variables}
        if tool_source := find_tool_template(template.path, variables):
            content["tool_source"] = tool_source
        (destination / TEMPLATE).write_bytes(_json(content))
        note(
            f"prompts follow the chat template in {template.path.name}, "
            f"with the tokens of {vocabulary.source.name}"
        )


def read_vocabulary(checkpoint: Path, template: str, chosen: bool) -> Vocabulary | None:
    """`template` is the source of a chat template, and `chosen` says that the user asked for it."""
    # Mistral's own file is first: some tokenizer.json files split text differently from training.
    path = _mistrals_file(checkpoint)
    if path and not (chosen and _needs_other_tokens(checkpoint, path, template)):
        with _reading(path):
            return _from_tekken(path) if path.name == TEKKEN else _from_model(path, template)
    if (path := checkpoint / HUGGING_FACE).is_file():
        with _reading(path):
            return _from_tokenizer_json(path, template)
    if (path := checkpoint / SENTENCEPIECE).is_file():
        with _reading(path):
            return _from_model(path, template)
    return None


def _mistrals_file(checkpoint: Path) -> Path | None:
    if (checkpoint / TEKKEN).is_file():
        return checkpoint / TEKKEN
    return sentence_piece.versioned_model(checkpoint)


def _needs_other_tokens(checkpoint: Path, mistrals: Path, template: str) -> bool:
    """Returns whether the template uses a token that a fine-tune added only to tokenizer.json."""
    if not (checkpoint / HUGGING_FACE).is_file():
        return False
    used = {name for name in _added_tokens(checkpoint) if name in template}
    with _reading(mistrals):
        if mistrals.name != TEKKEN:
            return not used <= set(sentence_piece.read_pieces(mistrals))
        return not used <= TekkenTokenizer(mistrals).controls.ids.keys()


def _from_tekken(path: Path, content: dict[str, Any] | None = None) -> Vocabulary:
    content = content or read_json_object(path)
    return Vocabulary(path, {TEKKEN: _json(content)}, f"Tekken {content['config']['version']}")


def _from_model(path: Path, template: str, model: Path | None = None) -> Vocabulary:
    """`model` is the SentencePiece file, if `path` is a tokenizer.json converted from one."""
    data = (model or path).read_bytes()
    refuse_lfs_pointer(path, data)
    pieces, name = sentence_piece.read_pieces(model or path), None
    if path.name not in (SENTENCEPIECE, HUGGING_FACE):
        name = SENTENCEPIECE + path.suffix
    elif is_mistrals_template(template):
        name = sentence_piece.versioned_name(pieces, template)
    files = {name or SENTENCEPIECE: data}
    if not (path.parent / HUGGING_FACE).is_file():
        known = set(pieces)
        added = {n: token for n, token in _added_tokens(path.parent).items() if n not in known}
        files |= {ADDED_TOKENS: _json(added)} if added else {}
    return Vocabulary(path, files, name and f"SentencePiece {name.rpartition('.')[2]}")


def _from_tokenizer_json(path: Path, template: str) -> Vocabulary:
    content = read_json_object(path)
    if is_mistrals_template(template):
        if tekken := tekken_from(content, template):
            return _from_tekken(path, tekken)
        if model := sentence_piece.converted_from(content, template):
            return _from_model(path, template, model)
    return Vocabulary(path, {HUGGING_FACE: _json(content)})


def is_mistrals_template(template: str) -> bool:
    """Returns False if the template is a fine-tune's, whose turns are not marked as Mistral's."""
    return not template or ("[INST]" in template and "<<SYS>>" not in template)


def end_tokens(checkpoint: Path) -> list[int]:
    """Returns the EOS tokens named outside the config, since chat fine-tunes often add one."""
    tokens = []
    if (path := checkpoint / "generation_config.json").is_file():
        fields = Fields.read(path)
        tokens = [
            fields.as_count("eos_token_id", t, minimum=0) for t in fields.items("eos_token_id")
        ]
    name = named_tokens(checkpoint).get("eos_token")
    if name and (name != _DEFAULT_NAMES["eos_token"] or not _mistrals_file(checkpoint)):
        tokens += [token for text, token in _added_tokens(checkpoint).items() if text == name]
    return tokens


def _added_tokens(checkpoint: Path) -> dict[str, int]:
    """Returns the id of each token that transformers adds to the vocabulary's text tokens."""
    if (path := checkpoint / HUGGING_FACE).is_file():
        with _reading(path):
            return {t["content"]: t["id"] for t in read_json_object(path).get("added_tokens") or ()}
    tokens = {}
    if (path := checkpoint / ADDED_TOKENS).is_file():
        with _reading(path):
            tokens = {name: int(token) for name, token in read_json_object(path).items()}
    if (path := checkpoint / "tokenizer_config.json").is_file():
        with _reading(path):
            listed = read_json_object(path).get("added_tokens_decoder") or {}
            tokens |= {entry["content"]: int(token) for token, entry in listed.items()}
    return tokens


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MbuildError:
        raise
    except Exception as error:  # tokenizers raises the base class
        raise MbuildError(f"{path} is not a usable tokenizer: {error!r}") from None


def _json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()
