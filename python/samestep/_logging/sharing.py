"""A recipe as other people may see it."""

import re
from typing import Any

_SECRET = re.compile(r"(hf|access|auth|api)_token$|api_?key$|secret|password|authorization", re.I)


def without_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if isinstance(value, str):
        return "(hidden)" if _SECRET.search(key) else re.sub(r"://[^/\s]*@", "://(hidden)@", value)
    return value
