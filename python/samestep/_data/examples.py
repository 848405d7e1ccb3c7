"""Finds a row's question and answer, and builds its prompt."""

import string
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from samestep._data.messages import is_written_out, read_messages, refuse_images
from samestep._data.rows import Row, cell, fold, is_blank
from samestep._data.template_columns import read_tools
from samestep._errors import InputError
from samestep._files import read_text
from samestep._text import MAX_TEMPLATE_CHARS, Chat, Prefill, Prompt, TrustedText

NO_ENVIRONMENT = "none"  # The env_name of rows that nothing scores.


class Example(NamedTuple):
    """A prompt as reward functions see it: a string if its row held one, or else messages."""

    prompt: Prompt
    answer: Any
    columns: Row
    env_name: str


@dataclass(frozen=True)
class RowFormat:
    """How one dataset's rows are read. Of several keys, the first that a row has is used."""

    question_keys: tuple[str, ...]
    answer_keys: tuple[str, ...]
    answer_marker: str | None  # The answer is what follows it.
    prompt_format: str
    system_prompt: str | None
    env_name: str

    def question(self, row: Row) -> Any:
        return find_cell(row, self.question_keys)

    def example(self, row: Row) -> Example:
        refuse_images(row)
        question, answer = self.question(row), find_cell(row, self.answer_keys)
        prompt: Prompt
        if isinstance(question, list):
            messages = read_messages(question)
            if (use := self.last_reply(row)) == "answer":
                answer = messages.pop().get("content")
            elif use == "prefill" and not messages[-1].get("content"):
                messages.pop()
            # A solution may take several messages.
            while use in ("answer", "hidden") and messages and messages[-1]["role"] == "assistant":
                messages.pop()
            prompt = self.worded(messages)
        elif self.env_name == "math" and answer is None and is_written_out(question):
            raise InputError("the messages are written out as text. Save the rows as JSONL.")
        elif isinstance(question, str | int | float):
            prompt = self.prompt_format.format(question)
        else:
            raise InputError(describe_missing("question", "input_key", self.question_keys, row))
        answer = self._answer(answer, row)
        if len(self.answer_keys) == 1 and "answer" in row and self.env_name != "math":
            row = row | {"answer": answer}  # The recipe has said which column is the answer.
        return Example(prompt, answer, row, self.env_name)

    def last_reply(self, row: Row) -> Literal["answer", "prefill", "hidden"] | None:
        """How a final assistant message is used, or None if the row does not end with one.

        It is the answer if the row has no other. Otherwise a `prompt` column's is a prefill, as in
        TRL. Any other column's may be the worked solution, so it is hidden from the model.
        """
        question = self.question(row)
        messages = read_messages(question) if isinstance(question, list) else []
        if not messages or messages[-1]["role"] != "assistant":
            return None
        if find_cell(row, self.answer_keys) is None:
            return "answer"
        return "prefill" if question is cell(row, "prompt") else "hidden"

    def chat(self, example: Example) -> Chat:
        return Chat(self.conversation(example.prompt), read_tools(example.columns))

    def conversation(self, prompt: Prompt) -> list[dict[str, Any]]:
        """The messages for the chat template, with the text of the prompt files marked trusted."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = self.trusted(messages)
        if messages[-1]["role"] == "assistant" and "content" in messages[-1]:
            messages[-1]["content"] = Prefill(messages[-1]["content"])
        return messages

    def trusted(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A copy of worded messages, in which the text of the prompt files is marked."""
        messages = [dict(message) for message in self._with_system_prompt(messages)]
        if self.system_prompt and messages[0].get("content") == self.system_prompt:
            messages[0]["content"] = TrustedText(self.system_prompt)
        before, after = self._wording
        if before or after:
            asked = next(message for message in reversed(messages) if message["role"] == "user")
            question = asked["content"].removeprefix(before).removesuffix(after)
            asked["content"] = TrustedText(before, question, after)
        return messages

    @cached_property
    def _wording(self) -> tuple[str, str]:
        """What the prompt file puts before the question, and after it."""
        parts = [*string.Formatter().parse(self.prompt_format)]
        texts = [text for text, *_ in parts]
        end = next(at for at, (_, field, *_) in enumerate(parts, 1) if field is not None)
        return "".join(texts[:end]), "".join(texts[end:])

    def _with_system_prompt(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A row's own system message wins over the file's."""
        if self.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system_prompt}, *messages]
        return messages

    def worded(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Puts the last question into the prompt file, in place, and adds the system prompt."""
        asked = [message for message in messages if message["role"] == "user"]
        if not asked:
            roles = [*dict.fromkeys(message["role"] for message in messages)]
            raise InputError(
                f"the conversation has no question: its roles are {roles!s:.80}. "
                "Add a message with the role user."
            )
        if is_blank(asked[-1].get("content")):
            raise InputError("the last user message has no content. Write the question there.")
        asked[-1]["content"] = self.prompt_format.format(asked[-1]["content"])
        return self._with_system_prompt(messages)

    def _answer(self, answer: Any, row: Row) -> Any:
        if self.answer_marker and answer is not None:
            _, marker, answer = str(answer).rpartition(self.answer_marker)
            if not marker:
                raise InputError(
                    f"the answer has no {self.answer_marker}. "
                    "If the column holds bare answers, remove dataset_name."
                )
            answer = answer.strip()
        usable = isinstance(answer, str | int | float | Decimal) and not is_blank(answer)
        if self.env_name == "math" and not usable:
            raise InputError(describe_missing("answer", "output_key", self.answer_keys, row))
        return answer


def read_prompt_format(path: Path) -> str:
    text = read_text(path, MAX_TEMPLATE_CHARS)
    try:
        fields = {field[1:] for field in string.Formatter().parse(text) if field[1] is not None}
        if fields in ({("", "", None)}, {("0", "", None)}):
            text.format("")  # Fails if {} appears twice.
            return text
    except (ValueError, IndexError):
        pass
    raise InputError(
        f"{path}: a prompt file needs one {{}} where the question goes, "
        "with every other brace doubled, as in \\boxed{{}}."
    )


def find_cell(row: Row, keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = cell(row, key)
        if value is None and "." in key:
            outer, _, inner = key.partition(".")
            value = (
                find_cell(nested, (inner,))
                if isinstance(nested := cell(row, outer), dict)
                else None
            )
        if not is_blank(value):
            return value
    return None


def describe_missing(what: str, setting: str, keys: tuple[str, ...], row: Row) -> str:
    for name, value in row.items():
        if fold(name) in map(fold, keys):
            held = "is empty" if is_blank(value) else f"holds a {type(value).__name__}"
            return f"the {what} in column {name!r} {held}. Write it as text, or remove the row."
    sought = " or ".join(map(repr, keys))
    return f"there is no column {sought} for the {what}. Set {setting} to one of {list(row)}."
