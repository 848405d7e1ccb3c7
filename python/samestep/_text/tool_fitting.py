"""Makes sure that the model sees a conversation's tools, calls and results, whatever the template.

Templates silently drop what they do not support. So each form of the conversation is rendered with
placeholders (marks) in it, and the first form whose placeholders all appear in the text is used.
"""

import json
from collections.abc import Iterator
from typing import Any

from samestep._text import tool_messages as forms
from samestep._text.chats import NONCE, Chat, Message, mark
from samestep._text.replies.calls import FORMATS
from samestep._text.template import ChatTemplate
from samestep._text.tool_messages import calls_of, function_of, is_result, with_function


def uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(is_result(m) or calls_of(m) for m in chat.messages)


def fit_tools(chat: Chat, template: ChatTemplate, tool_format: str) -> Chat:
    if chat.tools:
        tools = _tools_for(template, chat)
        if tools is None:
            return _without_template(chat, template, tool_format)
        chat = chat._replace(tools=tools)
    if not uses_tools(Chat(chat.messages)):
        return chat
    chats = (chat._replace(messages=each) for each in _forms(chat.messages, tool_format))
    fitted = next((each for each in chats if _shows_calls_and_results(template, each)), None)
    return fitted or chat._replace(messages=_written_out(chat.messages, tool_format))


def marks_in(text: str) -> set[str]:
    return {NONCE + rest[:7] for rest in text.split(NONCE)[1:]}


def _forms(messages: list[Message], tool_format: str) -> Iterator[list[Message]]:
    if (parsed := forms.with_arguments_parsed(messages)) != messages:
        yield parsed
    yield messages
    paired = forms.paired(messages)
    yield paired
    yield forms.with_arguments_as_text(paired)
    yield forms.one_call_a_turn(paired)
    yield forms.calls_written_out(messages, tool_format)


def _written_out(messages: list[Message], tool_format: str) -> list[Message]:
    return forms.results_from_user(forms.calls_written_out(messages, tool_format))


def _shows_calls_and_results(template: ChatTemplate, chat: Chat) -> bool:
    marks: list[str] = []

    def new_mark() -> str:
        marks.append(mark(len(marks)))
        return marks[-1]

    marked = [dict(message) for message in chat.messages]
    for message in marked:
        if is_result(message):
            message["content"] = new_mark()
        elif calls := calls_of(message):
            message["tool_calls"] = [with_function(call, name=new_mark()) for call in calls]
    text = template.attempt(chat._replace(messages=marked))
    return bool(text) and marks_in(text).issuperset(marks)


def _tools_for(template: ChatTemplate, chat: Chat) -> list[dict[str, Any]] | None:
    """The tools in a shape that the template writes, or None if it has no place for them."""
    given = chat.tools or []
    wrapped = [{"type": "function", "function": function_of(tool)} for tool in given]
    for tools in [given] if given == wrapped else [given, wrapped]:
        marked = [with_function(tool, name=mark(at)) for at, tool in enumerate(tools)]
        text = template.attempt(Chat(_opening(chat.messages), marked, chat.variables))
        if marks_in(text).issuperset(map(mark, range(len(tools)))):
            return tools
    return None


def _without_template(chat: Chat, template: ChatTemplate, tool_format: str) -> Chat:
    """The tools go into the system message, or the first user message if there can be none."""
    listed = "\n".join(json.dumps(function_of(t), ensure_ascii=False) for t in chat.tools or [])
    guide = f"You have these tools:\n{listed}\n\nTo call one, write:\n{FORMATS[tool_format].sample}"
    first, *rest = _written_out(chat.messages, tool_format)
    if first.get("role") == "system":
        messages = [first | {"content": f"{forms.text_of(first)}\n\n{guide}"}, *rest]
    elif _shows_system_message(template, chat):
        messages = [{"role": "system", "content": guide}, first, *rest]
    else:
        messages = [first | {"content": f"{guide}\n\n{forms.text_of(first)}"}, *rest]
    return chat._replace(messages=messages, tools=None)


def _shows_system_message(template: ChatTemplate, chat: Chat) -> bool:
    messages = [{"role": "system", "content": mark(0)}, *_opening(chat.messages)]
    return mark(0) in template.attempt(Chat(messages, None, chat.variables))


def _opening(messages: list[Message]) -> list[Message]:
    """Up to the first question."""
    asked = (at for at, message in enumerate(messages) if message.get("role") == "user")
    return messages[: next(asked, 0) + 1]
