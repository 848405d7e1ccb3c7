"""The kinds of value that keys take: their types and ranges."""

import re
import reprlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

Converter = Callable[[Any], Any]  # Returns the value in its plain type, or raises ValueError.


def _where(test: Callable[[Any], object]) -> Converter:
    def convert(value: Any) -> Any:
        if not test(value):
            raise ValueError
        return value

    return convert


def _number(plain: type, test: Callable[[Any], bool] = lambda _: True) -> Converter:
    def convert(value: Any) -> Any:
        if isinstance(value, str):  # ${oc.env:...} always gives text.
            value = int(value) if value.isdecimal() else float(value)
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise ValueError
        if not test(value) or (plain is int and value != int(value)):  # 1e6 is a whole number.
            raise ValueError
        return plain(value)

    return convert


def _list(kind: str, length: int | None = None) -> Converter:
    is_list = _where(lambda value: isinstance(value, list) and length in (None, len(value)))
    return lambda value: [convert(kind, item) for item in is_list(value)]


def _matching(pattern: str) -> Converter:
    return _where(lambda value: isinstance(value, str) and re.fullmatch(pattern, value, re.DOTALL))


def _switch(value: Any) -> bool:
    """A flag as an environment variable spells it."""
    return ("0", "1", "false", "true").index(str(value).lower()) % 2 == 1


_KINDS: dict[str, tuple[str, Converter]] = {
    "any": ("anything", lambda value: value),
    "null": ("null", _where(lambda value: value is None)),
    "flag": ("true or false", _where(lambda value: isinstance(value, bool))),
    "switch": ("0, 1, true or false", _switch),
    "map": ("a map", _where(lambda value: isinstance(value, dict))),
    "options": ("a map", lambda value: convert("map|null", value) or {}),
    "text": ("text", _matching(".+")),
    "text_or_empty": ("text", _matching(".*")),
    "count": ("a whole number from 1 to 2^31 - 1", _number(int, lambda x: 1 <= x < 2**31)),
    "natural": ("a whole number from 0 to 2^63 - 1", _number(int, lambda x: 0 <= x < 2**63)),
    "bytes": ("a whole number from 1 to 2^63 - 1", _number(int, lambda x: 1 <= x < 2**63)),
    "layers": ("a whole number from 0 to 2^31 - 1", _number(int, lambda x: 0 <= x < 2**31)),
    "limit": ("a whole number from -1 to 2^31 - 1", _number(int, lambda x: -1 <= x < 2**31)),
    "period": ("a whole number from -1 to 2^63 - 1", _number(int, lambda x: -1 <= x < 2**63)),
    "port": ("a whole number from 0 to 65535", _number(int, lambda x: 0 <= x < 2**16)),
    "number": ("a finite number", _number(float)),
    "positive": ("a number above 0", _number(float, lambda x: x > 0)),
    "nonnegative": ("a number of at least 0", _number(float, lambda x: x >= 0)),
    "fraction": ("a number from 0 to 1", _number(float, lambda x: 0 <= x <= 1)),
    "probability": ("a number above 0 and at most 1", _number(float, lambda x: 0 < x <= 1)),
    "beta": ("a number of at least 0 and below 1", _number(float, lambda x: 0 <= x < 1)),
    "betas": ("two numbers of at least 0 and below 1", _list("beta", 2)),
    "ids": ("a list of whole numbers of at least 0", _list("natural")),
    "numbers": ("a list of numbers", _list("number")),
    "texts": ("a list of non-empty strings", _list("text")),
    "url": ("an address such as http://127.0.0.1:11000", _matching(r"https?://[^\s/]\S*")),
    "address": ("host:port, such as 127.0.0.1:50051", _matching(r"[^\s/]+:\d{1,5}")),
    "duration": ('"DD:HH:MM:SS", in quotes', _matching(r"\d{1,6}(:\d{1,6}){3}")),
    "metric": (
        "val:accuracy, val:pass_k, val:avg_length, val:total_reward/mean, val:reward/<function>, "
        "val:loss, val:val_loss, val:validation-default_<metric> or train:<metric>",
        _matching(
            r"val:(accuracy|pass_k|avg_length|total_reward/mean|reward/\S+|(val_)?loss"
            r"|validation-default_\w+)|train:\S+"
        ),
    ),
    "function_reward": ("reward/<function>", _matching(r"reward/\S+")),
}


def _options(kind: str) -> Iterator[tuple[str, Converter]]:
    """`|` separates the kinds that a key takes. A word that is no kind stands for itself."""
    return (_KINDS.get(word) or (word, _matching(re.escape(word))) for word in kind.split("|"))


def describe(kind: str) -> list[str]:
    return [description for description, _ in _options(kind)]


def convert(kind: str, value: Any) -> Any:
    """Returns `value` as the first of the kinds that fits, or raises ValueError."""
    for _, converter in _options(kind):
        with suppress(ValueError):
            return converter(value)
    raise ValueError(f"must be {' or '.join(describe(kind))}, not {show(value)}")


def show(value: Any) -> str:
    """Spells a value as a recipe would."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return repr(value[:100]) if isinstance(value, str) else reprlib.repr(value)
