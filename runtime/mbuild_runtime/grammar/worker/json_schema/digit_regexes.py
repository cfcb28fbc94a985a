"""Writes regular expressions for the unsigned numbers between two ends, which are both included.

Everywhere here, an empty string stands for a range with nothing in it.
"""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

_PLACES = 40  # an end is rounded inwards to this many decimals; smaller numbers need an exponent
_BELOW_TEN = 10 - Fraction(1, 10**20)


def either(options: Sequence[str]) -> str:
    kept = [option for option in options if option]
    return f"({'|'.join(kept)})" if len(kept) > 1 else "".join(kept)


def join(*parts: str) -> str:
    return "".join(parts) if all(parts) else ""


def _digit(low: int, high: int) -> str:
    return "" if low > high else f"[{low}-{high}]"


def integers(low: int, high: int | None) -> str:
    """`low` is not negative."""
    first, last = str(low), str(high)
    if high is not None and low > high:
        return ""
    if high is not None and len(first) == len(last):
        return _digits(first, last)
    shortest = _digits(first, "9" * len(first))
    if high is None:
        return either([shortest, f"[1-9][0-9]{{{len(first)},}}"])
    between = f"[1-9][0-9]{{{len(first)},{len(last) - 2}}}" if len(last) > len(first) + 1 else ""
    return either([shortest, between, _digits("1".ljust(len(last), "0"), last)])


def _digits(low: str, high: str) -> str:
    """Matches the strings of digits between two that have the same length."""
    rest = len(low) - 1
    if low == high:
        return low
    if (low[1:], high[1:]) == ("0" * rest, "9" * rest):
        return _digit(int(low[0]), int(high[0])) + (f"[0-9]{{{rest}}}" if rest else "")
    if low[0] == high[0]:
        return low[0] + _digits(low[1:], high[1:])
    between = join(_digit(int(low[0]) + 1, int(high[0]) - 1), f"[0-9]{{{rest}}}")
    lowest, highest = _digits(low[1:], "9" * rest), _digits("0" * rest, high[1:])
    return either([low[0] + lowest, between, high[0] + highest])


def decimals(low: Fraction, high: Fraction) -> str:
    """Matches the numbers that are written with a decimal point. `low` is not negative."""
    first, last = math.ceil(low * 10**_PLACES), math.floor(high * 10**_PLACES)
    if first > last:
        return ""
    (low_whole, low_part), (high_whole, high_part) = (divmod(n, 10**_PLACES) for n in (first, last))
    low_digits, high_digits = (f"{part:0{_PLACES}}".rstrip("0") for part in (low_part, high_part))
    if low_whole == high_whole:
        return rf"{low_whole}\.{_fraction(low_digits, high_digits)}"
    lowest = rf"{low_whole}\.{_fraction(low_digits, None)}"
    between = join(integers(low_whole + 1, high_whole - 1), r"\.[0-9]+")
    return either([lowest, between, rf"{high_whole}\.{_fraction('', high_digits)}"])


def _fraction(low: str, high: str | None) -> str:
    """Matches one or more digits after a decimal point. The ends have no trailing zero."""
    if not low and not high:
        return "[0-9]+" if high is None else "0+"

    def starting_with(digit: int, low: str, high: str | None) -> str:
        return f"{digit}({_fraction(low, high)}){'' if low else '?'}"

    first, (last, high_rest) = int(low[:1] or 0), (int(high[0]), high[1:]) if high else (9, None)
    if first == last:
        return starting_with(first, low[1:], high_rest)
    between = join(_digit(first + 1, last - 1), "[0-9]*")
    return either(
        [starting_with(first, low[1:], None), between, starting_with(last, "", high_rest)]
    )


def with_exponent(low: Fraction, high: Fraction) -> str:
    """Matches numbers such as 2.5e-7, with one digit before the point. `low` is positive."""
    if low > high:
        return ""
    first, last = _magnitude(low), _magnitude(high)
    forms = [join(r"[1-9](\.[0-9]+)?[eE]", _exponents(first + 1, last - 1))]
    for exponent in dict.fromkeys((first, last)):
        scale = Fraction(10) ** exponent
        least, most = max(low / scale, Fraction(1)), min(high / scale, _BELOW_TEN)
        mantissa = either([_digit(math.ceil(least), math.floor(most)), decimals(least, most)])
        forms.append(join(mantissa, "[eE]", _exponents(exponent, exponent)))
    return either(forms)


def _magnitude(value: Fraction) -> int:
    estimate = Decimal(value.numerator).adjusted() - Decimal(value.denominator).adjusted()
    return estimate if value >= Fraction(10) ** estimate else estimate - 1


def _exponents(low: int, high: int) -> str:
    positive, negative = integers(max(low, 0), high), integers(max(-high, 1), -low)
    return either([join(r"\+?0?", positive), join("-0?", negative)])
