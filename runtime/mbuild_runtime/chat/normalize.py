"""Normalizes a client's conversation into the shape that the models were trained on."""

import hashlib
import itertools
import re
import string
from collections.abc import Callable, Iterable
from dataclasses import replace

from mbuild_runtime.protocol.messages import ImagePart, Message

ID_CHARACTERS, ID_LENGTH = string.ascii_letters + string.digits, 9
NO_RESULT = "The call was not answered."
IMAGE_FOLLOWS = "The image is in the next message."
_VALID_ID = re.compile(r"[a-zA-Z0-9]{9}")
_VALID_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def normalize(messages: list[Message]) -> list[Message]:
    messages = [m for m in messages if m.role != "assistant" or m.texts or m.calls or m.reasoning]
    messages = _pair_calls_with_results(messages)
    # A reply must follow a user or tool message, so trailing system messages move before the last
    # user message.
    trailing = list(itertools.takewhile(lambda m: m.role == "system", reversed(messages)))[::-1]
    del messages[len(messages) - len(trailing) :]
    last_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    messages[last_user:last_user] = trailing
    return messages or [Message("user", [])]


def _pair_calls_with_results(messages: list[Message]) -> list[Message]:
    """Gives every tool call a valid id, and exactly one result directly after its message."""
    ids = _Renamer(_VALID_ID, (call.id for m in messages for call in m.calls), _make_id)
    turns: list[list[Message]] = []
    # Maps a client's id to the turn and the new id of each call that still has no result.
    unanswered: dict[str, list[tuple[int, str]]] = {}
    for message in messages:
        if message.role != "tool":
            calls, new_calls = [], dict[str, list[tuple[int, str]]]()
            for call in message.calls:
                # Some clients give parallel calls the same id.
                same_id = new_calls.setdefault(call.id, [])
                calls.append(replace(call, id=ids(call.id, len(same_id))))
                same_id.append((len(turns), calls[-1].id))
            unanswered |= new_calls
            turns.append([replace(message, calls=calls)])
        elif waiting := unanswered.get(message.call_id):
            turn, call_id = waiting.pop(0)
            turns[turn].append(replace(message, call_id=call_id))
        else:  # its call was trimmed from the history
            turns.append([Message("user", ["Result of an earlier tool call:", *message.parts])])

    for turn_messages in turns:
        answered = {result.call_id for result in turn_messages[1:]}
        missing = [call.id for call in turn_messages[0].calls if call.id not in answered]
        turn_messages += [Message("tool", [NO_RESULT], call_id=call_id) for call_id in missing]
    return [message for turn_messages in turns for message in _with_images_last(turn_messages)]


def _with_images_last(turn: list[Message]) -> list[Message]:
    """Moves images from tool results to a user message. No model was trained on them in results."""
    opening, *results = turn
    images = [image for result in results for image in result.images]
    if not images:
        return turn
    for i, result in enumerate(results):
        if result.images:
            kept = [part for part in result.parts if not isinstance(part, ImagePart)]
            results[i] = replace(result, parts=[*kept, IMAGE_FOLLOWS])
    return [opening, *results, Message("user", [*images])]


def tool_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each tool name to a valid one for the model to see."""
    names = list(names)
    rename = _Renamer(_VALID_NAME, names, _make_name)
    return {name: rename(name) for name in names}


class _Renamer:
    """Replaces invalid names with valid ones, and never gives two names the same replacement."""

    def __init__(
        self, valid: re.Pattern[str], names: Iterable[str], make: Callable[[str, int], str]
    ) -> None:
        self._replacements = {(name, 0): name for name in names if valid.fullmatch(name)}
        self._taken, self._make = set(self._replacements.values()), make

    def __call__(self, name: str, occurrence: int = 0) -> str:
        if (name, occurrence) not in self._replacements:
            attempts = (self._make(name, attempt) for attempt in itertools.count(occurrence))
            self._replacements[name, occurrence] = next(
                new for new in attempts if new not in self._taken
            )
            self._taken.add(self._replacements[name, occurrence])
        return self._replacements[name, occurrence]


def _make_id(name: str, attempt: int) -> str:
    digest = hashlib.sha256(f"{attempt}:{name}".encode()).digest()
    return "".join(ID_CHARACTERS[byte % len(ID_CHARACTERS)] for byte in digest[:ID_LENGTH])


def _make_name(name: str, attempt: int) -> str:
    plain = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if attempt == 0 and _VALID_NAME.fullmatch(plain):
        return plain
    return f"{plain[:54]}_{_make_id(name, attempt)}"
