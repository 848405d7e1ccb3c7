r"""Reads the last \boxed{} of a reply, with the boxes that stand in a list with it."""

import re

BOX = r"(?:\\?boxed|\\fbox|\\framebox)\s*\{"

_BRACE = re.compile(r"\\.|[{}]")
_DECORATION = re.compile(r"\$|\\[()\[\],; ]|\\q?quad|\\text|[{}]")
_JOINT = re.compile(
    r" *|\s*(?:[,;]|,?\s*and)\s*(?:\w+\s*=\s*)?|[^.\n]{0,20}\bor\b[^.\n]{0,20}|\. Or(?: maybe)? "
)
_LOOSE_JOINT = re.compile(r"[^.]{0,40}(?:\band\b|[,;\n])[^.]{0,40}")
_RETRACTION = re.compile(r"\b(?:wait|actually|no|not|oops|sorry|wrong|rather)\b", re.IGNORECASE)
_SECOND_GUESS = re.compile(
    r"[$ ,(]*or (?:maybe |perhaps |possibly )?\$?(-?\d+)\$?\)?(?:\.?\s|\.?$)"
)


def read_boxes(text: str, boxes: list[re.Match[str]], wants_list: bool) -> str | None:
    """Returns None if the last box is empty, and an empty string if it never closes."""
    *earlier, last = boxes
    end = _closing_brace(text, last.end())
    if end is None:
        return ""
    parts = [text[last.end() : end].strip()]
    if not parts[0].strip(". "):  # The prompt's instruction, repeated.
        return None
    if guess := _SECOND_GUESS.match(text, end + 1):
        parts.append(guess[1])
    for box in reversed(earlier):
        end = _closing_brace(text, box.end())
        if end is None or end > last.start() or not _joins(text[end : last.start()], wants_list):
            break
        parts.insert(0, text[box.end() : end].strip())
        last = box
    return ", ".join(dict.fromkeys(filter(None, parts)))


def _joins(between: str, wants_list: bool) -> bool:
    between = _DECORATION.sub("", between)
    if len(between) > 100 or _RETRACTION.search(between):
        return False
    return bool(_JOINT.fullmatch(between) or (wants_list and _LOOSE_JOINT.fullmatch(between)))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
