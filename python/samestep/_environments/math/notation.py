"""Rewrites an answer, as people, programs and models write it, in LaTeX that math-verify reads."""

import re
import unicodedata
from collections.abc import Callable

_SYMBOLS = str.maketrans(
    {
        "\u2212": "-",
        "\u2013": "-",
        "\xd7": r"\times ",
        "\xb7": r"\cdot ",
        "\xf7": "/",
        "\u2044": "/",
        "\xb1": r"\pm ",
        "\u2248": r"\approx ",
        "\u2260": r"\neq ",
        "\u2264": r"\le ",
        "\u2265": r"\ge ",
        "\u222a": r"\cup ",
        "\u221e": r"\infty ",
        "\u221a": "sqrt",
        "\u03c0": r"\pi ",
        "\xb0": r"^\circ ",
        **dict.fromkeys("\u20ac\xa3\xa5\u20b9`"),
    }
)
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_WORDS = "|".join([*_POWERS, "per ?cent", "or", "and"])
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|it|rm)|mbox|boldsymbol)\s*"
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_COLOUR = r"\\(?:text)?color(?:box)?\{[^{}]*\} *"
_LETTER = rf"{_TEXT}\{{ ?([A-Za-z]) ?\}}"
_UNIT_NAME = rf"(?:\\mu *)?{_TEXT}\{{(?![ei]\}})[^{{}}]*\}}(?: *\\Omega)?(?:\^\{{?-?\d\}}?)?"
_UNIT_PRODUCT = rf"{_UNIT_NAME}(?: *(?:\\cdot *)?{_UNIT_NAME})*+"
_UNIT = rf"(?:{_UNIT_PRODUCT}|\\[dt]?frac\{{{_UNIT_PRODUCT}\}}\{{{_UNIT_PRODUCT}\}})"
_EULER = re.compile(r"(?<![A-Za-z\\])(?:e(?![A-Za-z]|[-+]?\d)|(?<![\d.])e(?![A-Za-z]))|\bexp\b")
# In a reference, 2e-1 is twice Euler's number less 1: no program would write 0.2 so.
_MAYBE_EULER = re.compile(r"(?<![\d.])([2-9])e([-+][12])\b")
_PERCENTAGE = re.compile(r"([\d.,]*\d|[\d]* ?\\d?frac\{\d+\}\{\d+\})%")


def _grouped(number: re.Match[str]) -> str:
    """Spaces group thousands. After a comma they part a list, unless a group opens with 0."""
    is_list = "," in number[2] and " 0" not in number[2]
    return number[0] if is_list else re.sub("[, ]", "", number[0])


def _repeating(decimal: re.Match[str]) -> str:
    whole, fixed, repeated = decimal.groups()
    denominator = "9" * len(repeated) + "0" * len(fixed)
    return rf"({whole or 0}.{fixed or 0} + \frac{{{repeated}}}{{{denominator}}})"


def _sum_of_letters(answer: re.Match[str]) -> str:
    return re.sub(_LETTER, r" \1", answer[0])


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?<!\\)\\[()\[\]]|\\?\$|\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?= *=)", ""),
    (r"(?<!\\)\\!\s*", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+", " "),
    (r"^\*\*(.*)\*\*$|^\s*(.*?)[.\s]*$", r"\1\2"),
    (rf"(?:{_COLOUR}|\\underline *){_GROUP}", r"\1"),
    (_COLOUR, ""),
    (rf"(?i)^({_TEXT}\{{)? ?(?:the )?(?:final )?answer(?: is:?|:) *(?(1)\}})", ""),
    (
        rf"(?i)(?<![\d.:])((?:0?\d|1[0-2])(?::\d\d)*) *({_TEXT}\{{ *)?([ap])\.? ?m\b\.?(?(2) *\}})",
        lambda time: f"{time[1]} {time[3].upper()}M",
    ),
    # A vector, a constant in upright type and the letters in a sum are no units.
    (
        r"(?:(?<=\d) *|())\\(?:mathbf|boldsymbol) *\{([A-Za-z])\}",
        lambda vector: vector[2] if vector[1] is None else f" {vector[2]}",
    ),
    (rf"{_TEXT}\{{ *(\\(?!Omega|mu)[A-Za-z]+) *\}}", r" \1 "),
    (rf"^.*{_LETTER} *[-+] *[\d.]* *{_LETTER}.*", _sum_of_letters),
    # Text that holds a value, or changes one, is no unit.
    (rf"{_TEXT}\{{([^{{}}]*(?:\d|\b(?:{_WORDS})\b)[^{{}}]*)\}}(?!\^)", r" \1 "),
    (rf"(?<=[\d)}}]|(?<=\\p)i) *(?:{_UNIT} */? *)+", "\0"),
    (r"(?<=[\d}])(?: +[kM]?\\Omega| *[kM]?\u03a9| *\u03bc[A-Za-z])$", ""),
    (r"\0(?=\d)", ", "),  # As in 3 hours 30 minutes.
    (r"\0", " "),
    (r"\{,\}", ","),
    (r"(?<![\d.])([1-9]\d{0,2})((?:,? +\d{3})+)(?![\d/])", _grouped),
    (r" *(?:per ?cent\b|\\?%)", "%"),
    (r"(?<=\d)(?::00)+\b(?!:)(?<!:\d\d:00)", ""),  # A time of day, and no ratio.
    (r"(\d*)\.(\d*)\\overline\{(\d+)\}", _repeating),
    (rf"(?<=\d) +({'|'.join(_POWERS)})\b", lambda found: rf" \times 10^{{{_POWERS[found[1]]}}}"),
    (r"(?<![\d.])([\d.]*\d)[eE]\+?(-?)0*(\d+)", r"\1 \\times 10^{\2\3}"),
    (r"(?<=\d) (?:x|times) (?=\d)", r" \\times "),
    (r"(?<=\d)i\b", " i"),  # Or math-verify would take it for a real variable.
    (r" plus ", "+"),
    (r"(?i)\b(?:minus|negative) ", "-"),
    (r" divided by ", "/"),
    (r"\*\*", "^"),
    (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"(?<![\d.])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<![\w.}])([\d.]+) +(?=\d)", r"\1, "),  # Or math-verify would add them.
    (r"(?<![\\A-Za-z])sqrt ?(\d+|[a-z]\b)", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])(pi|sin|cos|tan|log|ln|exp)\b", r"\\\1"),
]


def as_latex(answer: str, reference: str) -> str:
    """An answer's 5e-2 is 0.05, unless the reference has Euler's number."""
    if _EULER.search(reference) or _MAYBE_EULER.search(reference):
        answer = _MAYBE_EULER.sub(r"\1e \2", answer)
    answer = re.sub(r"[\xb2\xb3\xb9\u2070\u2074-\u207b]+", r"^{\g<0>}", answer)
    answer = re.sub(r"[\xbc-\xbe\u2150-\u215e]", r" \g<0>", answer)
    answer = unicodedata.normalize("NFKC", answer).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return answer.strip()


def without_fonts(latex: str) -> str:
    return re.sub(rf"{_TEXT}\{{([^{{}}]*)\}}|\\[,;: ]|\\q?quad|~|\$", r"\1 ", latex).strip()


def percentages_as_fractions(latex: str) -> str:
    return _PERCENTAGE.sub(r"\\frac{\1}{100}", latex)
