"""Turns the conversations that clients really send into ones that the models were trained on."""

import hashlib
import itertools
import re
import string
from collections.abc import Callable, Iterable
from dataclasses import replace

from mbuild_runtime.errors import InputError
from mbuild_runtime.protocol.messages import Message

ID_CHARACTERS, ID_LENGTH = string.ascii_letters + string.digits, 9
NO_RESULT = "The call was not answered."
IMAGE_FOLLOWS = "The image is in the next message."
_VALID_ID = re.compile(r"[a-zA-Z0-9]{9}")
_VALID_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def normalize(messages: list[Message]) -> list[Message]:
    messages = [m for m in messages if m.role != "assistant" or m.parts or m.calls or m.reasoning]
    messages = _answer_each_call(messages)
    # A reply follows a question or a result, so a closing instruction goes before the question.
    closing = list(itertools.takewhile(lambda m: m.role == "system", reversed(messages)))[::-1]
    del messages[len(messages) - len(closing) :]
    asked = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    messages[asked:asked] = closing
    if not messages or (messages[-1].role == "assistant" and not messages[-1].unfinished):
        raise InputError(
            "messages must end with a user or tool message, unless continue_final_message is set"
        )
    return messages


def _answer_each_call(messages: list[Message]) -> list[Message]:
    """Gives every call a valid id, and one result directly after its turn."""
    ids = _Renamer(_VALID_ID, (call.id for m in messages for call in m.calls), _spell_id)
    turns: list[list[Message]] = []
    unanswered: dict[str, list[tuple[int, str]]] = {}
    for message in messages:
        if message.role != "tool":
            calls, fresh = [], dict[str, list[tuple[int, str]]]()
            for call in message.calls:
                twins = fresh.setdefault(call.id, [])  # some clients give parallel calls one id
                calls.append(replace(call, id=ids(call.id, len(twins))))
                twins.append((len(turns), calls[-1].id))
            unanswered |= fresh
            turns.append([replace(message, calls=calls)])
        elif waiting := unanswered.get(message.call_id):
            turn, call_id = waiting.pop(0)
            turns[turn].append(replace(message, call_id=call_id))
        else:  # its call was trimmed from the history
            turns.append([Message("user", ["Result of an earlier tool call:", *message.parts])])

    for group in turns:
        answered = {result.call_id for result in group[1:]}
        missing = [call.id for call in group[0].calls if call.id not in answered]
        group += [Message("tool", [NO_RESULT], call_id=call_id) for call_id in missing]
    return [message for group in turns for message in _with_images_last(group)]


def _with_images_last(turn: list[Message]) -> list[Message]:
    """The models never saw an image in a result, so a user shows it after the last result."""
    opening, *results = turn
    shown = [image for result in results for image in result.images]
    if not shown:
        return turn
    results = [replace(r, parts=[*r.texts, IMAGE_FOLLOWS]) if r.images else r for r in results]
    return [opening, *results, Message("user", [*shown])]


def tool_names(names: Iterable[str]) -> dict[str, str]:
    """For each name, the one that the model is shown."""
    names = list(names)
    rename = _Renamer(_VALID_NAME, names, _spell_name)
    return {name: rename(name) for name in names}


class _Renamer:
    """Keeps valid names, and never gives two the same replacement."""

    def __init__(
        self, valid: re.Pattern[str], names: Iterable[str], spell: Callable[[str, int], str]
    ) -> None:
        self._given = {(name, 0): name for name in names if valid.fullmatch(name)}
        self._taken, self._spell = set(self._given.values()), spell

    def __call__(self, name: str, twin: int = 0) -> str:
        if (name, twin) not in self._given:
            attempts = (self._spell(name, attempt) for attempt in itertools.count(twin))
            self._given[name, twin] = next(new for new in attempts if new not in self._taken)
            self._taken.add(self._given[name, twin])
        return self._given[name, twin]


def _spell_id(name: str, attempt: int) -> str:
    digest = hashlib.sha256(f"{attempt}:{name}".encode()).digest()
    return "".join(ID_CHARACTERS[byte % len(ID_CHARACTERS)] for byte in digest[:ID_LENGTH])


def _spell_name(name: str, attempt: int) -> str:
    plain = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if attempt == 0 and _VALID_NAME.fullmatch(plain):
        return plain
    return f"{plain[:54]}_{_spell_id(name, attempt)}"
