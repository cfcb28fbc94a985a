"""Finds a rule of a request's own Lark that can never be completed, such as `x: "(" x ")"`.

llguidance accepts such a rule, and fails only once a reply has entered it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""(?P<skipped>[ \t\r]+|(\#|//).*)
    |(?P<object>%[a-z_]+\s*(?=\{))
    |(?P<definition>(^|\n)[ \t]*[?!]?(?P<name>[\w-]+)(\.-?\d+)?[ \t]*(\[.*?\])?[ \t]*:(?!:))
    |(?P<optional>[?*]|\{\s*0?\s*(,[^}]*)?\}|~\s*0(\.\.\d+)?)
    |"(\\.|[^"\\])*"i?|/(\\.|[^/\\])+/[a-z]*|<[^<>\s]+>|::|[%@]?[\w-]+|[\s\S]""",
    re.VERBOSE,
)


def endless_rule(lark: str) -> str | None:
    """Returns such a rule that `start` can reach. The grammar's syntax must be valid."""
    rules = _read_rules(lark.strip())
    if any("::" in body for body in rules.values()):  # a parameter may end the recursion
        return None
    users = defaultdict(list)
    for name, body in rules.items():
        for symbol in rules.keys() & body:
            users[symbol].append(name)
    endless, waiting = set(rules), list(rules)
    while waiting:
        name = waiting.pop()
        if name in endless and _can_end(iter(rules[name]), endless):
            endless.remove(name)
            waiting += users[name]

    reached = dict.fromkeys(waiting := ["start"])
    while waiting:
        new = [s for s in rules.get(waiting.pop(), ()) if s in rules and s not in reached]
        reached |= dict.fromkeys(new)
        waiting += new
    return next((name for name in reversed(reached) if name in endless), None)


def _read_rules(lark: str) -> dict[str, list[str]]:
    """Returns each rule's tokens. Every operator that allows no repetition becomes "?"."""
    rules: dict[str, list[str]] = {}
    body: list[str] = []
    position = 0
    while token := _TOKEN.match(lark, position):
        position = token.end()
        if token["definition"]:
            body = rules[token["name"]] = []
        elif token["object"]:  # %json {…} and the like
            position = json.JSONDecoder().raw_decode(lark, position)[1]
            body.append(token["object"])
        elif not token["skipped"] and token[0] != "\n":
            body.append("?" if token["optional"] else token[0])
    return rules


def _can_end(tokens: Iterator[str], endless: set[str]) -> bool:
    """Reads alternatives up to their closing bracket, and returns whether any can end."""
    alternatives: list[list[bool]] = [[]]
    for token in tokens:
        if token in (")", "]"):
            break
        if token == "|":
            alternatives.append([])
        elif token == "?":
            alternatives[-1][-1:] = [True]
        elif token in ("(", "["):
            alternatives[-1].append(_can_end(tokens, endless) or token == "[")
        else:
            alternatives[-1].append(token not in endless)
    return any(map(all, alternatives))
