"""Writes the Lark for a schema's strings, numbers and keys."""

import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any

from llguidance import regex_to_lark

from mbuild_runtime.grammar.worker.json_schema.case import Case
from mbuild_runtime.grammar.worker.json_schema.numbers import NumberRange
from mbuild_runtime.grammar.worker.lark import first_error, literal, means_no_match

_UNESCAPED = r'[^"\\\x00-\x1F\x7F]'
_HEX = "[0-9a-fA-F]"
_CODE_POINT = rf"u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}"
_SURROGATE_PAIR = rf"u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_CHARACTER = rf'({_UNESCAPED}|\\(["\\\/bfnrt]|{_CODE_POINT}|{_SURROGATE_PAIR}))'
# A key has one spelling, so that it cannot pass for an unnamed key and yet decode to a named one.
_KEY = rf'/"({_UNESCAPED}|\\["\\bfnrt])*"/'
_MAX_REPEAT = 2**31
_MAX_EXACT_DOUBLE = 2**53
_UNICODE_CLASSES = {"w": r"[\p{L}\p{N}_]", "W": r"[^\p{L}\p{N}_]", "d": r"\p{Nd}", "D": r"\P{Nd}"}


def json_text(value: Any) -> str:
    """Returns the Lark literal for a scalar's JSON."""
    return literal(literal(value) if isinstance(value, str) else json.dumps(value))


def repeat(least: int, most: float) -> str:
    """Writes a repetition. A limit that no reply could reach is left out."""
    return f"{{{least},{most if most < _MAX_REPEAT else ''}}}"


def string(case: Case) -> str:
    """Returns a terminal's body or a `%json` rule, or "" if no string is allowed."""
    least, most = case.count_range("Length")
    if least > min(most, _MAX_REPEAT):
        return ""
    parts: list[dict[str, str]] = []
    for node in case.nodes:
        for keyword in ("pattern", "format"):
            if keyword in node.keywords:
                part: dict[str, str] = {keyword: node.keywords[keyword]}
                if _is_supported(_json_rule({"type": "string"} | part)):
                    parts += [part, *_unicode_reading(part.get("pattern", ""))]
                elif keyword == "pattern":  # an unknown format is only an annotation
                    node.document.unenforced[keyword] = None
    if parts:
        lengths = {"minLength": least} | ({"maxLength": most} if most < _MAX_REPEAT else {})
        rule = _json_rule({"type": "string", "allOf": parts} | lengths)
        if _is_supported(rule):
            return "" if _error(rule) else rule
        case.nodes[0].document.unenforced |= {key: None for part in parts for key in part}
    return f'/"{_CHARACTER}{repeat(least, most)}"/'


def _unicode_reading(pattern: str) -> list[dict[str, str]]:
    r"""Validators disagree on whether \W and \D match "é" and "٣", so a reply must satisfy both."""
    if not re.search(r"\\[WD]|\[\^[^]]*\\[wd]", pattern):
        return []
    return [{"pattern": re.sub(r"\\(.)", lambda m: _UNICODE_CLASSES.get(m[1], m[0]), pattern)}]


def number(case: Case) -> str:
    """Returns a terminal's body or a `%json` rule, or "" if no number is allowed."""
    numbers = case.numbers
    if numbers.is_empty():
        return ""
    if regex := numbers.regex():
        return f"/{regex}/"
    if regexes := numbers.unit_fractions():
        return " & ".join(f"/{regex}/" for regex in regexes)
    if rule := _multiples(numbers):
        return rule
    case.nodes[0].document.unenforced["multipleOf"] = None
    return f"/{numbers.without_step().regex()}/"


def _multiples(numbers: NumberRange) -> str:
    """llguidance can test divisibility, but only for numbers that a double holds exactly."""
    assert numbers.step is not None
    first, last = numbers.multiples(numbers.step)
    is_integer = numbers.step.denominator == 1
    kind: Callable[[Fraction], float] = int if is_integer else float
    limit = math.floor((_MAX_EXACT_DOUBLE if is_integer else 10**9) / numbers.step) * numbers.step
    schema = {"type": "integer" if is_integer else "number", "multipleOf": kind(numbers.step)}
    if first is not None or last is not None:
        schema["minimum"] = kind(-limit if first is None else max(first, -limit))
        schema["maximum"] = kind(limit if last is None else min(last, limit))
    return "" if _error(rule := _json_rule(schema)) else rule


def unnamed_keys(case: Case) -> dict[frozenset[str], str]:
    """Splits the keys that the case does not name by the `patternProperties` that they match.

    Returns a terminal's body for each set of patterns that some key matches.
    """
    named = " | ".join(map(json_text, case.keys))
    classes = {frozenset[str](): f"{_KEY} & ~({named})" if named else _KEY}
    for pattern in case.key_patterns:
        matching, split = _keys_matching(pattern), {}
        if not _is_supported(matching):
            case.nodes[0].document.unenforced["patternProperties"] = None
            matching = _KEY
        # A pattern sees the key's JSON, which is the key only if it has no escape. Validators agree
        # on \w and \d only within ASCII.
        character = r"[ !#-\[\]-~]" if re.search(r"\\[wdWD]", pattern) else _UNESCAPED
        for patterns, keys in classes.items():
            plain = f'{keys} & /"{character}*"/'
            split[patterns | {pattern}] = f"{plain} & ({matching})"
            split[patterns] = f"{plain} & ~({matching})"
        classes = {patterns: keys for patterns, keys in split.items() if not _error(keys)}
    return classes


def _keys_matching(pattern: str) -> str:
    """A pattern matches anywhere in a key, except where it has the anchors ^ and $."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append("")
        else:
            branches[-1] += piece
    options = []
    for branch in branches:
        start = "" if branch.startswith("^") else ".*"
        end = "" if re.search(r"(?<!\\)(\\\\)*\$$", branch) else ".*"
        inner = branch[0 if start else 1 : None if end else -1]
        options.append(f'/"{start}({regex_to_lark(inner, "dw")}){end}"/')
    return " | ".join(options)


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"


@lru_cache(maxsize=256)
def _error(body: str) -> str:
    return first_error(body if body.startswith("%json") else f"T\nT: {body}")


def _is_supported(body: str) -> bool:
    return not _error(body) or means_no_match(_error(body))
