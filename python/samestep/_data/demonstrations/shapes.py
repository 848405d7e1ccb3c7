"""Reads a row of SFT or DPO data, in any of TRL's shapes, as conversations or as plain text."""

from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from samestep._data.demonstrations.named import Adapter
from samestep._data.examples import RowFormat, describe_missing, find_cell
from samestep._data.hold_out import wording
from samestep._data.messages import is_written_out, read_messages, refuse_images
from samestep._data.rows import Row, cell, is_blank, refuse_depth
from samestep._data.template_columns import read_tools, read_variables
from samestep._errors import InputError
from samestep._text import Chat, Message, Passage
from samestep._text.masks import is_trained

_REPLIES = "assistant", "function_call"  # The second is ShareGPT's.


class Demonstration(NamedTuple):
    question: list[str]  # Rows that share it are held out together.
    sequences: list[Chat] | list[Passage]  # One, or a chosen and a rejected one.


@dataclass(frozen=True)
class Shape:
    """How one dataset's rows are read."""

    row_format: RowFormat
    adapter: Adapter
    pair_keys: tuple[str, str] | None  # For DPO.
    only_unmask_final: bool

    def read(self, row: Row) -> Demonstration:
        refuse_depth(row)
        refuse_images(row)
        row = self.adapter(row)
        return self._pair(row, self.pair_keys) if self.pair_keys else self._single(row)

    def _single(self, row: Row) -> Demonstration:
        keys = self.row_format.answer_keys
        if self.row_format.question(row) is None and isinstance(text := cell(row, "text"), str):
            return Demonstration(wording(text), [Passage(text, [(0, len(text))])])
        prompt = self._prompt(row)
        # Beside a finished conversation, a column such as `answer` only repeats its result.
        if prompt[-1]["role"] in _REPLIES and cell(row, "completion") is None:
            return Demonstration(wording(prompt), [self._chat([], prompt, row)])
        if (reply := find_cell(row, keys)) is None:
            if any(map(is_trained, prompt)):
                return Demonstration(wording(prompt), [self._chat([], prompt, row)])
            raise InputError(describe_missing("reply", "output_key", keys, row))
        reply = _as_messages(reply, "assistant")
        return Demonstration(wording(prompt), [self._chat(prompt, reply, row)])

    def _pair(self, row: Row, keys: tuple[str, str]) -> Demonstration:
        for name, key in zip(("chosen", "rejected"), keys, strict=True):
            if cell(row, key) is None:
                raise InputError(describe_missing(f"{name} reply", f"{name}_key", (key,), row))
        given = [cell(row, key) for key in keys]
        if self.row_format.question(row) is None and all(isinstance(x, str) for x in given):
            shared = commonprefix(given)  # noqa: RUF071 (these are no paths)
            passages = [Passage(text, [(len(shared), len(text))]) for text in given]
            return Demonstration(wording(shared), passages)
        replies = [_as_messages(reply, "assistant") for reply in given]
        if any(reply[0]["role"] in ("system", "user") for reply in replies):
            prompt = _shared_messages(*replies)
            replies = [reply[len(prompt) :] for reply in replies]
        else:
            prompt = self._prompt(row)
        return Demonstration(wording(prompt), [self._chat(prompt, x, row) for x in replies])

    def _prompt(self, row: Row) -> list[Message]:
        question = self.row_format.question(row)
        if question is None:
            keys = self.row_format.question_keys
            raise InputError(describe_missing("question", "input_key", keys, row))
        if question is cell(row, "instruction") and not is_blank(more := cell(row, "input")):
            question = f"{question}\n\n{more}"  # Alpaca's form.
        return _as_messages(question, "user")

    def _chat(self, prompt: list[Message], replies: list[Message], row: Row) -> Chat:
        messages = [*map(_untrained, prompt), *map(dict, replies)]
        system = cell(row, "system")
        if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        while messages and messages[-1]["role"] != "function_call" and not is_trained(messages[-1]):
            messages.pop()
        roles = [message["role"] for message in messages]
        if "user" not in roles:
            raise InputError("no message of the assistant's follows a user's. Remove the row.")
        first = len(messages) - 1 if self.only_unmask_final else roles.index("user")
        messages[:first] = map(_untrained, messages[:first])
        messages = self.row_format.trusted(self.row_format.worded(messages))
        return Chat(messages, read_tools(row), read_variables(row))


def _as_messages(value: Any, role: str) -> list[Message]:
    if is_written_out(value):
        raise InputError("the messages are written out as text. Save the rows as JSONL.")
    if isinstance(value, str | int | float):
        return [{"role": role, "content": str(value)}]
    if not value:
        raise InputError("it has an empty list of messages. Remove the row.")
    return read_messages(value if isinstance(value, list) else [value])


def _untrained(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] in _REPLIES else dict(message)


def _shared_messages(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """Each of the two keeps at least its last message."""
    count = 0
    while count + 1 < min(len(chosen), len(rejected)) and chosen[count] == rejected[count]:
        count += 1
    if not count:
        raise InputError("the chosen and the rejected conversation begin differently. Remove it.")
    return chosen[:count]
