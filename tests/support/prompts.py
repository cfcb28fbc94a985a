"""Checkpoint folders with each of Mistral's tokenizers, and prompts from them with no engine."""

import json
import shutil
import tempfile
from importlib.resources import files
from pathlib import Path

from mistral_common.protocol.instruct.request import ChatCompletionRequest

from mbuild.checkpoints.tokenizer import copy_tokenizer
from mbuild_runtime.chat.normalize import normalize, tool_names
from mbuild_runtime.protocol.messages import read_messages
from mbuild_runtime.protocol.prompt_options import PromptOptions
from mbuild_runtime.protocol.tools import read_tool_use
from mbuild_runtime.tokenizer.choose import open_tokenizer
from support.tekken import VERSIONS, write_tekken

SENTENCEPIECE_VERSIONS = ["v1", "v2", "v3", "v7", "v7m1"]
KINDS = [f"sentencepiece-{v}" for v in SENTENCEPIECE_VERSIONS] + [f"tekken-{v}" for v in VERSIONS]


def write_sentencepiece(folder, version, name=None):
    """Copies the real file, which mistral-common ships."""
    data = files("mistral_common") / "data"
    [source] = [path for path in data.iterdir() if path.name.endswith(f".model.{version}")]
    return shutil.copyfile(source, folder / (name or f"tokenizer.model.{version}"))


def write_tokenizer(folder, kind):
    folder.mkdir(exist_ok=True)
    family, version = kind.split("-")
    return (write_tekken if family == "tekken" else write_sentencepiece)(folder, version)


def compiled_tokenizer(checkpoint, chat_template=None):
    destination = Path(tempfile.mkdtemp(dir=checkpoint), "tokenizer")
    copy_tokenizer(checkpoint, destination, chat_template)
    return open_tokenizer(destination)


def prompt_of(tokenizer, messages, tools=None, **options):
    """Encodes a conversation in the steps that an engine takes."""
    conversation = normalize(read_messages(messages, False))
    listed = read_tool_use(tools or [], None, True).tools
    called = [call.name for message in conversation for call in message.calls]
    names = tool_names([tool.name for tool in listed] + called)
    return tokenizer.encode_chat(conversation, listed, names, PromptOptions(**options))


def reference_prompt(reference, messages, tools=None, **fields):
    request = ChatCompletionRequest(
        messages=json.loads(json.dumps(messages)), tools=tools, **fields
    )
    return reference.encode_chat_completion(request).tokens


def spelled(tokenizer, tokens):
    """Returns a prompt as text, with the names of its control tokens."""
    pieces = (tokenizer.control_text(t).encode() or tokenizer.token_bytes(t) for t in tokens)
    return b"".join(pieces).decode()
