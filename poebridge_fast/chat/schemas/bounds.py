"""Numbers and their bounds, in the forms that llguidance keeps exactly.

It holds every number as a float, reads the 17th digit inexactly, and lets some open bounds through. So a
bound is moved inwards to a closed one that it can hold. That also keeps out 0.99999999999999999999 below an
open bound of 1, which a client would read as 1.
"""

import math
from decimal import ROUND_CEILING, ROUND_DOWN, Context, Decimal
from typing import Any

KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LARGEST = 9_220_000_000_000_000_000  # a round number that fits 64 bits, and a float
_DECIMALS = 22  # a float holds the powers of ten up to this one
_UPWARDS = Context(prec=15, rounding=ROUND_CEILING, Emin=14 - _DECIMALS)
_End = tuple[float, bool]  # a bound, and whether it is open


def exact(number: float) -> float:
    """For a `const` or an `enum`."""
    if abs(number) <= _LARGEST and float(number) == number:
        if number == int(number):
            return int(number)
        _, digits, exponent = Decimal(repr(number)).as_tuple()
        if int("".join(map(str, digits))) <= 2**53 and int(exponent) >= -_DECIMALS:
            return number
    raise ValueError(f"{str(number)[:40]} has more digits than can be enforced: make it a string")


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema that stands for this one's bounds."""
    kinds = schema.get("type")
    is_integer = kinds == "integer" or (isinstance(kinds, list) and "number" not in kinds)
    lower = _ends(schema.get("minimum"), schema.get("exclusiveMinimum"), 1)
    upper = _ends(schema.get("maximum"), schema.get("exclusiveMaximum"), -1)
    if lower and upper and _is_empty(max(lower), max(upper), is_integer):
        kind = "integer" if is_integer else "number"
        raise ValueError(f"the range is empty: no {kind} lies between its minimum and its maximum")
    least, most = _least(lower, 1, is_integer), _least(upper, -1, is_integer)
    most = None if most is None else -most
    if least is not None and most is None and least >= 10**17:  # llguidance has no open range from there
        most = Decimal(_LARGEST)
    if most is not None and least is None and most <= -(10**17):
        least = Decimal(-_LARGEST)
    ends = {name: end for name, end in (("minimum", least), ("maximum", most)) if end is not None}
    if len(ends) == 2 and ends["minimum"] > ends["maximum"]:
        raise ValueError("no number between the bounds is short enough to be enforced")
    found = {name: int(end) if is_integer else float(end) for name, end in ends.items()}
    # llguidance leaves out a number whose digits begin a bound's: up to 0.55 it allows 0.50, but not 0.5.
    decimals = max((-int(end.normalize().as_tuple().exponent) for end in ends.values()), default=0)
    cut = {_cut(end, places) for end in ends.values() for places in range(1, decimals)}
    inside = [x for x in sorted(cut) if x % 1 and ends.get("minimum", x) <= x <= ends.get("maximum", x)]
    return {"anyOf": [found, {"enum": [float(x) for x in inside]}]} if inside else found


def _ends(bound: Any, open_bound: Any, sign: int) -> list[_End]:
    """The lower bounds of the numbers times `sign`."""
    if isinstance(open_bound, bool):  # as in draft 4
        bound, open_bound = (None, bound) if open_bound else (bound, None)
    given = [(value, is_open) for value, is_open in ((bound, False), (open_bound, True)) if value is not None]
    if any(type(value) not in (int, float) or value != value for value, _ in given):
        raise ValueError("a bound must be a number")
    return [(sign * value, is_open) for value, is_open in given]


def _is_empty(lower: _End, negated_upper: _End, is_integer: bool) -> bool:
    (least, is_least_open), (most, is_most_open) = lower, (-negated_upper[0], negated_upper[1])
    if is_integer and -math.inf < least < math.inf:
        least, is_least_open = math.floor(least) + 1 if is_least_open else math.ceil(least), False
    return least > most or (least == most and (is_least_open or is_most_open))


def _least(ends: list[_End], sign: int, is_integer: bool) -> Decimal | None:
    """The closed bound that stands for them."""
    if any(value >= _LARGEST for value, _ in ends):
        raise ValueError(f"a number beyond {sign * _LARGEST:.2e} cannot be enforced")
    inwards = _integer_from if is_integer else _number_from
    return max((inwards(max(value, -_LARGEST), is_open) for value, is_open in ends), default=None)


def _integer_from(bound: float, is_open: bool) -> Decimal:
    least = math.floor(bound) + 1 if is_open else math.ceil(bound)
    return Decimal(int(float(least) if float(least) >= least else math.nextafter(least, math.inf)))


def _number_from(bound: float, is_open: bool) -> Decimal:
    """A client may read the digits as a float or, if they are whole, as an integer."""
    least = _UPWARDS.create_decimal(repr(bound))
    while (lowest := min(float(least), math.ceil(least))) < bound or (is_open and lowest == bound):
        least = _UPWARDS.next_plus(least)
    return least


def _cut(number: Decimal, places: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-places), ROUND_DOWN, Context(prec=60))
