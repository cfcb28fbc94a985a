"""`SchemaWriter` adds the rules for one JSON schema to a Lark grammar."""

import itertools
import math
from collections.abc import Collection
from typing import Any

from mbuild_runtime.errors import InputError
from mbuild_runtime.grammar.worker.json_schema import scalars
from mbuild_runtime.grammar.worker.json_schema.case import Case
from mbuild_runtime.grammar.worker.json_schema.document import Document, Nodes
from mbuild_runtime.grammar.worker.json_schema.objects import (
    COLON,
    COMMA,
    Member,
    Members,
    object_rule,
)
from mbuild_runtime.grammar.worker.json_schema.satisfiability import Solver
from mbuild_runtime.grammar.worker.lark import Lark

_UNREACHABLE_COUNT = 2**24


class SchemaWriter:
    """`written_keys` are the optional keys that the reply so far may have. See `wide_keys`."""

    def __init__(self, lark: Lark, schema: dict[str, Any], written_keys: Collection[str]) -> None:
        self._lark, self._written_keys = lark, written_keys
        self._document = Document(schema)
        self._solver = Solver(self._document)
        self._names: dict[Nodes, str] = {}
        self._unwritten: list[Nodes] = []
        self.wide_keys: set[str] = set()
        """The optional keys of objects that have too many to give each a bit.

        Once a reply has written one, the grammar must be written again with it in `written_keys`.
        """

    @property
    def unenforced(self) -> list[str]:
        return list(self._document.unenforced)

    def write(self) -> str:
        """Returns the name of the schema's rule."""
        root = (self._document.root,)
        if not self._solver.is_satisfiable(root):
            path = ".".join(self._solver.missing_property(root))
            where = f"its required property {path!r:.200}" if path else "it"
            raise InputError(f"no value satisfies {where}")
        name = self._value(root)
        while self._unwritten:
            nodes = self._unwritten.pop()
            rules = [rule for case in self._solver.cases(nodes) for rule in self._rules(case)]
            self._lark.define(self._names[nodes], list(dict.fromkeys(rules)))
        self._check_one_ofs()
        return name

    def _value(self, nodes: Nodes) -> str:
        """Returns the rule for a value, or "" if no value is allowed."""
        if nodes not in self._names:
            if not self._solver.is_satisfiable(nodes):
                return ""
            self._names[nodes] = self._lark.new_name()
            self._unwritten.append(nodes)
        return self._names[nodes]

    def _rules(self, case: Case) -> list[str]:
        if case.literals is not None:
            values = self._solver.literals(case)
            single = [scalars.json_text(v) for v in values if not isinstance(v, list | dict)]
            rules = [self._constant(v) for v in values if isinstance(v, list | dict)]
            return [self._lark.terminal(" | ".join(single)), *rules] if single else rules
        return [rule for name in case.types if (rule := self._rule_for_type(case, name))]

    def _rule_for_type(self, case: Case, name: str) -> str:
        if name == "object":
            return self._object(case)
        if name == "array":
            return self._array(case)
        if name in ("null", "boolean"):
            return '"null"' if name == "null" else self._lark.terminal('"true" | "false"')
        body = scalars.string(case) if name == "string" else scalars.number(case)
        return body and (self._lark.rule if body.startswith("%") else self._lark.terminal)(body)

    def _constant(self, value: Any) -> str:
        comma = f" {COMMA} "
        if isinstance(value, list):
            return f'"[" {comma.join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            members = (f"{self._constant(k)} {COLON} {self._constant(v)}" for k, v in value.items())
            return f'"{{" {comma.join(members)} "}}"'
        return scalars.json_text(value)

    def _array(self, case: Case) -> str:
        least, most = case.count_range("Items")
        distinct = range(int(min(case.prefix_length + 1, most)))
        items = list(itertools.takewhile(bool, (self._value(case.item(i)) for i in distinct)))
        if len(items) <= case.prefix_length:
            most = len(items)
        if least > most:
            return ""
        if not items:
            return '"[" "]"'
        # The last schema repeats. Each rule then adds the item before it.
        most = most if most < _UNREACHABLE_COUNT else math.inf
        rest = scalars.repeat(max(least - len(items), 0), most - len(items))
        symbols = items[-1] + (f" ({COMMA} {items[-1]}){rest}" if most > len(items) else "")
        for index in reversed(range(1, len(items))):
            tail = self._lark.rule(f"{COMMA} {symbols}")
            symbols = f"{items[index - 1]} {tail}{'' if index < least else '?'}"
        return f'"[" ({symbols}){"" if least else "?"} "]"'

    def _object(self, case: Case) -> str:
        least, most = case.count_range("Properties")
        required = self._members(case, case.required)
        if len(required) < len(case.required) or max(least, len(required)) > most:
            return ""
        optional = self._members(case, sorted(set(case.keys) - set(case.required)))
        unnamed = [
            Member("", f"{self._lark.terminal(keys)} {COLON} {value}")
            for patterns, keys in scalars.unnamed_keys(case).items()
            if (value := self._value(case.unnamed_property(patterns)))
        ]
        least = max(least - len(required), 0)
        most = most - len(required) if most < _UNREACHABLE_COUNT else math.inf
        if not unnamed and least > len(optional):
            return ""
        members = Members(required, optional, unnamed, least, most)
        if len(optional) > members.num_tracked:
            self.wide_keys.update(member.key for member in optional)
        if least > 1 and (unnamed or least > members.num_tracked < len(optional)):
            self._document.unenforced["minProperties"] = None  # a repeated key would count twice
        return object_rule(self._lark, members, self._written_keys)

    def _members(self, case: Case, keys: list[str]) -> list[Member]:
        values = {key: self._value(case.property(key)) for key in keys}
        return [
            Member(key, f"{scalars.json_text(key)} {COLON} {value}")
            for key, value in values.items()
            if value
        ]

    def _check_one_ofs(self) -> None:
        """A `oneOf` was written as an `anyOf`, which is the same if no two branches overlap."""
        for beside, branches in self._document.one_ofs:
            for pair in itertools.combinations(branches, 2):
                if self._solver.is_satisfiable(beside + pair):
                    self._document.unenforced["oneOf"] = None
                    return
