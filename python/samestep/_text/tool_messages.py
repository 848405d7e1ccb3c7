"""The forms that tool calls and their results can take in a conversation."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from samestep._text.chats import Message
from samestep._text.replies.calls import FORMATS
from samestep._text.replies.formats.form import ToolCall

Call = dict[str, Any]


def function_of(call: Any) -> dict[str, Any]:
    """Of a call or a tool, whether or not it is wrapped as in OpenAI's API."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def with_function(call: Any, **fields: Any) -> Call:
    """A copy of a call or a tool, with those fields changed."""
    is_wrapped = isinstance(call, dict) and "function" in call
    function = function_of(call) | fields
    return call | {"function": function} if is_wrapped else function


def calls_of(message: Message) -> list[Call]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


def is_result(message: Message) -> bool:
    return message.get("role") == "tool"


def text_of(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(str(part["text"]) for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def paired(messages: list[Message]) -> list[Message]:
    """Gives each result a call, and the two an id of nine characters, as Mistral's must be."""
    fitted: list[Message] = []
    for turn, results in _exchanges(messages):
        waiting = [*calls_of(turn)]
        if turn.get("role") != "assistant" or not (waiting or results):
            fitted += [turn, *results]
            continue
        calls = [_take_call(waiting, result) for result in results] + waiting
        calls = [_identified(call, f"c{len(fitted) + at:08}") for at, call in enumerate(calls)]
        fitted.append({"content": "", **turn, "tool_calls": calls})
        fitted += [
            result | {"tool_call_id": call["id"], "name": call["function"]["name"]}
            for result, call in zip(results, calls, strict=False)
        ]
    return fitted


def with_arguments_parsed(messages: list[Message]) -> list[Message]:
    """OpenAI's API has them as JSON text, which most templates would encode a second time."""

    def parsed(call: Call) -> Call:
        is_text = isinstance(function_of(call).get("arguments"), str)
        return with_function(call, arguments=_arguments(call)) if is_text else call

    return [m | {"tool_calls": [*map(parsed, calls_of(m))]} if calls_of(m) else m for m in messages]


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    def spelt(call: Call) -> Call:
        return with_function(call, arguments=json.dumps(_arguments(call), ensure_ascii=False))

    return [m | {"tool_calls": [*map(spelt, calls_of(m))]} if calls_of(m) else m for m in messages]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For paired messages. Llama's template refuses a second call, and gpt-oss's drops it."""
    fitted: list[Message] = []
    for turn, results in _exchanges(messages):
        if not calls_of(turn):
            fitted += [turn, *results]
        for at, call in enumerate(calls_of(turn)):
            kept = {key: turn[key] for key in ("role", "weight") if key in turn}
            said = kept | {"content": ""} if at else turn
            fitted += [said | {"tool_calls": [call]}, *results[at : at + 1]]
    return fitted


def calls_written_out(messages: list[Message], tool_format: str) -> list[Message]:
    """Each turn's calls become part of its text, as the model would have written them."""

    def written(turn: Message) -> Message:
        calls = [_as_tool_call(call) for call in calls_of(turn)]
        content = "\n".join(filter(None, [text_of(turn), FORMATS[tool_format].write(calls)]))
        return {key: turn[key] for key in turn if key != "tool_calls"} | {"content": content}

    return [written(message) if calls_of(message) else message for message in messages]


def results_from_user(messages: list[Message]) -> list[Message]:
    fitted: list[Message] = []
    follows_result = False
    for message in messages:
        if not is_result(message):
            fitted.append(message)
        else:
            earlier = f"{fitted.pop()['content']}\n" if follows_result else ""
            block = f"<tool_response>\n{text_of(message)}\n</tool_response>"
            fitted.append({"role": "user", "content": earlier + block})
        follows_result = is_result(message)
    return fitted


def _exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it."""
    starts = [at for at, message in enumerate(messages) if not at or not is_result(message)]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def _take_call(waiting: list[Call], result: Message) -> Call:
    """The call with the result's id, or else the next. An error may answer no call at all."""
    if not waiting:
        return {"name": result.get("name") or "tool"}
    ids = [call.get("id") if isinstance(call, dict) else None for call in waiting]
    wanted = result.get("tool_call_id")
    return waiting.pop(ids.index(wanted) if wanted in ids else 0)


def _identified(call: Call, id_: str) -> Call:
    function = {"name": function_of(call).get("name", "tool"), "arguments": _arguments(call)}
    return {"id": id_, "type": "function", "function": function}


def _as_tool_call(call: Call) -> ToolCall:
    arguments = _arguments(call)
    named = arguments if isinstance(arguments, dict) else {"input": arguments}
    return ToolCall(str(function_of(call).get("name")), named)


def _arguments(call: Call) -> Any:
    arguments = function_of(call).get("arguments", {})
    if arguments == "":  # As the API writes a call without any.
        return {}
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments
