"""Reads a schema: it follows references, and expands `allOf`, `anyOf` and `oneOf` into cases."""

from collections.abc import Iterable
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from mbuild_runtime.errors import InputError
from mbuild_runtime.grammar.worker.json_schema.keywords import CONSTRAINTS, STRUCTURE, UNENFORCEABLE

MAX_CASES = 1024


class Node:
    """One subschema, with only the keywords that will be enforced."""

    def __init__(self, document: "Document", keywords: dict[str, Any], resolver: Any) -> None:
        self.document, self.keywords, self.resolver = document, keywords, resolver

    def child(self, subschema: Any) -> "Node":
        return self.document.node(subschema, self.resolver)


Nodes = tuple[Node, ...]
"""Subschemas that one value must all satisfy. An empty tuple allows any value."""


class Document:
    """One schema of a request."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.unenforced: dict[str, None] = {}
        """The keywords that the grammar leaves out, in the order in which they were met."""
        self.one_ofs: list[tuple[Nodes, list[Node]]] = []
        """Each `oneOf` that was read as `anyOf`, with the subschemas that apply beside it."""
        self._nodes: dict[int, Node] = {}
        self._cases: dict[Node, list[Nodes]] = {}
        self._expanding: set[Node] = set()
        self._specification = specification_with(str(schema.get("$schema")), DRAFT202012)
        # The registry holds this schema alone, so a reference never reads a file or a URL.
        resolver = Registry().resolver_with_root(self._specification.create_resource(schema))
        self.root = self._new_node(schema, resolver)

    def node(self, subschema: Any, resolver: Any) -> Node:
        if known := self._nodes.get(id(subschema)):
            return known
        own_id = subschema.get("$id") if isinstance(subschema, dict) else None
        if isinstance(own_id, str) and not own_id.startswith("#"):
            resolver = resolver.in_subresource(self._specification.create_resource(subschema))
        return self._new_node(subschema, resolver)

    def cases(self, nodes: Nodes) -> list[Nodes]:
        """Returns the ways to satisfy `nodes`. In each, only the nodes' own keywords apply."""
        return _combinations(map(self._node_cases, nodes))

    def _new_node(self, subschema: Any, resolver: Any) -> Node:
        if isinstance(subschema, bool):
            keywords: dict[str, Any] = {} if subschema else {"enum": []}
        else:
            keywords = {k: v for k, v in subschema.items() if self._is_enforced(k, v)}
            if subschema.get("patternProperties") and "patternProperties" not in keywords:
                keywords.pop("additionalProperties", None)  # it would forbid the patterns' keys
        self._nodes[id(subschema)] = node = Node(self, keywords, resolver)
        return node

    def _is_enforced(self, keyword: str, value: Any) -> bool:
        if value is None and keyword != "const":  # some SDKs write null for an absent keyword
            return False
        if value == [] and keyword in ("properties", "patternProperties"):  # PHP's empty object
            return False
        if keyword in STRUCTURE:
            if not STRUCTURE[keyword](value):
                raise InputError(f"its {keyword!r} cannot be {value!r:.100}")
            return True
        if keyword in CONSTRAINTS and CONSTRAINTS[keyword](value):
            return True
        if keyword in CONSTRAINTS or value not in UNENFORCEABLE.get(keyword, (value,)):
            self.unenforced[keyword] = None
        return False

    def _node_cases(self, node: Node) -> list[Nodes]:
        if node in self._cases:
            return self._cases[node]
        if node in self._expanding:
            raise InputError("a $ref leads back to itself, with no object or array in between")
        self._expanding.add(node)
        keywords = node.keywords
        parts = [*self._referenced(node), *map(node.child, keywords.get("allOf", ()))]
        has_own = keywords.keys() - {"$ref", "allOf", "anyOf", "oneOf"}
        own: list[Nodes] = [(node,) if has_own else ()]
        choices = [_combinations([own, *map(self._node_cases, parts)])]
        for keyword in ("anyOf", "oneOf"):
            if keyword in keywords:
                branches = [node.child(branch) for branch in keywords[keyword]]
                choices.append([case for branch in branches for case in self._node_cases(branch)])
                if keyword == "oneOf":
                    self.one_ofs += [(beside, branches) for beside in choices[0]]
        self._cases[node] = _combinations(choices)
        self._expanding.remove(node)
        return self._cases[node]

    def _referenced(self, node: Node) -> list[Node]:
        if (reference := node.keywords.get("$ref")) is None:
            return []
        try:
            target = node.resolver.lookup(reference)
        except Unresolvable:
            if reference.startswith("#"):
                raise InputError(f"its $ref {reference!r:.100} points to nothing") from None
            self.unenforced["$ref"] = None
            return []
        if not isinstance(target.contents, dict | bool):
            raise InputError(f"its $ref {reference!r:.100} does not point to a schema")
        known = self._nodes.get(id(target.contents))
        return [known or self._new_node(target.contents, target.resolver)]


def _combinations(choices: Iterable[list[Nodes]]) -> list[Nodes]:
    """Returns every way to take one case from each list."""
    combined: list[Nodes] = [()]
    for cases in choices:
        if min(len(combined), len(cases)) > 1 and len(combined) * len(cases) > MAX_CASES:
            raise InputError(
                f"the branches of its anyOf or oneOf combine into more than {MAX_CASES:,} cases"
            )
        merged = (tuple(dict.fromkeys(first + second)) for first in combined for second in cases)
        combined = list(dict.fromkeys(merged))
    return combined
