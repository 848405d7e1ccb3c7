"""DAPO's math checker, which compares the last `Answer:` line with the reference as text.

Unlike NeMo RL's, it ignores thoughts and Markdown, and scores 0 if the line offers several answers
or a later mark contradicts it.
"""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from samestep._environments.math.final_answer import marked_answer
from samestep._environments.math.turns import Completion, spoken_turns

# DAPO's normalisation is Minerva's (Lewkowycz et al., 2022). Its quirks and its order are kept, so
# that rewards match NeMo RL's, except where it would take one of several answers for the whole.
_UNITS = (
    "square|ways|integers|dollars|mph|inches|hours|km|units|sue|points|feet|minutes|digits|cents|"
    "degrees|cm|gm|pounds|meters|meals|edges|students|childrentickets|multiples"
)
_REWRITES = [
    (r"^(?!.*=.*(?:\bor\b|\band\b|, )).*=", ""),
    (r"an? ", ""),
    (r"\.\$", "$"),
    (r"\\\$|\\? ", ""),
    (r"mbox", "text"),
    (r",?\\text\{and\}", ","),
    (_UNITS, ""),
    (r"\\text\{m?\}(\^[23])?|\\text\{[s.]\}|\\mathrm\{th\}|\\l?dots", ""),
    (r'\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|"', ""),
    (r"^[^$\d]*\$([^$]*)\$[^$\d]*$", r"\1"),
    *((rf"\\{wrapper}\{{(.*?)\}}", r"\1") for wrapper in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
]
_DAPO_WINDOW = 300  # Characters at the end of a completion in which the answer must stand.
_LAST_ANSWER_LINE = re.compile(r"(?is).*answer\s*:\s*([^\n]+)(.*)")


def answer_text(answer: Any) -> str:
    if isinstance(answer, float):
        return format(Decimal(str(answer)), "f").removesuffix(".0")  # LaTeX misreads 1e-07.
    # A column may hold a whole worked solution, as GSM8K's does.
    return str(answer).rpartition("####")[2].strip()


def dapo(completions: Sequence[Any], answer: Sequence[Any]) -> list[float]:
    """1 where the last `Answer:` line is the reference, once both are normalised."""
    return [
        float(_dapo_answer(completion) == _normalise(answer_text(reference)))
        for completion, reference in zip(completions, answer, strict=True)
    ]


def _dapo_answer(completion: Completion) -> str | None:
    ending = "\n".join(spoken_turns(completion)).rstrip()[-_DAPO_WINDOW:]
    found = _LAST_ANSWER_LINE.match(re.sub(r"\*\*|`|</?answer>", "", ending))
    if found is None:
        return None
    stated, later = _normalise(found[1]), marked_answer(found[2])
    return stated if later is None or _normalise(later) == stated else None


def _normalise(text: str) -> str:
    text = text.strip().removesuffix(".")
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = text.strip()
    return text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text
