"""Tells a table's rows from the other lines that people and spreadsheets put below the header.

Lines that cannot be rows are skipped: empty ones, a repeated header (whose column order then
holds), rules, counts of rows or pages, and totals with no question. Lines that may be rows, such as
`Source: ...`, `Week 2` or `Total,1012.5`, are refused, since dropping a row and training on a
footer are both wrong. A footer in unusual words that fills every cell is read as a row.
"""

import re
from collections.abc import Collection

from samestep._data.rows import fold
from samestep._data.table_header import DETAIL, SEPARATOR_LINE, Line, is_spaced

_ANSWER_NAMES = {"answer", "output"}
# Never a question: a rule, a code fence, DOS's end of file, a count of rows or of pages.
_DECORATION = re.compile(
    r"[-=_*+:|~\s]*[-=_*]{3}[-=_*+:|~\s]*|```\w*|\x1a|\(\d+ rows?( affected)?\)|"
    r"\d+ (rows?|records?) (selected|affected|exported|returned)\.?|page \d+( ?(of|/) ?\d+)|"
    r"\W*end of (file|report|data|export|table|list)\W*",
    re.IGNORECASE,
)
_FOOTER = re.compile(
    r"((report|file|data) )?(generated|exported|printed|downloaded|extracted|last updated)"
    r"(:|$| (by|on|at|from|with)\b| \d)|(data )?source:|copyright (\(c\)|\d)|\xa9|page \d+$|"
    r"(rows|records|row count):",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(r"notes?:|\*|confidential\b", re.IGNORECASE)
_TOTAL = re.compile(
    r"((?P<total>(grand |sub[- ]?)?totals?( rows| questions| count)?)|sum|average|mean|count)"
    r"\s*(:\s*[\d.,]*|\(\d+[\w ]*\))?",
    re.IGNORECASE,
)
_TYPE = re.compile(
    r"\W*(str(ing)?|text|int(eger|32|64)?|float(32|64)?|number|bool(ean)?|object)\W*"
)
_FIGURE = re.compile(r"[^\w]*(\d[\d\s.,]*[^\w]*)?|=[A-Z]+\(.*\)")
_LONGEST_NOTE = 300  # Characters.
_USUAL_ROWS = 3  # After this many rows, a line of another shape is suspect.
_OR_JSONL = "Remove the line or, if it is a row, save the file as JSONL"


class AmbiguousLine(Exception):
    """A line may not be a row, and only the user can tell."""

    def __init__(self, number: int, text: str, kind: str, remedy: str = _OR_JSONL) -> None:
        super().__init__(f"line {number}: {text.strip()[:80]!r} looks like {kind}. {remedy}.")


class RowFilter:
    """Sees each record below the header in turn, and raises AmbiguousLine for an unclear one."""

    def __init__(
        self, header: Line, names: list[str], titles: list[str], keys: Collection[str]
    ) -> None:
        self.names = names  # The columns' present order, which a joined file may change.
        self._header = header
        self._titles = {title.strip() for title in titles}
        self._has_comments = any(title.startswith("#") for title in titles)
        self._has_title = any(title.strip()[:1].isalnum() and "=" not in title for title in titles)
        self._keys = [fold(key) for key in keys]
        self._known = {*self._keys, *_ANSWER_NAMES, *map(fold, names)} - {""}
        self._question = self._find_question()
        self._rows = self._bare_rows = self._gaps = 0
        self._blanks = 0  # Empty lines since the last row.
        self._spacing = 1  # Empty lines before every row, since CR CR LF reads as two line ends.
        self._is_parted = self._lists_words = False
        self._if_last: AmbiguousLine | None = None
        self._previous: tuple[int, str] | None = None  # The record before, if it was a row.

    def admits(self, number: int, text: str, cells: list[str]) -> bool:
        """`text` is the record's first line, as it is written."""
        values = [cell.strip() for cell in cells]
        if not any(values):
            self._blanks += 1
            return False
        is_other = self._is_header(number, text, values) or self._is_note(text, values)
        if is_other or self._is_total(number, text, values):
            self._previous = None
            return False
        self._previous = number, text
        self._spacing = min(self._spacing, self._blanks)
        self._is_parted |= self._rows > 0 and self._blanks > self._spacing
        if not self._rows and len(values) > 1 and all(map(_TYPE.fullmatch, values)):
            raise AmbiguousLine(number, text, "the columns' types")
        if self._asked(values):  # Without a question, the row is refused for that.
            self._refuse_comment(number, text)
            self._refuse_footer(number, text, values)
            self._refuse_detail(number, text, values)
        self._rows += 1
        self._gaps += self._blanks > self._spacing
        self._blanks = 0
        return True

    def end_table(self) -> None:
        if self._if_last:
            raise self._if_last

    def _find_question(self) -> int:
        names = [fold(name) for name in self.names]
        return next((names.index(key) for key in self._keys if key in names), 0)

    def _asked(self, values: list[str]) -> str:
        return values[self._question] if self._question < len(values) else ""

    def _is_prose(self, text: str, values: list[str]) -> bool:
        """Whether the line has no delimiters but a sentence's commas."""
        spaced = is_spaced(text, self._header.delimiter) and not self._header.is_spaced
        return len(values) == 1 or spaced

    def _is_header(self, number: int, text: str, values: list[str]) -> bool:
        """Whether the header is repeated here, as it is where files were concatenated."""
        asked = self._asked(values)
        if len(asked) > _LONGEST_NOTE or (asked and fold(asked) not in self._known):
            return False
        folded = [fold(value) for value in values]
        spellings = {fold(name): name for name in self.names if name}
        if sorted(filter(None, folded)) == sorted(map(fold, filter(None, self.names))):
            self.end_table()
            if self._previous and self._has_title and len(self.names) == 1:
                raise AmbiguousLine(*self._previous, "the title of another table")
            self.names = [spellings.get(name, "") for name in folded]
            while not self.names[-1]:
                self.names.pop()
            self._question = self._find_question()
            return True
        if len(self._known.intersection(folded)) > 1 and set(self._keys).intersection(folded):
            remedy = "Give the file one header, with the same columns for all its rows"
            raise AmbiguousLine(number, text, "another header", remedy)
        return False

    def _is_note(self, text: str, values: list[str]) -> bool:
        if text.strip() in self._titles or SEPARATOR_LINE.fullmatch(text):
            return True
        if text.startswith("#") and len(self.names) > 1 and self._is_prose(text, values):
            return len(values) != len(self.names) or self._has_comments
        filled = filter(None, values)
        return all(len(each) <= _LONGEST_NOTE and _DECORATION.fullmatch(each) for each in filled)

    def _is_total(self, number: int, text: str, values: list[str]) -> bool:
        label, *figures = filter(None, values)
        found = len(label) <= _LONGEST_NOTE and _TOTAL.fullmatch(label)
        if not found or not all(len(each) < 40 and _FIGURE.fullmatch(each) for each in figures):
            return False
        if not self._asked(values):
            return True
        if found["total"] or (figures and self._asked(values) == label):
            raise AmbiguousLine(number, text, "a row of totals")
        return False

    def _refuse_comment(self, number: int, text: str) -> None:
        marks = ("#",) if self._has_comments else ("# ", "##")
        alone = len(self.names) == 1 or is_spaced(text, self._header.delimiter)
        if text.startswith(marks) and (alone or self._has_comments):
            remedy = "Remove the line or, if it is a row, put its first cell in quotes"
            raise AmbiguousLine(number, text, "a comment", remedy)

    def _refuse_footer(self, number: int, text: str, values: list[str]) -> None:
        """A note fills fewer cells than a row, and most often stands apart or comes last."""
        width, first = len(self.names), values[0]
        apart = self._blanks > self._spacing and not self._gaps and self._rows > 0
        if len(values) < width and (apart or self._is_prose(text, values)):
            remedy = f"Remove the line or, if it is a row, give it all {width} cells"
            raise AmbiguousLine(number, text, "a title or a footer", remedy)
        is_bare = width > 1 and not any(values[1:])
        is_note = len(first) <= _LONGEST_NOTE and not first.endswith("?")
        footer = _FOOTER.match(first) if is_note else None
        is_odd = is_bare or width == 1 or apart or len(values) < width
        if (footer and (is_odd or footer[0] == first)) or (is_bare and self._is_footnote(first)):
            raise AmbiguousLine(number, text, "a footer")
        if not (is_bare and is_note):
            self._if_last = None
        elif not self._bare_rows and (apart or (self._rows >= _USUAL_ROWS and " " in first)):
            self._if_last = AmbiguousLine(number, text, "a title or a footer")
            if apart:
                self.end_table()
        self._bare_rows += is_bare

    def _refuse_detail(self, number: int, text: str, values: list[str]) -> None:
        """Below an empty line, `Author,Ann Smith` is a footer though it fills every cell."""
        label, asked = values[0], self._asked(values)
        is_pair = self._question == 0 or not any(values[2:])
        is_entry = self._lists_words and asked.isalpha()  # As in a glossary.
        is_row = is_entry or asked.endswith("?") or asked.count(" ") > 3
        if self._is_parted and is_pair and DETAIL.fullmatch(label) and not is_row:
            raise AmbiguousLine(number, text, "a footer")
        self._lists_words = asked.isalpha() and (self._lists_words or not self._rows)

    def _is_footnote(self, cell: str) -> bool:
        return self._rows > 0 and not self._bare_rows and _FOOTNOTE.match(cell) is not None
