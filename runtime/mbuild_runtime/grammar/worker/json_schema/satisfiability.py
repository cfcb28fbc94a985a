"""Decides whether any value satisfies a schema, so that a grammar never leads into a dead end."""

import re
from functools import cache
from typing import Any

from mbuild_runtime.grammar.worker.json_schema import scalars
from mbuild_runtime.grammar.worker.json_schema.case import Case, identity
from mbuild_runtime.grammar.worker.json_schema.document import Document, Nodes
from mbuild_runtime.grammar.worker.json_schema.keywords import is_integer, is_number

_SIZED: dict[type, tuple[str, str]] = {
    str: ("string", "Length"),
    list: ("array", "Items"),
    dict: ("object", "Properties"),
}


class Solver:
    """Answers questions about one schema's subschemas, and remembers the answers."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._case = cache(Case)
        self._satisfiable: dict[Nodes, bool] = {}
        self._visited: set[Nodes] = set()

    def cases(self, nodes: Nodes) -> list[Case]:
        return list(map(self._case, self._document.cases(nodes)))

    def is_satisfiable(self, nodes: Nodes) -> bool:
        # A search takes a recursive reference as unsatisfiable, so it repeats while it learns more.
        while nodes not in self._satisfiable:
            known, self._visited = len(self._satisfiable), set()
            self._search(nodes)
            if len(self._satisfiable) == known:
                self._satisfiable |= dict.fromkeys(self._visited, False)
        return self._satisfiable[nodes]

    def literals(self, case: Case) -> list[Any]:
        """Returns the values of the case's `enum` that its other keywords allow."""
        return [value for value in case.literals or () if self._fits(case, value)]

    def missing_property(self, nodes: Nodes) -> list[str]:
        """Returns the path to a required property that allows no value, if there is one."""
        path: list[str] = []
        seen = set()
        while nodes not in seen and len(cases := self.cases(nodes)) == 1:
            seen.add(nodes)
            [case] = cases
            keys = [key for key in case.required if not self.is_satisfiable(case.property(key))]
            if keys:
                path.append(keys[0])
                nodes = case.property(keys[0])
        return path

    def _search(self, nodes: Nodes) -> bool:
        if nodes not in self._satisfiable and nodes not in self._visited:
            self._visited.add(nodes)
            if any(self._has_value(case) for case in self.cases(nodes)):
                self._satisfiable[nodes] = True
        return self._satisfiable.get(nodes, False)

    def _has_value(self, case: Case) -> bool:
        if case.literals is not None:
            return any(self._fits(case, value) for value in case.literals)
        return any(self._has_value_of_type(case, name) for name in reversed(case.types))

    def _has_value_of_type(self, case: Case, name: str) -> bool:
        if name == "string":
            return bool(scalars.string(case))
        if name in ("number", "integer"):
            return not case.numbers.is_empty()
        if name == "array":
            least, most = case.count_range("Items")
            distinct = range(min(least, case.prefix_length + 1))
            return least <= most and all(self._search(case.item(i)) for i in distinct)
        if name == "object":
            least, most = case.count_range("Properties")
            if max(least, len(case.required)) > most:
                return False
            if not all(self._search(case.property(key)) for key in case.required):
                return False
            return least <= len(case.required) or self._has_keys(case, least)
        return True

    def _has_keys(self, case: Case, count: int) -> bool:
        if sum(self._search(case.property(key)) for key in case.keys) >= count:
            return True
        return any(self._search(case.unnamed_property(p)) for p in scalars.unnamed_keys(case))

    def _accepts(self, nodes: Nodes, value: Any) -> bool:
        return any(
            self._fits(case, value)
            for case in self.cases(nodes)
            if case.literals is None or identity(value) in map(identity, case.literals)
        )

    def _fits(self, case: Case, value: Any) -> bool:
        """Checks a value against every keyword but `enum` and `const`."""
        if is_number(value):
            allowed = "number" in case.types or ("integer" in case.types and is_integer(value))
            return allowed and value in case.numbers
        if value is None or isinstance(value, bool):
            return ("null" if value is None else "boolean") in case.types
        name, unit = _SIZED[type(value)]
        least, most = case.count_range(unit)
        if name not in case.types or not least <= len(value) <= most:
            return False
        if isinstance(value, str):
            return all(self._matches(pattern, value) for pattern in case.values("pattern"))
        if isinstance(value, list):
            return all(self._accepts(case.item(i), item) for i, item in enumerate(value))
        has_required = value.keys() >= set(case.required)
        return has_required and all(self._accepts(case.property(k), v) for k, v in value.items())

    def _matches(self, pattern: str, text: str) -> bool:
        try:
            return bool(re.search(pattern, text))
        except re.error:
            self._document.unenforced["pattern"] = None
            return True
