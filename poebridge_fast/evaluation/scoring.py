"""Scoring by the last boxed answer. lm-eval's own GSM8K and MATH tasks do not look in the box.

The box is read without its units and fonts. It is compared as a number, so that 0.75 equals three quarters,
or failing that after lm-eval's LaTeX normalisation. There is no algebra: x+1 does not equal 1+x.
"""

import re
from decimal import Decimal
from fractions import Fraction

from lm_eval.tasks.hendrycks_math.utils import is_equiv

_BOX = re.compile(r"(?:boxed|fbox)\s*\{|\\boxed\s+([^\s${]+)")
_BRACES = re.compile(r"\\.|[{}]")  # an escaped brace is one match, and so opens and closes nothing
_UNITS = re.compile(r"(?<=[^\s=])(\s|\\[ ,]|~)*\\(text|mbox|mathrm)\{(?![ie]\})[^{}\d]*\}(\^\{?\d\}?)?$")
_FONT = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"^[a-zA-Z]\s*=|\\?[$%]|\\[!, ]|\^\{?\\circ\}?|°|\s")
_NUMBER = re.compile(r"-?((\d+|\d{1,3}(,\d{3})+)(\.\d+)?|\.\d+)")
_FRACTION = re.compile(r"(-?)\\[dt]?frac(\{[^{}]+\}|\d)(\{[^{}]+\}|\d)")


def last_boxed(text: str) -> str | None:
    """What the last box holds. None if there is no box, or if the text ends inside it."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    box = boxes[-1]
    if box[1] is not None:  # \boxed 5
        return box[1]
    depth = 1
    for brace in _BRACES.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[box.end() : brace.start()].strip()
    return None


def is_correct(response: str, answer: str) -> bool:
    """Whether the last box holds the same number as `answer`, or the same LaTeX once that is normalised."""
    given = last_boxed(response)
    if not given:
        return False
    given, answer = _plain(given), _plain(answer)
    number = _as_number(given)
    return (number is not None and number == _as_number(answer)) or is_equiv(given, answer)


def _plain(text: str) -> str:
    """Without units, fonts or a full stop. lm-eval would take the "or" in "1 or 2" for a unit."""
    return _FONT.sub(r"\1", _UNITS.sub("", text.removesuffix("."))).strip()


def _as_number(text: str) -> Fraction | None:
    """Reads 1,200 and \\$1200.00 alike, and 0.75, 3/4 and \\frac34."""
    text = _DECORATION.sub("", text.replace("{,}", ","))
    fraction = _FRACTION.fullmatch(text)
    parts = [fraction[2].strip("{}"), fraction[3].strip("{}")] if fraction else text.split("/", 1)
    if not all(map(_NUMBER.fullmatch, parts)):
        return None
    top, bottom = (Fraction(Decimal(part.replace(",", ""))) for part in [*parts, "1"][:2])
    sign = -1 if fraction and fraction[1] else 1
    return sign * top / bottom if bottom else None
