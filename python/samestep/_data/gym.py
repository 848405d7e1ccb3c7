"""NeMo Gym's rows. Gym's agent builds the real prompt, so the one made here is an estimate."""

import json
from typing import Any

from samestep._data.examples import Example
from samestep._data.rows import Row
from samestep._errors import InputError
from samestep._text import Chat, Prompt

_REQUEST = "responses_create_params"
_NO_INPUT = "(The agent makes the prompt.)"


class GymRowFormat:
    env_name = "nemo_gym"
    question_keys = (_REQUEST,)

    def example(self, row: Row) -> Example:
        request = row.get(_REQUEST)
        if not isinstance(request, dict) or not isinstance(request.get("input"), str | list):
            raise InputError(
                f'a NeMo Gym row needs {{"{_REQUEST}": {{"input": text or a list of items}}}}. '
                f"This one has {_describe(row)}."
            )
        try:
            json.dumps(row, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"the row cannot be sent to NeMo Gym as JSON: {error}.") from None
        return Example(_messages(request), None, row, self.env_name)

    def chat(self, example: Example) -> Chat:
        return Chat(self.conversation(example.prompt))

    def conversation(self, prompt: Prompt) -> list[dict[str, Any]]:
        assert isinstance(prompt, list)
        return prompt


def _describe(row: Row) -> str:
    request = row.get(_REQUEST)
    if _REQUEST not in row:
        return f"the columns {list(row)}"
    if isinstance(request, dict) and "input" not in request:
        return f"no input among {list(request)}"
    return f"{(request['input'] if isinstance(request, dict) else request)!r:.60} there"


def _messages(request: Row) -> list[dict[str, Any]]:
    """One system message at most, then users and assistants in turn, as strict templates want."""
    items = request["input"]
    said = [("user", items)] if isinstance(items, str) else map(_role_and_text, items)
    messages: list[dict[str, Any]] = []
    for role, text in [("system", _text(request.get("instructions"))), *said]:
        if not text:
            continue
        if role == "system" and messages and messages[-1]["role"] != "system":
            role = "user"
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += f"\n{text}"
        else:
            messages.append({"role": role, "content": text})
    if all(message["role"] != "user" for message in messages):
        messages.append({"role": "user", "content": _NO_INPUT})
    return messages


def _role_and_text(item: Any) -> tuple[str, str]:
    if not isinstance(item, dict):
        raise InputError(f'write {item!r:.60} in input as {{"role": "user", "content": ...}}.')
    kind, role = item.get("type") or "message", item.get("role")
    if kind == "function_call":
        return "assistant", f"{item.get('name')}({item.get('arguments')})"
    if kind == "function_call_output":
        return "user", _text(item.get("output"))
    if kind != "message":
        return "assistant", ""  # Reasoning, which templates may drop, and kinds yet to come.
    if role not in ("system", "developer", "user", "assistant"):
        raise InputError(f"the role {role!r:.60} is not system, developer, user or assistant.")
    return "system" if role == "developer" else role, _text(item.get("content"))


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_part(part) for part in content)
    return "" if content is None else _part({"text": content})


def _part(part: Any) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else None
    if not isinstance(text, str):
        raise InputError("a message's content is not text. Only text is supported.")
    return text
