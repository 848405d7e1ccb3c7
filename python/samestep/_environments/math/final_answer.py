"""Finds the answer on which a reply ends, however it is marked up."""

import re
from typing import Literal

from samestep._environments.math.boxes import BOX, read_boxes
from samestep._environments.math.labels import split_choice
from samestep._environments.math.prose import as_list, find_values, without_clutter

Kind = Literal["value", "list", "words"]  # The reference's. A choice's letter counts as words.

_MARK = re.compile(
    rf"(?P<box>{BOX})|(?P<tag><(?:final_)?answer>|<solution>)|(?P<hashes>####|\\boxed )|"
    r"(?P<phrase>(?:\b(?:final[ _]?)?answers?|\bfinal result|"
    r"\b(?:correct|right|best) (?:option|choice)|"
    r"(?P<amends>\bcorrect(?:ed)? (?:value|result|total|number|sum|count|amount|solution)))"
    r"(?:(?: (?:to|for) [^.\n]{1,60}?)? (?:is|are|should be|must be|will be)\b ?:?|"
    r"[\"']? ?[:=\uff1a]| *\n)|\u7b54\u6848[\u662f\u4e3a:\uff1a]+)|"
    r"(?P<admission>\b(?:I made an? (?:mistake|error)|I was wrong|I mis[cr]\w+|oops|"
    r"(?:that|this)(?:(?:'s| is| was) (?:wrong|incorrect|a mistake)|"
    r"(?:(?:'s| is| was) not| isn't| (?:can't|cannot) be| doesn't (?:seem|look)) "
    r"(?:right|correct))|scratch that|my (?:mistake|bad))\b)|"
    r"(?P<retry>\blet(?: me|'s| us) (?:re-?(?:compute|calculate|count|do)|"
    r"(?:try|start) (?:again|over)|(?:fix|correct) (?:that|this))\b)|"
    r"(?P<correction>\b(?:wait|actually|no|sorry|correction)\b"
    r"(?:[ ,:.!a-z]{0,20}?\b(?:it's|it is|should be|I meant?|make that)\b|[,:.!]))",
    re.IGNORECASE,
)
_FILLER = re.compile(
    r"(?:[\s:,*_`\"'~\u2248]|\b(?:therefore|thus|then|actually|indeed|just|simply|exactly|about|"
    r"approximately|probably|either|equal to|option|choice)\b)*",
    re.IGNORECASE,
)
# Before "answer" and after it, these show that a sentence speaks of an answer and gives none.
_ABOUT_AN_ANSWER = re.compile(
    r"\b(?:(?:check|verify|confirm|test)(?:ing)?(?: the| my| our| this)?|wrong|incorrect|previous|"
    r"common|tempting|other|remaining|(?-i:If|Had|Without|Otherwise)\b[^.\n]*) $",
    re.IGNORECASE,
)
_POINTS_BACK = re.compile(r"\b(?:this|that|these|those|your|his|her|their|each) $", re.IGNORECASE)
_VERDICT = re.compile(
    r"(?:not|correct|right|wrong|incorrect|consistent|reasonable|valid|unique|clear|obvious|too|"
    r"confirmed|verified)\b"
)
_VERB = re.compile(
    r"\b(?:(?:is|was|are|were|does|did|would|could|has|have|had)(?:n't)?|can(?:not)?|will|won't|"
    r"fails|works|gives|makes|leaves|seems|too)\b"
)
_ENDORSED = re.compile(r" is (?:the (?:\w+ )?(?:answer|result|total)|right|correct)\b")
_CONFIRMED = re.compile(
    r"(?<!not )(?<!n't )\b(?:yes|holds|check\w*|verif\w+|confirm\w*|matches|same|"
    r"as (?:before|expected)|(?:is|was|'s) (?:right|correct))\b",
    re.IGNORECASE,
)
_DOUBT = re.compile(r"\b(?:wait|hmm+|actually|no|hold on)\W*$", re.IGNORECASE)
_NEW_RESULT = re.compile(
    r"\b(?:so|therefore|thus|hence),? (?:it|the (?:total|result))(?:'s| is| should be| must be) ",
    re.IGNORECASE,
)
# "That is wrong" after these rejects a value that was only tried.
_TRIAL = re.compile(r"(?:\d\?|\b(?:If|Suppose|Try)\b[^.\n]*\d[^.\n]*\.?)[ A-Za-z,]{0,10}$")
_YES_OR_NO = re.compile(r"(yes|no|true|false)(?:[,;:]| [-\u2013\u2014]) ", re.IGNORECASE)
_WAVERING = re.compile(r"\b(?:yes|or|maybe|wait|actually)\b|\b(?:no|true|false)\b(?! \w)", re.I)
_BOLD_SIGN = re.compile(r"(?<![\d)])\*\*|\*\*(?!-?\d|\()")  # And not Python's power.
_ROUGHLY = re.compile(r"about|approximately|[~\u2248]")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n|$")
_ASIDE = re.compile(r"\b(?:because|since|not|if|when|as|rather than|instead of)\b|[(;]")
_COMPARISON = re.compile(r" (?:more|less|fewer|greater|times)\b[a-z ]{0,20} (?:than|as)\b")
_WORKED_OUT = re.compile(r"(?:=|\bequals|\bwhich (?:is|gives|makes)) *$")
_DURATION = re.compile(r"\d+ (?:second|minute|hour|day|week|month|year)s?\b")
_ASKS_HOW_LONG = re.compile(r"\b(?:can|could|will|would|takes?|took|finish\w*|complet\w+)\b[^.]*$")
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence|total|altogether|finally)\b", re.IGNORECASE)
# These bound the work on a reply that repeats itself.
_REACH = 2000  # Characters after a mark in which its value must lie.
_MOST_MARKS = 100


def final_answer(text: str, kind: Kind = "value") -> str | None:
    """The last marked answer, or else a bold value, or else the last. Empty if it was cut short."""
    marked = marked_answer(text, kind)
    return _unmarked_answer(text, kind) if marked is None else marked


def marked_answer(text: str, kind: Kind = "value") -> str | None:
    written, text = text, _BOLD_SIGN.sub("", text)
    marks = list(_MARK.finditer(text))
    for mark in reversed(marks[-_MOST_MARKS:]):
        after = text[mark.end() : mark.end() + _REACH]
        boxes = [box for box in marks if box["box"] and box.end() <= mark.end()]
        if mark["box"]:
            answer = read_boxes(text, boxes, kind == "list")
        elif mark["tag"]:
            answer = _tagged(after.partition("<answer>")[0].partition("</")[0].strip(), kind)
        elif mark["admission"] or mark["retry"]:
            answer = None if kind == "words" else _reworked(mark, kind)
        elif mark["correction"]:
            is_reply = kind == "words" and mark[0].lower().startswith("no")
            answer = None if is_reply else _corrected(mark, without_clutter(after))
        else:
            answer = _stated(mark, written, kind, after_box=bool(boxes))
        if answer is not None:
            return answer
    return None


def _unmarked_answer(text: str, kind: Kind) -> str | None:
    text = without_clutter(text)
    if kind == "words" and (bold := re.findall(r"\*\*([^*\n:]+)\*\*", text)):
        return str(bold[-1])
    if kind == "words" and "\n" not in text.strip() and (opening := _opening_word(text.strip())):
        return opening
    value = _bold_value(text) or _last_value(text.replace("**", ""))
    return value or (text.strip() if kind == "words" else None) or None


def _tagged(inside: str, kind: Kind) -> str | None:
    is_prose = re.search(r"(?<![\\{A-Za-z])[A-Za-z]{3,}\b(?!\()|\.\s", inside)
    if kind == "words" or not is_prose:
        return inside or None
    plain = without_clutter(inside)
    goes_on = find_values(plain[_start_of(_SENTENCE_END.search(plain)) :])
    opening = None if goes_on and not _stands_alone(plain) else _opening_value(plain)
    return opening or _unmarked_answer(inside, kind) or inside


def _stands_alone(text: str, most_words: int = 3) -> bool:
    """Whether the text opens by giving a value: "8 apples", and not "7 is too small"."""
    values = find_values(text)
    if not values or values[0][0] > 0:
        return False
    rest = text[values[0][1] :]
    rest = rest[: min(_start_of(each.search(rest)) for each in (_SENTENCE_END, _ASIDE))]
    is_brief = len(rest.split()) <= most_words and not _VERB.search(rest)
    return is_brief or bool(_ENDORSED.match(rest))


def _reworked(mark: re.Match[str], kind: Kind) -> str | None:
    """The last value after "I made a mistake" or "Let me recompute", unless that only checks."""
    after = mark.string[mark.end() :]
    rejects_trial = mark[0].lower().startswith("th") and _precedes(_TRIAL, mark)
    is_redone = _precedes(_DOUBT, mark) or _CONCLUSION.search(after)
    if rejects_trial or (mark["retry"] and (_CONFIRMED.search(after) or not is_redone)):
        return None
    return _unmarked_answer(after, kind)


def _corrected(mark: re.Match[str], after: str) -> str | None:
    """The value in "Wait, it's 8", if it is the reply's last. "Wait, 5 + 3 is" begins a check."""
    after = _FILLER.sub("", after, count=1)
    values = find_values(after)
    if len(values) == 1 and values[0][0] == 0 and "=" not in after:
        is_given = _stands_alone(after, most_words=_REACH if mark[0][-1].isalpha() else 3)
        return _opening_value(after) if is_given else None
    results = list(_NEW_RESULT.finditer(after))
    if not results or mark[0].lower().startswith("no") or _CONFIRMED.search(after):
        return None
    result = after[results[-1].end() :]
    return _opening_value(result) if len(find_values(result)) == 1 else None


def _stated(mark: re.Match[str], written: str, kind: Kind, after_box: bool) -> str | None:
    """What follows a mark such as "The answer is", if that states an answer."""
    whole = without_clutter(mark.string[mark.end() : mark.end() + _REACH])
    after = _FILLER.sub("", whole, count=1)
    only_rounds = after_box and _ROUGHLY.search(whole.removesuffix(after))
    is_in_box = after_box and after.startswith("}")
    if only_rounds or is_in_box or _speaks_of_one(mark, after_box) or _VERDICT.match(after):
        return None
    sentence = after[: _start_of(_SENTENCE_END.search(after))]
    values = find_values(after)
    if mark["amends"] and not after_box and values and values[-1][0] > len(sentence):
        return None  # A step of the working.
    if kind == "words" and not after.startswith(("$", "\\")):
        is_heading = mark["hashes"] and after[len(sentence) :].strip(". \n")
        words = _words(sentence)
        is_remark = after[:1].isdigit() or re.match(r"[a-z]\S* \S+ \S", words or "")
        return None if is_heading or (after_box and is_remark) else words
    if values and values[0][0] == 0:
        heads_working = _opens_reply(mark) and "=" in sentence and values[-1][0] > len(sentence)
        return None if heads_working else _opening_value(after)
    is_label = mark["phrase"] and mark[0].endswith((":", "\n")) and not _opens_reply(mark)
    if is_label or sentence.startswith("that ") or "final" in mark[0].lower():
        return _bold_in_sentence(written, mark.end()) or _last_value(sentence)
    return None


def _speaks_of_one(mark: re.Match[str], after_box: bool) -> bool:
    points_back = after_box and not mark[0].endswith(" be") and _precedes(_POINTS_BACK, mark)
    return bool(mark["phrase"]) and (points_back or _precedes(_ABOUT_AN_ANSWER, mark))


def _precedes(pattern: re.Pattern[str], mark: re.Match[str]) -> bool:
    return bool(pattern.search(mark.string, max(mark.start() - 100, 0), mark.start()))


def _bold_in_sentence(written: str, start: int) -> str | None:
    """`start` is a place in the text without its signs for bold, which `written` still has."""
    for sign in _BOLD_SIGN.finditer(written):
        if sign.start() >= start:
            break
        start += len(sign[0])
    after = re.sub(r"^(?:\*\*(?!\S)|[\s:])+", "", without_clutter(written[start : start + _REACH]))
    return _bold_value(after[: _start_of(_SENTENCE_END.search(after))])


def _opens_reply(mark: re.Match[str]) -> bool:
    return not mark.string[: mark.start()].strip("# \n")


def _words(sentence: str) -> str | None:
    """An answer in words, or a letter that names a choice, without the reasons for it."""
    words = re.split(r",? (?:because|since|as|which)\b|, not |\"|'[,}]", sentence)[0].strip()
    choice = re.match(r"\(?([A-Z])[):](?!,? (?:or|and) )", sentence)
    return _opening_word(words) or (choice[1] if choice else words) or None


def _opening_word(text: str) -> str | None:
    """The "Yes" of "Yes, it is prime", or the whole of a choice such as "C) Paris"."""
    if (verdict := _YES_OR_NO.match(text)) and not _WAVERING.search(text, verdict.end()):
        return verdict[1]
    return text if split_choice(text) else None


def _opening_value(text: str) -> str | None:
    """The value with which the text opens, or what its sentence then works that out to be."""
    values = find_values(text)
    if not values or values[0][0] > 0 or _COMPARISON.match(text, values[0][1]):
        return None
    chosen = values[0]
    stop = min(_start_of(each.search(text, chosen[1])) for each in (_SENTENCE_END, _ASIDE))
    for start, end in values[1:]:
        if start < stop and _WORKED_OUT.search(text, 0, start):
            chosen = start, end
    return as_list(text[chosen[0] : chosen[1]])


def _bold_value(text: str) -> str | None:
    """The last value in bold, unless the reply draws a conclusion after it."""
    for bold in reversed(list(re.finditer(r"\*\*([^*\n]+)\*\*", text))):
        if bold[1].endswith(":") or not find_values(bold[1]):
            continue
        later = text[_start_of(_SENTENCE_END.search(text, bold.end())) :]
        if (_CONCLUSION.search(later) or "=" in later) and find_values(later):
            return None
        # It may be the end of a list, or a part of an expression.
        before, plain = text[: bold.end()].replace("**", ""), text.replace("**", "")
        spans = [span for span in find_values(plain) if span[0] < len(before)]
        return as_list(plain[slice(*spans[-1])]) if spans else None
    return None


def _last_value(text: str) -> str | None:
    values = find_values(text)
    while len(values) > 1 and _is_aside(text, values[-2], values[-1][0]):
        values.pop()
    return as_list(text[values[-1][0] : values[-1][1]]) if values else None


def _is_aside(text: str, previous: tuple[int, int], start: int) -> bool:
    """Whether a value only comments on the one before: "8, not 5", "2 * 4 = 8 in 5 days"."""
    between = text[previous[1] : start + 1]
    is_denied = re.search(r"\b(?:not|rather than|instead of) .$", between)
    is_bracketed = re.fullmatch(r"(?: (?!is|are)[a-z]+)? \([^.)\n]*", between)
    is_circumstance = re.fullmatch(
        r"(?: [a-z]+){0,3} (?:in|for|per|over|after)(?: the)? .", between
    )
    is_result = re.search(r"\d *=", text[slice(*previous)])
    is_period = _DURATION.match(text, start) and not _ASKS_HOW_LONG.search(
        text, max(start - 100, 0), start
    )
    return bool(is_denied or is_bracketed or (is_circumstance and (is_result or is_period)))


def _start_of(found: re.Match[str] | None) -> int:
    return found.start() if found else _REACH
