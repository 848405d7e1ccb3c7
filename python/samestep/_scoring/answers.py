"""Answers as text: what the math checkers share, and DAPO's check, which compares strings."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

# DAPO's normalisation is Minerva's (Lewkowycz et al., 2022). Its quirks and its order are kept, so
# that rewards match NeMo RL's.
_UNITS = (
    "square|ways|integers|dollars|mph|inches|hours|km|units|sue|points|feet|minutes|digits|cents|"
    "degrees|cm|gm|pounds|meters|meals|edges|students|childrentickets|multiples"
)
_REWRITES = [
    (r".*=", ""),
    (r"an? ", ""),
    (r"\.\$", "$"),
    (r"\\\$|\\? ", ""),
    (r"mbox", "text"),
    (r",?\\text\{and\}", ","),
    (_UNITS, ""),
    (r"\\text\{m?\}(\^[23])?|\\text\{[s.]\}|\\mathrm\{th\}|\\l?dots", ""),
    (r'\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|"', ""),
    (r"^.*?\$(.*?)\$.*", r"\1"),
    *((rf"\\{wrapper}\{{(.*?)\}}", r"\1") for wrapper in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
]
# A number as programs and word processors write it. In LaTeX 1e-07 is Euler's number less 7, so
# only an exponent with a sign and two digits counts.
_TYPESET = str.maketrans({"\u2013": "-", "\u2212": "-", "\xa0": None, "\u202f": None})
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]\d\d)?")
_DAPO_WINDOW = 300  # Characters at the end of a completion in which the answer must stand.


def completion_text(completion: str | list[dict[str, Any]]) -> str:
    if isinstance(completion, str):
        return completion
    return "".join(turn.get("content") or "" for turn in completion if turn["role"] == "assistant")


def answer_text(answer: Any) -> str:
    if isinstance(answer, float):
        return format(Decimal(str(answer)), "f").removesuffix(".0")  # LaTeX misreads 1e-07.
    # GSM8K's `answer` column, which reward functions get unchanged, is a whole worked solution.
    return str(answer).rpartition("####")[2].strip()


def plain_number(text: str) -> str | None:
    """The number in ASCII digits without an exponent, if the text is one and is not so written."""
    number = _NUMBER.fullmatch(text.translate(_TYPESET))
    if number is None or (text.isascii() and not number[2]):
        return None
    return format(Decimal(number[0]), "f")


def dapo(completions: Sequence[Any], answer: Sequence[Any]) -> list[float]:
    """1 where the last `Answer:` line is the reference, once both are normalised."""
    scores = []
    for completion, reference in zip(completions, answer, strict=True):
        stated = re.findall(r"(?i)answer\s*:\s*(.+)", completion_text(completion)[-_DAPO_WINDOW:])
        right = bool(stated) and _normalise(stated[-1]) == _normalise(answer_text(reference))
        scores.append(float(right))
    return scores


def _normalise(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()
