"""Builds a grammar in llguidance's dialect of Lark, and asks llguidance about small ones."""

import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer


class Lark:
    """A grammar's lines. Terminals with the same definition share one name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}
        self._rules: dict[str, str] = {}
        self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def define(self, name: str, alternatives: list[str]) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(alternatives))

    def rule(self, body: str) -> str:
        if body not in self._rules:
            self._rules[body] = self.new_name()
            self.define(self._rules[body], [body])
        return self._rules[body]

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = f"T{len(self._terminals)}"
            self.define(self._terminals[body], [body])
        return self._terminals[body]

    def __str__(self) -> str:
        return "\n".join(self._lines)


def literal(text: str) -> str:
    """Quotes text, so that a request's text cannot add rules to a grammar."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def first_error(body: str) -> str:
    """Returns llguidance's error if the rule's body is invalid or matches nothing, or else ""."""
    matcher = LLMatcher(_byte_tokenizer(), f"start: {body}", log_level=0)
    matcher.compute_bitmask()
    return matcher.get_error()


def means_no_match(error: str) -> bool:
    return error.startswith("NoExtension") or "Unsatisfiable schema" in error
