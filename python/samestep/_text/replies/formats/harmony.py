"""gpt-oss's Harmony format. A reply is several messages, and each one's header says what it is."""

import re

from samestep._text.replies.formats.form import Format, Reply, ToolCall, dump, from_json_arguments
from samestep._text.replies.scanner import MarkerScanner
from samestep._text.replies.schemas import ToolSchemas

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_OPENER = f"{_CHANNEL}commentary"
_FIRST_HEADERS = _CHANNEL, " to=", _START  # The prompt has written the role.
_RECIPIENT = re.compile(r"\bto=functions\.([\w.-]++)")


def _parse(message: str, _tools: ToolSchemas) -> list[ToolCall]:
    header, _, arguments = message.partition(_MESSAGE)
    if not (recipient := _RECIPIENT.search(header)):
        raise ValueError("not a call of a function")
    return [from_json_arguments(recipient[1], arguments)]


def _write(calls: list[ToolCall]) -> str:
    messages = (f"{_OPENER} to=functions.{name} json{_MESSAGE}{dump(each)}" for name, each in calls)
    return f"{_END}{_START}assistant".join(messages)


HARMONY = Format(
    _OPENER,
    _END,
    lambda _, start: start,
    _parse,
    _write,
    _write([ToolCall("TOOL", {"PARAMETER": "VALUE"})]),
)


class HarmonyReader:
    """As ReplyReader. Thoughts never go to the content, where the template would refuse them."""

    def __init__(self, *, may_call: bool) -> None:
        self._may_call = may_call
        self._state = "start"  # Then "header", or for its message "reasoning", "content" or "call".
        self._scanner = MarkerScanner([_MESSAGE])
        self._held: list[str] = []  # A header, and its message if that is a call.
        self._new: dict[str, list[str]] = {"content": [], "reasoning": []}
        self._calls: list[ToolCall] = []
        self._malformed = False

    def read(self, piece: str, *, last: bool) -> Reply:
        if self._state == "start":
            piece = self._start(piece, last)
        for part in re.split(f"(?={re.escape(_MESSAGE)})", piece):  # No text is scanned twice.
            while part:
                part = self._feed(part)
        if last:
            self._new.get(self._state, self._held).append(self._scanner.held)
            self._end_message()
        content, reasoning = ("".join(pieces) for pieces in self._new.values())
        self._new = {"content": [], "reasoning": []}
        calls = self._calls if last else []
        return Reply(content, reasoning or None, calls, last and self._malformed)

    def _start(self, piece: str, last: bool) -> str:
        """A reply that begins with no header is plain text, up to any that follows."""
        text, self._held = "".join([*self._held, piece]), []
        if text.startswith(_FIRST_HEADERS):
            self._state = "header"
        elif last or not any(header.startswith(text) for header in _FIRST_HEADERS):
            self._state, self._scanner = "content", MarkerScanner([_END, _CHANNEL])
        else:
            self._held, text = [text], ""
        return text

    def _feed(self, piece: str) -> str:
        """Returns what follows the end of a header or of a message."""
        text, rest = self._scanner.feed(piece)
        self._new.get(self._state, self._held).append(text)
        if rest is None:
            return ""
        if self._state == "header":
            self._begin_message()
            return rest.removeprefix(_MESSAGE)
        self._end_message()
        return rest.removeprefix(_END)

    def _begin_message(self) -> None:
        header = "".join(self._held)
        self._scanner = MarkerScanner([_END])
        if re.search(r"\bto=", header):
            self._state, self._held = "call", [header, _MESSAGE]
        else:
            self._state = "reasoning" if f"{_CHANNEL}analysis" in header else "content"
            self._held = []

    def _end_message(self) -> None:
        held, is_call = "".join(self._held), self._state == "call" and self._may_call
        self._state, self._scanner, self._held = "header", MarkerScanner([_MESSAGE]), []
        try:
            self._calls += _parse(held, None) if is_call else []
        except ValueError:
            self._malformed, is_call = True, False
        if not is_call:
            self._new["content"].append(held.removeprefix(f"{_START}assistant"))
