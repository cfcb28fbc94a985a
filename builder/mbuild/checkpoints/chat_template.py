"""Finds, reads and checks Jinja chat templates."""

from dataclasses import dataclass
from pathlib import Path

from jinja2 import TemplateSyntaxError

from mbuild.utils.progress import note
from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.tokenizer.template import ChatTemplate, TemplateRefusalError
from mbuild_runtime.utils.json_file import read_json_object, refuse_lfs_pointer

_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_QUESTION = "Is this message in the prompt?"


@dataclass(frozen=True)
class TemplateFile:
    path: Path
    source: str


def find_template(checkpoint: Path) -> TemplateFile | None:
    """Returns the checkpoint's own chat template, from the file that transformers would read."""
    for path in (checkpoint / name for name in _FILES):
        if path.is_file() and (source := _read_source(path)):
            return TemplateFile(path, source)
    return None


def read_template_file(path: Path) -> TemplateFile:
    if source := _read_source(path):
        return TemplateFile(path, source)
    raise MbuildError(f"{path} holds no chat template")


def _read_source(path: Path) -> str | None:
    if path.suffix != ".json":
        refuse_lfs_pointer(path, path.read_bytes())
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise MbuildError(f"{path} is not UTF-8: {error}") from None
    match read_json_object(path).get("chat_template"):
        case str(source):
            return source
        case list(named):
            for entry in named:
                match entry:
                    case {"name": "default", "template": str(source)}:
                        return source
    return None


def named_tokens(checkpoint: Path) -> dict[str, str]:
    """Returns the variables that a chat template can use, such as `bos_token`."""
    tokens = {}
    for path in (checkpoint / "special_tokens_map.json", checkpoint / "tokenizer_config.json"):
        for key, value in read_json_object(path).items() if path.is_file() else ():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens


def check_template(file: TemplateFile, variables: dict[str, str], *, chosen: bool) -> None:
    """Checks that the template is valid Jinja, and can put a user's message in a prompt.

    The second is only a note unless the user chose it, since the model still takes plain prompts.
    """
    template = ChatTemplate(file.source, variables)
    broken = f"{file.path} is not a usable chat template"
    try:
        _ = template.compiled
    except TemplateSyntaxError as error:
        raise MbuildError(f"{broken}: line {error.lineno}: {error.message}") from None

    problems = []
    system = [{"role": "system", "content": "Be brief."}]
    for content in (_QUESTION, [{"type": "text", "text": _QUESTION}]):
        for opening in ([], system):
            try:
                prompt = template.render([*opening, {"role": "user", "content": content}], {})
            except TemplateRefusalError:
                return  # it works, and asks for something more, such as a variable
            except InputError as error:
                problems.append(str(error))
            else:
                if _QUESTION.lower() in prompt.lower():
                    return
                problems.append("it leaves the user's message out of the prompt")
    if chosen:
        raise MbuildError(f"{broken}: {problems[0]}")
    note(f"{broken}: {problems[0]}. Give another with --chat-template")
