"""`Case` combines the keywords of several subschemas that apply to one value."""

import json
import math
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

from mbuild_runtime.grammar.worker.json_schema.document import Node, Nodes
from mbuild_runtime.grammar.worker.json_schema.keywords import TYPES, is_integer
from mbuild_runtime.grammar.worker.json_schema.numbers import Bound, NumberRange


class Case:
    """The intersection of subschemas whose `$ref`, `allOf`, `anyOf` and `oneOf` are expanded."""

    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes

    def values(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    @cached_property
    def types(self) -> list[str]:
        """The allowed types. "integer" is listed only if "number" is not."""
        types = set(TYPES)
        for value in self.values("type"):
            named = {value} if isinstance(value, str) else set(value)
            types &= named | {"integer"} if "number" in named else named
        return [
            name for name in TYPES if name in types - ({"integer"} if "number" in types else set())
        ]

    @cached_property
    def literals(self) -> list[Any] | None:
        """The values that every `enum` and `const` lists, or None if there is neither."""
        lists = self.values("enum") + [[value] for value in self.values("const")]
        if not lists:
            return None
        shared = set.intersection(*({identity(value) for value in each} for each in lists))
        return [value for value in lists[0] if identity(value) in shared]

    def count_range(self, unit: str) -> tuple[int, float]:
        """Returns the least and the most of "Length", "Items" or "Properties"."""
        least = max(map(int, self.values(f"min{unit}")), default=0)
        return least, min(map(int, self.values(f"max{unit}")), default=math.inf)

    @cached_property
    def numbers(self) -> NumberRange:
        steps = [Fraction(repr(step)) for step in self.values("multipleOf")]
        lows, highs = list(self._bounds("Minimum")), list(self._bounds("Maximum"))
        return NumberRange(lows, highs, steps, integer="number" not in self.types)

    def _bounds(self, end: str) -> Iterator[Bound]:
        for node in self.nodes:
            exclusive = node.keywords.get(f"exclusive{end}", False)
            if not isinstance(exclusive, bool):
                yield Bound(exclusive, exclusive=True)
            if end.lower() in node.keywords:
                yield Bound(node.keywords[end.lower()], exclusive=exclusive is True)

    @cached_property
    def prefix_length(self) -> int:
        """The number of an array's first items that have schemas of their own."""
        lists = self.values("prefixItems") + self.values("items")
        return max((len(each) for each in lists if isinstance(each, list)), default=0)

    def item(self, index: int) -> Nodes:
        nodes = []
        for node in self.nodes:
            prefix, rest = node.keywords.get("prefixItems", []), node.keywords.get("items", True)
            if isinstance(rest, list):  # before draft 2020-12
                prefix, rest = rest, node.keywords.get("additionalItems", True)
            nodes.append(node.child(prefix[index] if index < len(prefix) else rest))
        return tuple(node for node in nodes if node.keywords)

    @cached_property
    def required(self) -> list[str]:
        """The required keys, in the order of `properties`."""
        required = {key for keys in self.values("required") for key in keys}
        return [key for key in self.keys if key in required]

    @cached_property
    def keys(self) -> list[str]:
        """Every key that the case names."""
        named = self.values("properties") + self.values("required")
        return list(dict.fromkeys(key for keys in named for key in keys))

    @cached_property
    def key_patterns(self) -> list[str]:
        return list(dict.fromkeys(p for each in self.values("patternProperties") for p in each))

    def property(self, key: str) -> Nodes:
        return self._property(key, lambda pattern: bool(re.search(pattern, key)))

    def unnamed_property(self, patterns: frozenset[str]) -> Nodes:
        """Returns the schema of a key that is not in `keys`, and matches exactly `patterns`."""
        return self._property(None, patterns.__contains__)

    def _property(self, key: str | None, matches: Callable[[str], bool]) -> Nodes:
        nodes: list[Node] = []
        for node in self.nodes:
            by_pattern = node.keywords.get("patternProperties", {})
            schemas = [schema for pattern, schema in by_pattern.items() if matches(pattern)]
            if key in node.keywords.get("properties", ()):
                schemas.append(node.keywords["properties"][key])
            nodes += map(node.child, schemas or [node.keywords.get("additionalProperties", True)])
        return tuple(node for node in nodes if node.keywords)


def identity(value: Any) -> str:
    """Returns the same text for values that JSON Schema counts as equal, such as 1 and 1.0."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key!r}:{identity(value[key])}' for key in sorted(value))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(identity, value))}]"
    return json.dumps(int(value) if is_integer(value) else value)
