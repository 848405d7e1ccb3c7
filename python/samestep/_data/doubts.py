"""Rows that can be read, though perhaps not as they were meant. Only the user can tell."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from samestep._data.examples import Example
from samestep._data.messages import is_written_out
from samestep._data.rows import fold

_TOTALS = {"total", "totals", "subtotal", "grand total", "sum"}
# What a spreadsheet's number formats make of an answer, and the math checker does not undo.
_FORMATS = {
    re.compile(r"(?!-?[1-9]\d{0,2},\d{3}$)-?\d+([.\s]\d{3})*,\d+"): "a decimal comma",
    re.compile(r"-?\d{1,3}( \d{3})+(\.\d+)?|-?\d{1,3}(\.\d{3}){2,}"): "grouped thousands",
    re.compile(r"\(\d+(\.\d+)?\)|\d[\d,.]*-"): "an accountant's minus sign",
}


class Doubts:
    def __init__(self, is_table: bool) -> None:
        self._is_table = is_table
        self._spellings: dict[str, str] = {}  # The first of each column, by its folded name.
        self._first_rows: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def consider(self, row: int, question: object, example: Example) -> None:
        for doubt in self._about(question, example):
            self._first_rows.setdefault(doubt, row)
            self._counts[doubt] += 1

    def notices(self, place: Callable[[int], str]) -> list[str]:
        more = {doubt: f" and {n - 1:,} more" * (n > 1) for doubt, n in self._counts.items()}
        return [f"{place(row)}{more[doubt]}: {doubt}" for doubt, row in self._first_rows.items()]

    def _about(self, question: object, example: Example) -> Iterator[str]:
        if is_written_out(question):
            yield "the messages are written out as text, which the model sees. Save them as JSONL."
        if self._is_table and str(question).strip(" :").lower() in _TOTALS:
            yield "this is read as a question. If it is a row of totals, remove it."
        if self._is_table and example.env_name == "math":
            for pattern, feature in _FORMATS.items():
                if pattern.fullmatch(example.answer.strip()):
                    yield f"if the answer has {feature}, it is misread. Write numbers as -1234.5."
        if example.env_name != "math":
            for name in example.columns:
                first = self._spellings.setdefault(fold(name), name)
                if first not in example.columns:
                    yield f"rewards get {name!r} and {first!r} as two columns. Spell them alike."
