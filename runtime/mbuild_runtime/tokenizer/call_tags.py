"""The <tool_call> tags, which mark the calls of a model that does not use Mistral's format."""

from dataclasses import dataclass

OPENING, CLOSING = "<tool_call>", "</tool_call>"

_OPENING = OPENING.encode()
_SPACES = ("", " ", "\n", "  ", " \n", "\n ", "\n\n")
_LISTS = ("", *(f"[{space}" for space in _SPACES))
CALL_STARTS = tuple(
    f'{OPENING}{space}{bracket}{{"name": "'.encode() for space in _SPACES for bracket in _LISTS
)
"""Every way in which the grammar of tagged calls can begin."""


@dataclass(frozen=True)
class CallTags:
    """The tokens of the tags. A vocabulary may have none, and spell the tags as ordinary text."""

    opening: int | None
    """The id of <tool_call>, whether that is a control token or an added token with text."""
    opening_control: int | None
    closing_control: int | None
    declared: bool
    """Whether the chat template names the tags, so the model is trained to end a run of them."""


class TagScanner:
    """Finds the tag that starts a reply's calls, however the reply's tokens split it.

    Unless `after_text`, only a tag at the very start of the reply counts.
    """

    def __init__(self, tags: CallTags, *, after_text: bool = True) -> None:
        self._tags, self._after_text = tags, after_text
        self._held, self._searching = b"", True

    def add(self, token: int, data: bytes, *, last: bool = False) -> tuple[bytes, bytes]:
        """Returns the text that is now known to be no tag, and the calls' start if it has come."""
        if not self._searching:
            return data, b""
        held, self._held = self._held, b""
        if token == self._tags.opening_control:
            return held, _OPENING
        if not data:  # a tag cannot have a control token inside it
            return held, b""
        text = held + data
        start = text.find(b"<")
        while start == 0 or (start > 0 and self._after_text):
            rest = text[start:]
            if any(call.startswith(rest) or rest.startswith(call) for call in CALL_STARTS):
                if rest.startswith(_OPENING):
                    return text[:start], rest
                if not last:
                    self._held = rest
                    return text[:start], b""
            start = text.find(b"<", start + 1)
        self._searching = self._after_text
        return text, b""
