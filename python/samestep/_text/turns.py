"""Finds what a template writes after the policy's turn: the turn's ending, then the new messages.

The turn itself is not rendered, since its ids are known. A placeholder is rendered in its place.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from os.path import commonprefix

from samestep._errors import InputError
from samestep._text import tool_messages as forms
from samestep._text.chats import Chat, Message, Prefill, mark
from samestep._text.template import ChatTemplate
from samestep._text.tool_fitting import fit_tools, marks_in
from samestep._text.tool_messages import is_result

_HERE = mark(0)
_PLAIN_TURN = {"role": "assistant", "content": _HERE}
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
TAG_OR_CHARACTER = re.compile(rf"{TAG.pattern}|.", re.DOTALL)


def text_after_turn(
    chat: Chat, new_messages: list[Message], template: ChatTemplate, tool_format: str
) -> str:
    """`chat` is the conversation before the turn."""
    history = [m for m in chat.messages if not isinstance(m.get("content"), Prefill)]
    fitted = fit_tools(chat._replace(messages=history), template, tool_format)
    ending = _TurnEnding(fitted, template)
    takes_tools = fitted.tools or not chat.tools
    if takes_tools and any(map(is_result, new_messages)):
        for turn, *following in _exchanges(new_messages):
            if ending.shows_results(turn, following):
                return (
                    ending.plain(following)
                    if turn is _PLAIN_TURN
                    else ending.calls(turn, following)
                )
    return ending.plain(forms.results_from_user(forms.calls_written_out(new_messages, tool_format)))


def _exchanges(new_messages: list[Message]) -> Iterator[list[Message]]:
    """Stand-ins for the turn, each followed by the new messages, with the most faithful first.

    Some templates write a result only after its call, and name it after the call. Gemma 4's also
    writes the turn's text after the results, so the mark goes in a call's arguments if it can.
    """
    results = [*takewhile(is_result, new_messages)]
    calls = [_call_for(result) for result in results]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    if len(results) == 1 or (results and all("tool_call_id" in each for each in results)):
        yield [turn, *new_messages]
    if results:
        turn, *following = forms.paired([turn, *new_messages])
        yield [turn, *following]
        yield forms.with_arguments_as_text([turn, *following])
        yield [turn | {"tool_calls": turn["tool_calls"][:1]}, *following]
        yield [turn | {"content": _HERE}, *following]
    yield [_PLAIN_TURN, *new_messages]


def _call_for(result: Message) -> Message:
    function = {"name": result.get("name") or "tool", "arguments": {"text": _HERE}}
    identity = {"id": result["tool_call_id"]} if "tool_call_id" in result else {}
    return {**identity, "type": "function", "function": function}


def _through_first_tag(text: str) -> str:
    return text[: tag.end()] if (tag := TAG.search(text)) else text


class _TurnEnding:
    def __init__(self, chat: Chat, template: ChatTemplate) -> None:
        self._chat = chat
        self._template = template

    def shows_results(self, turn: Message, new_messages: list[Message]) -> bool:
        marks = {at: mark(at + 1) for at, message in enumerate(new_messages) if is_result(message)}
        marked = [
            m | {"content": marks[at]} if at in marks else m for at, m in enumerate(new_messages)
        ]
        _, found, text = self._template.attempt(self._with(turn, *marked)).rpartition(_HERE)
        return bool(found) and marks_in(text).issuperset(marks.values())

    def plain(self, new_messages: list[Message], turn: Message = _PLAIN_TURN) -> str:
        _, found, text = self._template.render(self._with(turn, *new_messages)).rpartition(_HERE)
        if not found:
            raise InputError(
                "the chat template leaves out earlier turns, so it cannot continue one."
            )
        return text

    def calls(self, turn: Message, new_messages: list[Message]) -> str:
        """Like `plain`, but without the end of the placeholder's call, as in `"}}</tool_call>`."""
        text = self.plain(new_messages, turn)
        renderings = [TAG_OR_CHARACTER.findall(each) for each in (text, self._if_last(turn))]
        rest_of_turn = "".join(commonprefix(renderings))  # noqa: RUF071 (these are no paths)
        return text[self._start_of_ending(text, len(rest_of_turn)) :]

    def _start_of_ending(self, text: str, end: int) -> int:
        """`text[:end]` is what the template writes even if no result follows. A turn with calls
        ends as any other does, or else with a tag of its own, such as <|call|>."""
        if (usual := _through_first_tag(self._if_last(_PLAIN_TURN))) in text[:end]:
            return text.rindex(usual, 0, end)
        asked = self._template.attempt(self._with(_PLAIN_TURN, {"role": "user", "content": "?"}))
        if text.startswith(_through_first_tag(asked.rpartition(_HERE)[2]), end):
            return end  # OLMo ends the last turn differently from the others.
        return max((tag.start() for tag in TAG.finditer(text, 0, end)), default=end)

    def _if_last(self, turn: Message) -> str:
        ended = self._with(turn)._replace(opens_reply=False)
        return self._template.attempt(ended).rpartition(_HERE)[2]

    def _with(self, *messages: Message) -> Chat:
        return self._chat._replace(messages=[*self._chat.messages, *messages])
