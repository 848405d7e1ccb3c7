"""Values that a format writes without quotes, so that only a schema tells 12 from "12"."""

from typing import Any

from samestep._text.replies.formats.form import dump, load

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As templates print them.
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}


def typed(text: str, types: set[str]) -> Any:
    """The value that the text spells, if the schema allows its type; otherwise the text."""
    try:
        value = load(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str) or not _JSON_TYPES[type(value)] & types:
        return text
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "number" not in types else value


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)
