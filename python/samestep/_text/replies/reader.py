"""One reader for whole replies and for streams, so that the two cannot disagree."""

from samestep._text.replies.calls import FORMATS, take_calls
from samestep._text.replies.formats.form import Reply
from samestep._text.replies.formats.harmony import HarmonyReader
from samestep._text.replies.scanner import MarkerScanner
from samestep._text.replies.schemas import ToolSchemas
from samestep._text.replies.thoughts import REASONING_TAGS


def parse_reply(
    text: str,
    tool_format: str | None,
    tools: ToolSchemas,
    *,
    reasoning: bool = False,
    in_thought: bool = False,
) -> Reply:
    reader = reader_for(tool_format, tools, reasoning=reasoning, in_thought=in_thought)
    return reader.read(text, last=True)


def reader_for(
    tool_format: str | None,
    tools: ToolSchemas,
    *,
    reasoning: bool,
    in_thought: bool,
    may_call: bool = True,
) -> "Reader":
    if tool_format == "harmony":
        return HarmonyReader(may_call=may_call)
    form = tool_format if may_call else None
    return ReplyReader(form, tools, reasoning=reasoning, in_thought=in_thought)


class ReplyReader:
    """Each read gives what has become certain. Tool calls come with the last.

    Space around a thought, and at the end of a reply with calls, is the template's and is dropped.
    Without `reasoning`, the thought stays in the content as it is. No call is read inside it.
    """

    def __init__(
        self, tool_format: str | None, tools: ToolSchemas, *, reasoning: bool, in_thought: bool
    ) -> None:
        self._format = FORMATS[tool_format] if tool_format else None
        self._tools = tools
        self._reasoning = reasoning
        self._thought = _Thought(in_thought, verbatim=not reasoning)
        self._first_call = MarkerScanner([self._format.opener] if self._format else [])
        self._from_first_call: list[str] = []
        self._content = _Trimmer(leading=False)

    def read(self, piece: str, *, last: bool) -> Reply:
        if self._format is None and not self._reasoning:
            return Reply(piece, None, [], False)
        thought, answer = self._thought.split(piece, last)
        if self._format is None:
            return Reply(answer, thought or None, [], False)
        kept, thought = ("", thought) if self._reasoning else (thought, "")
        content = self._content.feed(kept + self._before_calls(answer))
        if not last:
            return Reply(content, thought or None, [], False)
        rest = self._first_call.held + "".join(self._from_first_call)
        rest, calls, malformed = take_calls(rest, self._format, self._tools)
        content += self._content.feed(rest)
        content += "" if calls else self._content.space
        return Reply(content, thought or None, calls, malformed)

    def _before_calls(self, piece: str) -> str:
        before, rest = ("", piece) if self._from_first_call else self._first_call.feed(piece)
        if rest:
            self._from_first_call.append(rest)
        return before


Reader = ReplyReader | HarmonyReader


class _Trimmer:
    """Holds space back until something follows it, and may drop what comes before anything."""

    def __init__(self, *, leading: bool) -> None:
        self._skipping = leading
        self._spaces: list[str] = []

    @property
    def space(self) -> str:
        return "".join(self._spaces)

    def feed(self, piece: str) -> str:
        piece = piece.lstrip() if self._skipping else piece
        solid = piece.rstrip()
        if not solid:
            self._spaces.append(piece)
            return ""
        text = self.space + solid
        self._skipping, self._spaces = False, [piece[len(solid) :]]
        return text


class _Thought:
    """Separates the thought that opens a reply from the answer. An unclosed one runs to the end."""

    def __init__(self, already_open: bool, *, verbatim: bool) -> None:
        self._verbatim = verbatim  # Whether the thought keeps its tags and the space around them.
        self._already_open = already_open
        self._state = "start"
        self._leading_spaces: list[str] = []
        self._opening = ""
        self._end = MarkerScanner([*REASONING_TAGS.values()])  # Until its own is known.
        self._trimmer = _Trimmer(leading=True)

    def split(self, piece: str, last: bool) -> tuple[str, str]:
        thought = ""
        if self._state == "start":
            piece = self._start(piece, last)
        if self._state == "thought":
            thought, piece = self._think(piece, last)
        if self._state == "gap" and (piece := piece.lstrip()):
            self._state = "answer"
        return thought, piece

    def _start(self, piece: str, last: bool) -> str:
        solid = piece if self._opening else piece.lstrip()
        self._leading_spaces.append(piece[: len(piece) - len(solid)])
        self._opening += solid
        tag = next(filter(self._opening.startswith, REASONING_TAGS), "")
        if tag:
            self._end = MarkerScanner([REASONING_TAGS[tag]])
        if tag and not self._verbatim:
            self._state = "thought"
            return self._opening.removeprefix(tag)
        if not (tag or last) and any(each.startswith(self._opening) for each in REASONING_TAGS):
            return ""
        self._state = "thought" if tag or self._already_open else "answer"
        return "".join(self._leading_spaces) + self._opening

    def _think(self, piece: str, last: bool) -> tuple[str, str]:
        thought, rest = self._end.feed(piece)
        if rest is None:
            thought += self._end.held if last else ""
            return thought if self._verbatim else self._trimmer.feed(thought), ""
        closer = next(filter(rest.startswith, REASONING_TAGS.values()))
        if self._verbatim:
            self._state = "answer"
            return thought + closer, rest.removeprefix(closer)
        self._state = "gap"
        return self._trimmer.feed(thought), rest.removeprefix(closer)
