"""Whether two parsed answers are equal.

math-verify compares their structure. It rounds every number to 6 decimal places, so that all small
ones would be equal, and is therefore given exact numbers only.
"""

from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

import math_verify
import sympy
from math_verify.utils import timeout

_PLACES = 6  # A rounded answer has this many decimal places, and as many significant digits.
_MOST_DIGITS = 12  # Beyond these lies the noise of floating point, as in 0.30000000000000004.
_IRRATIONAL_DIGITS = 100  # Irrational numbers are equal if they agree to so many places.


def are_equal(expected: Any, found: Any, alarm_s: int | None) -> bool:
    if expected == found and expected.atoms(sympy.Pow):  # A tower of powers cannot be worked out.
        return True
    if isinstance(expected, sympy.Ne):  # math-verify fails on these.
        if not isinstance(found, sympy.Ne):
            return False
        expected, found = (sympy.Eq(*each.args, evaluate=False) for each in (expected, found))
    rewrite = timeout(alarm_s)(_map_terms)
    return any(
        math_verify.verify(
            rewrite(expected, reading),
            rewrite(found, reading),
            numeric_precision=_IRRATIONAL_DIGITS,
            timeout_seconds=alarm_s,
            raise_on_error=True,
        )
        for reading in _readings(expected, found)
    )


def _readings(expected: Any, found: Any) -> Iterator[Callable[[Any], Any]]:
    """First compares exactly, and then rounds both to the precision of a decimal among them."""
    yield _exact
    if decimals := expected.atoms(sympy.Float) | found.atoms(sympy.Float):
        lengths = (len(Decimal(str(each)).normalize().as_tuple().digits) for each in decimals)
        digits = min((length for length in lengths if length >= _PLACES), default=_PLACES)
        yield partial(_rounded, digits=min(digits, _MOST_DIGITS))


def _exact(term: Any) -> Any:
    term = term.xreplace({each: sympy.Rational(str(each)) for each in term.atoms(sympy.Float)})
    return term.doit() if term.is_number else term


def _rounded(term: Any, digits: int) -> Any:
    term = _exact(term)
    if not (term.is_number and term.is_finite):
        return term
    real, imaginary = term.evalf(_IRRATIONAL_DIGITS).as_real_imag()
    if not (real.is_Number and imaginary.is_Number):
        return term
    return _round(real, digits) + sympy.I * _round(imaginary, digits)


def _round(number: Any, digits: int) -> Any:
    magnitude = Decimal(str(number)).adjusted()
    scale = sympy.Integer(10) ** max(_PLACES, digits - 1 - magnitude)
    return sympy.floor(sympy.Rational(str(number)) * scale + sympy.S.Half) / scale


def _map_terms(answer: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each side of a relation, and each member of a tuple, set, interval or matrix."""
    if isinstance(answer, sympy.MatrixBase):
        return answer.applyfunc(change)
    if isinstance(answer, sympy.Expr):
        return change(answer)
    if not answer.args:
        return answer
    # The parser's sets remember the order in which they were written.
    parts = [_map_terms(part, change) for part in getattr(answer, "_unsorted_args", answer.args)]
    if isinstance(answer, sympy.Rel):
        return answer.func(*parts, evaluate=False)
    return answer.func(*parts)
