"""The numbers that a schema allows, computed with exact arithmetic."""

import itertools
import math
import sys
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from mbuild_runtime.grammar.worker.json_schema.digit_regexes import (
    decimals,
    either,
    integers,
    join,
    with_exponent,
)

_LARGEST, _SMALLEST = Fraction(repr(sys.float_info.max)), Fraction(repr(math.ulp(0)))
_MAX_LISTED = 4096
# A larger exponent would make the number infinite when a client parses it.
_ANY_FINITE = (
    r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE](-[0-9]+|\+?[0-9]{1,2}))?"
    r"|-?[1-9](\.[0-9]+)?[eE]\+?([12][0-9]{2}|30[0-7])"
)


class Bound(NamedTuple):
    value: int | float
    exclusive: bool

    def negated(self) -> "Bound":
        return Bound(-self.value, self.exclusive)

    def first_multiple(self, step: Fraction) -> Fraction:
        """Returns the least multiple of `step` that this lower bound allows."""
        # A float bound means its decimal digits, but a validator compares with the float itself.
        exact = Fraction(repr(self.value))
        if step.denominator == 1:
            exact = max(exact, Fraction(self.value))
        return (math.floor(exact / step) + 1 if self.exclusive else math.ceil(exact / step)) * step

    def first_decimal(self) -> Fraction:
        """Returns the least decimal that this lower bound allows, even once it is a float."""
        value = float(min(max(self.value, -sys.float_info.max), sys.float_info.max))
        if value < self.value or (self.exclusive and value == self.value):
            value = math.nextafter(value, math.inf)
        if math.isinf(value):
            return 2 * _LARGEST
        return max(Fraction(repr(value)), Fraction(repr(self.value)))


class NumberRange:
    """The numbers that satisfy some bounds and are multiples of some steps."""

    def __init__(
        self, lows: list[Bound], highs: list[Bound], steps: list[Fraction], *, integer: bool
    ) -> None:
        self._lows, self._negated_highs = lows, [high.negated() for high in highs]
        self._integer = integer
        steps = [*steps, Fraction(1)] if integer else steps
        self.step: Fraction | None = None
        """The least common multiple of the steps."""
        if steps:
            numerator = math.lcm(*(step.numerator for step in steps))
            self.step = Fraction(numerator, math.gcd(*(step.denominator for step in steps)))

    def without_step(self) -> "NumberRange":
        highs = [high.negated() for high in self._negated_highs]
        return NumberRange(self._lows, highs, [], integer=self._integer)

    def multiples(self, step: Fraction) -> tuple[Fraction | None, Fraction | None]:
        """Returns the first and the last multiple of `step` in range. None means no limit."""
        first = max((low.first_multiple(step) for low in self._lows), default=None)
        last = min((-high.first_multiple(step) for high in self._negated_highs), default=None)
        return first, last

    def is_empty(self) -> bool:
        if self.step is None:
            return not self.regex()
        first, last = self.multiples(self.step)
        return first is not None and last is not None and first > last

    def __contains__(self, value: int | float) -> bool:
        for bounds, signed in ((self._lows, value), (self._negated_highs, -value)):
            if any(signed < b.value or (b.exclusive and signed == b.value) for b in bounds):
                return False
        return self.step is None or Fraction(repr(value)) % self.step == 0

    def regex(self) -> str | None:
        """Returns "" if no number is in range, and None if the step has no short expression."""
        step = self.step
        if step is None:
            return self._any_fraction()
        if step == 1:
            return self._integers()
        first, last = self.multiples(step)
        if first is None or last is None or (last - first) / step >= _MAX_LISTED:
            return None
        count = int((last - first) / step) + 1
        return either([_spellings(first + i * step) for i in range(count)])

    def unit_fractions(self) -> tuple[str, str] | None:
        """For a step such as 0.25 or 0.01, returns two expressions that must both match."""
        if self.step is None or self.step.numerator != 1:
            return None
        count = self.step.denominator
        if str(count).rstrip("0") == "1":
            fractions = f"[0-9]{{1,{len(str(count)) - 1}}}"
        elif count <= _MAX_LISTED:
            fractions = either(["0", *(_plain(i * self.step)[2:] for i in range(1, count))])
        else:
            return None
        return self._any_fraction(), rf"-?[0-9]+(\.{fractions}0*)?"

    def _integers(self) -> str:
        first, last = (None if end is None else int(end) for end in self.multiples(Fraction(1)))
        negative = integers(max(-(last or 0), 1), None if first is None else -first)
        return either([integers(max(first or 0, 0), last), join("-", negative)])

    def _any_fraction(self) -> str:
        if not self._lows and not self._negated_highs:
            return _ANY_FINITE
        low = max((bound.first_decimal() for bound in self._lows), default=-_LARGEST)
        high = min((-bound.first_decimal() for bound in self._negated_highs), default=_LARGEST)
        positive = [decimals(max(low, Fraction(0)), high), with_exponent(max(low, _SMALLEST), high)]
        nearest = max(-high, _SMALLEST)
        negative = [decimals(nearest, -low), with_exponent(nearest, -low)]
        return either([self._integers(), *positive, join("-", either(negative))])


def _plain(value: Fraction) -> str:
    """Writes a number whose decimals end, with no exponent."""
    places = next(n for n in itertools.count() if (value * 10**n).denominator == 1)
    return format(Decimal(f"{value * 10**places}e-{places}"), "f")


def _spellings(value: Fraction) -> str:
    return _plain(value).replace(".", r"\.") + ("" if value.denominator == 1 else "0*")
