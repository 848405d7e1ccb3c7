"""The demo's questions and its reward."""

import random
import re
from typing import Any

NAMES = ["Ann", "Ben", "Tom", "Mia", "Sam", "Eva", "Max", "Zoe", "Leo", "Amy"]
THINGS = ["apples", "books", "coins", "pens", "cards", "shells"]


def who_has_how_many(dice: random.Random) -> tuple[str, int]:
    """Three people, three counts, and a question about one of them. A blind pick scores a third."""
    (a, b, c), (x, y, z) = dice.sample(NAMES, 3), dice.sample(range(10, 100), 3)
    name, count = dice.choice([(a, x), (b, y), (c, z)])
    facts = f"{a} has {x} {dice.choice(THINGS)}, {b} has {y} and {c} has {z}."
    return f"{facts} How many does {name} have?", count


def last_digit(dice: random.Random) -> tuple[str, int]:
    """Easy enough for a model that starts from nothing."""
    digits = dice.choices(range(10), k=4)
    return " ".join(map(str, digits)), digits[-1]


def first_number_is_right(completions: list[str], answer: list[int], **_: Any) -> list[float]:
    numbers = [re.findall(r"\d+", text) for text in completions]
    return [float(found[:1] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]
