"""Reads a reference and a completion's final answer in the same way, and compares them."""

import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import math_verify

from samestep._environments.math.equality import are_equal
from samestep._environments.math.final_answer import Kind, final_answer, marked_answer
from samestep._environments.math.labels import same_label, split_choice
from samestep._environments.math.notation import as_latex, percentages_as_fractions
from samestep._environments.math.turns import Completion, spoken_turns

# Only the box is read, so that no part of an unreadable answer stands for the whole.
_BOX_ONLY = math_verify.LatexExtractionConfig(
    try_extract_without_anchor=False, boxed_match_priority=0
)
_ALARM_S = 5
# In characters, beyond ten times the reference. A longer answer is wrong, and slow to parse.
_LONGEST_ANSWER, _LONGEST_WORKING = 300, 4000
_WORDS = re.compile(r"(?:\\text\w*\{)?\s*\(?([^\W\d_]+(?:[ '-][^\W\d_]+)*)\)?\s*\}?")
_VARIABLES = re.compile("a?b?c?d?h?k?m?n?p?q?r?s?t?u?v?w?x?y?z?")
_LIST = re.compile(r",(?!\d{3}(?!\d))|;|\b(?:or|and)\b")
_RELATION = re.compile(r"[=<>]|\\[lgn]eq?\b")
# math-verify takes these for units, and would drop the t of 2t.
_LAST_VARIABLE = re.compile(r"(?<![A-Za-z\\])(?:[a-z]|ab)$")
# A few letters that touch a number are variables, as in 5xy, unless they spell one of these.
_SHORT_UNIT = (
    r"[kcmndM]?(?:[mgslL]|Hz|Pa)|[kKMGT]B|[kmM][NVAJW]|h|hrs?|min|sec|ft|in|yd|mi|lbs?|oz|[mk]ph|"
    r"gal|mol|cal|deg|rad|yrs?|day|st|nd|rd|th|[AP]M|USD|eV|cc|sq"
)
_LAST_UNIT = re.compile(
    rf"(?<=[\d}}%])(?: *(?:{_SHORT_UNIT})| *(?!abc|w?xyz)[A-Za-z]{{4,}}|"
    r" +(?!(?:[abcxyz]{2,4}|mn|pq|uv)\b)(?:[A-Za-z]{2,}|[A-DF-Z]))"
    r"(?:[ /][A-Za-z]+)*(?:\^\{[23]\})?$"
)


class _Parsed(NamedTuple):
    text: str
    value: Any  # None if it is not mathematics that math-verify can read.


def is_right(completion: Completion, reference: str) -> bool:
    if "\\boxed" in reference:  # A worked solution.
        reference = marked_answer(reference, "list") or reference
    wanted = as_latex(reference, reference)
    if not wanted:
        raise ValueError(f"math-verify cannot read the reference answer {reference!r}")
    answers = (final_answer(turn, _kind_of(wanted)) for turn in reversed(spoken_turns(completion)))
    answer = next((each for each in answers if each is not None), "")
    if not answer or len(answer) > _LONGEST_WORKING + 10 * len(wanted):
        return False
    if (choice := split_choice(answer)) and not split_choice(reference):
        words = _WORDS.fullmatch(wanted)
        answer = choice[0] if words and re.fullmatch("[A-J]", words[1]) else choice[1]
    forms = _forms(as_latex(answer, reference), wanted)
    return any(_matches(*pair) for form in forms for pair in _without_percent(form, wanted))


def _kind_of(wanted: str) -> Kind:
    if _LIST.search(wanted):
        return "list"
    return "words" if _WORDS.fullmatch(wanted) else "value"


def _forms(answer: str, wanted: str) -> list[str]:
    """The result at the end of a chain of equations, both exact and rounded if both are given."""
    if _RELATION.search(wanted) or _LIST.search(answer):
        return [answer]
    result = re.split(r"(?<![<>!])=", answer)[-1].strip()
    if result.count("{") != result.count("}"):  # The sign was in a subscript.
        return [answer]
    exact, _, rounded = (part.strip() for part in result.rpartition(r"\approx"))
    is_rounding = re.match(r"-?\d+\.\d", rounded) and re.search(r"[\\/^]", exact)
    return [exact, rounded] if is_rounding else [rounded]


def _without_percent(answer: str, wanted: str) -> Iterator[tuple[str, str]]:
    yield percentages_as_fractions(answer), percentages_as_fractions(wanted)
    if ("%" in answer) != ("%" in wanted):  # Asked for a percentage, one writes 25 and another 25%.
        yield answer.replace("%", ""), wanted.replace("%", "")


def _matches(answer: str, wanted: str) -> bool:
    if answer == wanted:
        return True
    if len(answer) > _LONGEST_ANSWER + 10 * len(wanted):
        return False
    if (same := same_label(answer, wanted)) is not None:
        return same
    if not _repeats_agree(answer, wanted):
        return False
    words, wanted_words = _WORDS.fullmatch(answer), _WORDS.fullmatch(wanted)
    if words and wanted_words and not _VARIABLES.fullmatch(wanted_words[1]):
        return words[1].casefold() == wanted_words[1].casefold()  # As products, dog would be god.
    expected = _parse(wanted, may_end_in_unit=bool(re.search(r"\d [a-z]$", wanted)))
    if not getattr(expected.value, "free_symbols", True):
        answer = _LAST_UNIT.sub("", answer)
    if getattr(expected.value, "is_number", False):
        answer = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", answer)  # A decimal comma.
    found = _parse(answer)
    if expected.value is None or found.value is None:
        return bool(found.text) and found.text.replace(" ", "") == expected.text.replace(" ", "")
    return are_equal(expected.value, found.value, _alarm_s())


def _repeats_agree(answer: str, wanted: str) -> bool:
    """math-verify reads a bare list as a set, so that 2, 2, 3 would be 2, 3."""
    found, expected = ([part.strip() for part in _LIST.split(each)] for each in (answer, wanted))
    if len(expected) == 1 or re.search(r"[(\[]|\\\{", answer + wanted):
        return True
    found, expected = list(filter(None, found)), list(filter(None, expected))
    repeated = {part for each in (found, expected) for part in each if each.count(part) > 1}
    return all(
        sum(_matches(each, part) for each in found)
        == sum(_matches(each, part) for each in expected)
        for part in repeated
    )


def _parse(latex: str, may_end_in_unit: bool = False) -> _Parsed:
    guard = r"\," if _LAST_VARIABLE.search(latex) and not may_end_in_unit else ""
    parts = math_verify.parse(
        f"\\boxed{{{latex}{guard}}}",
        [_BOX_ONLY],
        extraction_mode="first_match",
        parsing_timeout=_alarm_s(),
        raise_on_error=True,
    )
    text = next((part for part in parts if isinstance(part, str)), "")
    return _Parsed(text, next((part for part in parts if not isinstance(part, str)), None))


def _alarm_s() -> Any:
    """math-verify times itself with SIGALRM, which only the main thread may set."""
    return _ALARM_S if threading.current_thread() is threading.main_thread() else None
