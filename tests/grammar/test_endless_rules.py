"""A Lark rule that can never be completed is found before a reply can enter it."""

import pytest
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from mbuild_runtime.grammar.worker.endless_rules import endless_rule


@pytest.mark.parametrize(
    ("lark", "rule"),
    [
        ('start: /[a-z]{99}/ x\nx: "(" x ")"', "x"),
        ('start: "a"\n  | y+\ny: ("b" y | z)\nz: y{2}', "z"),
        ('start: %json {"const": "x: ["} x // x: "a"\nx: x "|"', "x"),
        (any_to_lark('root ::= "a" list\nlist ::= "," list'), "list"),
        ('start: x\nx: "(" x? ")"', None),
        ('start: x\nx: "(" [x x] ")" x* x{0,3} x{,2} x~0..1', None),
        ('start: x\nx: "(" x ")"\n\n  | /x: x/', None),
        ('start: x\nx: "(" x ")" |', None),
        ('start: "a"\nunused: unused "b"', None),
        ('%llguidance {}\nstart: x\nx[capture="a:b"]: X\nX: "a"\n%ignore " "', None),
        ('start: x::0x0\nx::_: "a" x::set_bit(0) %if bit_clear(0) | "" %if bit_set(0)', None),
    ],
)
def test_only_a_reachable_endless_rule_is_named(lark, rule):
    assert LLMatcher.validate_grammar(lark) == ""
    assert endless_rule(lark) == rule
