"""Writes the rules of an object whose optional keys may come anywhere, once each.

A rule's 64-bit parameter holds the object's progress: how many required keys are done, how many
other keys are, and a bit for each optional key that has been written.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from mbuild_runtime.grammar.worker.lark import Lark

COMMA, COLON = "/, ?/", "/: ?/"
_PARAMETER_BITS = 64


class Member(NamedTuple):
    key: str
    """The key itself, or "" for keys that the schema does not name."""
    symbols: str
    """The Lark for the key, the colon and the value."""


@dataclass
class Members:
    required: list[Member]
    optional: list[Member]
    unnamed: list[Member]
    least: int
    """The least number of members that are not required."""
    most: float

    @property
    def num_tracked(self) -> int:
        """How many optional keys have room for a bit."""
        return _PARAMETER_BITS - len(self.required).bit_length() - self.counted.bit_length()

    @property
    def counted(self) -> int:
        """How far the members that are not required have to be counted."""
        return self.least if self.most == math.inf else int(self.most)


def object_rule(lark: Lark, members: Members, written: Collection[str]) -> str:
    """If there are too few bits for the optional keys, those in `written` get theirs first."""
    if not (members.optional or members.unnamed) or members.most == 0:
        return '"{" ' + f" {COMMA} ".join(each.symbols for each in members.required) + ' "}"'
    if not (members.required or members.optional or members.counted):
        member = f"({' | '.join(each.symbols for each in members.unnamed)})"
        return f'"{{" ({member} ({COMMA} {member})*)? "}}"'
    return _AnyOrder(lark, members, written).write()


class _AnyOrder:
    def __init__(self, lark: Lark, members: Members, written: Collection[str]) -> None:
        self._lark, self._members = lark, members
        optional = sorted(members.optional, key=lambda member: member.key not in written)
        self._tracked = optional[: members.num_tracked]
        self._repeatable = optional[members.num_tracked :] + members.unnamed
        done_bits = len(members.required).bit_length()
        self._first_bit = done_bits + members.counted.bit_length()
        self._done, self._others = f"[0:{done_bits}]", f"[{done_bits}:{self._first_bit}]"
        self._member = lark.new_name()

    def write(self) -> str:
        members, done = self._members, self._done
        after_required = self._after_member(added=0)
        after_other = self._after_member(added=1) if members.counted else after_required
        has_room = self._has_room(added=0)
        alternatives = [
            _when(f"{each.symbols} {after_required}::incr({done})", [f"eq({done}, {i})"])
            for i, each in enumerate(members.required)
        ]
        alternatives += [
            _when(f"{each.symbols} {after_other}::set_bit({i})", [f"bit_clear({i})", *has_room])
            for i, each in enumerate(self._tracked, self._first_bit)
        ]
        alternatives += [
            _when(f"{each.symbols} {after_other}::_", has_room) for each in self._repeatable
        ]
        self._lark.define(f"{self._member}::_", alternatives)
        may_be_empty = not members.required and not members.least
        return f'"{{" {self._member}::0x0' + (' | "{" "}"' if may_be_empty else "")

    def _after_member(self, added: int) -> str:
        """Writes the closing brace or the comma. `added` is 1 if the member is not yet counted."""
        required, least = len(self._members.required), self._members.least
        complete = [f"eq({self._done}, {required})"] if required else []
        complete += [f"ge({self._others}, {least - added})"] if least else []

        # A comma is allowed only if some member can follow it.
        more = self._has_room(added)
        if not self._repeatable:
            bits = f"[{self._first_bit}:{self._first_bit + len(self._tracked)}]"
            more.append(f"not(is_ones({bits}))")
        if more and required:
            more = [f"or(lt({self._done}, {required}), {_all(more)})"]
        name, parameter = self._lark.new_name(), f"incr({self._others})" if added else "_"
        comma = _when(f"{COMMA} {self._member}::{parameter}", more)
        self._lark.define(f"{name}::_", [_when('"}"', complete), comma])
        return name

    def _has_room(self, added: int) -> list[str]:
        most = self._members.most
        return [] if most == math.inf else [f"lt({self._others}, {most - added})"]


def _when(symbols: str, conditions: list[str]) -> str:
    return f"{symbols} %if {_all(conditions)}" if conditions else symbols


def _all(conditions: list[str]) -> str:
    first, *rest = conditions
    return f"and({first}, {_all(rest)})" if rest else first
