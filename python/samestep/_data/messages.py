"""A row's chat messages, in the one form that templates expect."""

import re
from typing import Any

from samestep._core.values import dig
from samestep._data.rows import Row, cell, fold
from samestep._errors import InputError

# ShareGPT's spellings, which many chat datasets have.
_FIELDS = {"role": "role", "content": "content", "from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant"}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")


def read_messages(given: list[Any]) -> list[dict[str, Any]]:
    messages = [_message(message) for message in given]
    # Beside a user, "human" is a role of its own, which a template may know.
    if all(message["role"] != "user" for message in messages):
        for message in messages:
            message["role"] = _ROLES.get(message["role"], message["role"])
    return messages


def is_written_out(question: Any) -> bool:
    """Whether this is text that spells a list of messages, as a CSV cell would."""
    return isinstance(question, str) and _WRITTEN_OUT.match(question) is not None


def _message(given: Any) -> dict[str, Any]:
    # Parquet gives every message every field, and templates test for a field's presence.
    fields = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in fields if value is not None}
    if "role" not in message:
        message = {_FIELDS.get(fold(key), key): value for key, value in message.items()}
    if not isinstance(message.get("role"), str):
        raise InputError('write each message as {"role": "user", "content": "..."}.')
    message["role"] = message["role"].strip().lower()
    content = message.get("content", "")
    if isinstance(content, int | float):
        message["content"] = str(content)
    elif isinstance(content, list) and all(isinstance(dig(x, "text"), str) for x in content):
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        kinds = [dig(part, "type") for part in content] if isinstance(content, list) else []
        held = next((f": it has a part of type {x!r:.40}" for x in kinds if x and x != "text"), "")
        raise InputError(f"a message's content is not text{held}. Only text is supported.")
    return message


def refuse_images(row: Row) -> None:
    """TRL shows these columns to the model, and a question about a picture needs the picture."""
    for name in ("image", "images"):
        value = cell(row, name)
        if any(map(_is_image, value if isinstance(value, list) else [value])):
            raise InputError(
                f"column {name!r} holds an image, and only text is supported. "
                "If the questions can be answered without it, remove the column."
            )


def _is_image(value: Any) -> bool:
    """As datasets stores one or decodes it, or its file's name."""
    if isinstance(value, str):
        return value.lower().endswith((".png", ".jpg", ".jpeg", ".webp"))
    return ("bytes" in value) if isinstance(value, dict) else hasattr(value, "getpixel")
