"""The fuzzers' properties, on their seeds and on a few seeded changes. `make fuzz` goes further."""

import random

import pytest
from fuzz import properties
from fuzz.targets import TARGETS


def changed(seed, words, dice):
    data = bytearray(seed)
    for _ in range(dice.randint(1, 3)):
        at = dice.randrange(len(data) + 1)
        data[at : at + dice.randrange(4)] = dice.choice(
            [b"", dice.randbytes(1), dice.choice(words)]
        )
    return bytes(data)


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")  # Of odd gates.
@pytest.mark.parametrize("name", [name for name, each in TARGETS.items() if not each.is_native])
def test_a_parser_keeps_its_promises(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seeds, words, dice = TARGETS[name].seeds, TARGETS[name].words.encode().split(), random.Random(0)
    for data in [*seeds, *(changed(dice.choice(seeds), words, dice) for _ in range(500))]:
        getattr(properties, name)(data)
