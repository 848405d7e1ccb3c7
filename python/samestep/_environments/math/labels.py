"""Answers that look like arithmetic and are not: choices, times, dates and numerals in a base."""

import re

from samestep._environments.math.notation import without_fonts

_CHOICE = re.compile(
    r"\(?([A-J])(?:\)[.:]?|[.:]| [-\u2013\u2014](?= [A-Z][a-z])) +(?![ +*/^=]|- )(.+)"
)
_UNDECIDED = re.compile(
    r"(?<!\w)[A-J](?:\)|[.:] )|\b(?:or|and) |(?:^|[,;] ?)[A-J](?:[.:,]|$)|"
    r"\bis (?:wrong|incorrect|not)\b"
)
_TIME = re.compile(r"([01]?\d|2[0-4])(?::([0-5]\d))?(?::([0-5]\d))?(?: ([AP])M)?")
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)|(\d\d?)[-/](\d\d?)[-/](\d{4})")
_NUMERAL = re.compile(r"\(?(-?\d[\dA-F.]*)\)?_\{? *(\d+) *\}?")


def split_choice(answer: str) -> tuple[str, str] | None:
    """The letter and the content of "(C) 8", unless it is denied or another follows."""
    found = _CHOICE.fullmatch(without_fonts(answer))
    return (found[1], found[2]) if found and not _UNDECIDED.search(found[2]) else None


def same_label(answer: str, wanted: str) -> bool | None:
    """None unless they are times, dates or numerals, which must not be worked out."""
    first, second = _DATE.fullmatch(answer), _DATE.fullmatch(wanted)
    if first or second:
        return bool(first and second and _numbers(first) == _numbers(second))
    first, second = _NUMERAL.fullmatch(answer), _NUMERAL.fullmatch(wanted)
    if first and second:
        return (first[1].lstrip("0"), first[2]) == (second[1].lstrip("0"), second[2])
    first, second = _TIME.fullmatch(answer), _TIME.fullmatch(wanted)
    are_numbers = answer.isdigit() and wanted.isdigit()
    return _same_time(first, second) if first and second and not are_numbers else None


def _numbers(found: re.Match[str]) -> list[int]:
    return [int(part) for part in found.groups() if part]


def _same_time(first: re.Match[str], second: re.Match[str]) -> bool:
    """9 PM is 21:00, and also a 9:00 that does not say which half of the day it is in."""
    if any(int(first[part] or 0) != int(second[part] or 0) for part in (2, 3)):
        return False
    is_unsaid = not (first[4] and second[4]) and int(first[1]) == int(second[1])
    return is_unsaid or _hour(first) == _hour(second)


def _hour(time: re.Match[str]) -> int:
    return int(time[1]) % 12 + 12 * (time[4] == "P") if time[4] else int(time[1])
