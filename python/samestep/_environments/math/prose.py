"""Finds the mathematics in prose: whole expressions, in LaTeX's delimiters or out of them."""

import re


def _nested(opens: str, closes: str, inside: str) -> str:
    """A pattern for balanced brackets, as deep as answers go."""
    pattern = ""
    for _ in range(5):
        pattern = rf"[{opens}](?:{inside}{pattern and '|' + pattern}){{0,500}}+[{closes}]"
    return pattern


_NAME = r"(?<![A-Za-z])(?:sqrt|pi|sin|cos|tan|log|ln|exp|[abcxyz]{2,3})(?![A-Za-z])"
# Not the article, the pronoun, the end of "it's" or a part of "p.m.".
_LETTER = r"(?<![A-Za-z'\u2019])(?![aAI] (?!or |and )[a-z]{2})[A-Za-z](?![A-Za-z'\u2019]|\.[a-z]\.)"
_COMMAND = r"\\(?:[A-Za-z]++|[%{},;!])"
_BRACES = _nested("{", "}", "[^{}]")
_BRACKETS = _nested(r"(\[", r")\]", rf"{_COMMAND}|{_NAME}|{_LETTER}|[^A-Za-z()\[\]\n]")
_NUMBER = (
    r"(?:[1-9]\d{0,2}(?:[ \xa0\u202f]\d{3}(?!\d))++|\d++|(?<![\w.])(?=\.\d))"
    r"(?:[.,:]\d++)*+(?:[eE][-+]?\d++)?"
    r"(?: \d+/\d+| ?%| (?:per ?cent|hundred|thousand|[mb]illion|trillion)\b|"
    r" ?(?i:[ap]\.?m)\b|[a-z]{2,3}\b)?"
)
# A dollar sign is money unless it has a partner that no digit follows, with no words between.
_DELIMITED = (
    r"\$\$(?s:.{1,2000}?)\$\$|\\\[(?s:.{1,2000}?)\\\]|\\\(.{1,500}?\\\)|"
    rf"(?<![\\\d])\$(?:{_COMMAND}|\\.|{_BRACES}|(?! [a-z]{{3}}|\. )[^$\n]){{1,500}}+\$(?!\d)"
)
_SET = r"\\\{.{0,500}?\\\}"
_SYMBOL = r"[\u03b1-\u03c9\u221a\u221e\xb0\xb2\xb3\xb9\u2070-\u207b\xbc-\xbe\u2150-\u215e]"
_ATOM = (
    rf"(?>{_DELIMITED}|{_SET}|(?:\\?\$|[\u20ac\xa3\xa5\u20b9])?{_NUMBER}|{_COMMAND}|{_BRACES}|"
    rf"{_BRACKETS}|{_NAME}|{_LETTER}|{_SYMBOL})"
)
_SIGN = r"(?:[-+\u2212\u2013\xb1]|(?i:negative|minus) )"
_OPERATOR = (
    r"(?:[<>!]=|[-+*/^_=<>\xd7\xf7\xb7\xb1\u2212\u2248\u2260\u2264\u2265\u222a]|(?<=\d )x(?= \d)|"
    r"\\(?:times|cdot|div|pm|approx|[lgn]eq?|cup|in)\b|(?:plus|minus|times|divided by)\b)"
)
_EXPRESSION = re.compile(
    rf"(?:(?<![\w)]){_SIGN})?{_ATOM}"
    rf"(?: *+{_OPERATOR} *+{_SIGN}?{_ATOM}|(?<=[a-z]) (?=\\)|{_ATOM}|"
    rf" (?=[\\\u221a\u03c0])(?!\\[(\[$]){_ATOM}|"
    rf"(?:(?<=\\sqrt)|(?<=\\sin|\\cos|\\tan|\\log)|(?<=\\ln)) {_ATOM})*+"
)
_HAS_VALUE = re.compile(rf"[\d\\$]|{_SYMBOL}|\bpi\b")
_HEDGE = r"(?:(?:maybe|perhaps|possibly|else|it(?:'s| is| could be| might be)) )*"
_OR = rf"[,.]? \(?[Oo]r,? {_HEDGE}|,? (?:maybe|perhaps|possibly) "
_JOINT = re.compile(rf"{_OR}|,? and |[,;] ")
_UNIT_THEN_OR = re.compile(rf"( [a-z]+)(?:{_OR})")

_CLUTTER = re.compile(
    r"<<[^<>\n]*>>|"  # GSM8K's notes for a calculator.
    r"(?m:^[ #]*\d+[.)] (?=[^\n]*[A-Za-z]))|\b[Ss]tep \d+|"
    r"(?:(?<=[\d$)] )m|(?<![A-Za-z\\])(?:[ckm]m|ft|in|yd|units?|m/s))(?:\^\{?[23]\}?|[\xb2\xb3])"
)


def without_clutter(text: str) -> str:
    """The text without the digits that are no values, as in "Step 2" and "cm^2"."""
    return _CLUTTER.sub("", re.sub(r"(?<=[\d)])\*\*(?=-?\d|\()", "^", text))


def find_values(text: str) -> list[tuple[int, int]]:
    """Where each expression stands. A list of them, such as "5 or 8", is one value."""
    spans: list[tuple[int, int]] = []
    for found in _EXPRESSION.finditer(text):
        if not _HAS_VALUE.search(found[0]):
            continue
        start, end = found.span()
        if spans and _continues_list(text, spans[-1][1], start, end):
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def _continues_list(text: str, previous_end: int, start: int, end: int) -> bool:
    between = text[previous_end:start]
    if unit := _UNIT_THEN_OR.fullmatch(between):  # "120 minutes, or 2 hours" is one answer, twice.
        return text.startswith(unit[1], end)
    if between == ", " and re.match(r" (?!and |or )[a-z]", text[end : end + 5]):
        return False  # As in "After day 3, 8 are left".
    return bool(_JOINT.fullmatch(between))


def as_list(value: str) -> str:
    """A value that `find_values` found, with commas in place of the words between its parts."""
    parts = (found[0] for found in _EXPRESSION.finditer(value))
    return ", ".join(filter(_HAS_VALUE.search, parts))
