"""Functions and classes that are passed as objects reach the workers as they are at that time."""

import sys

import pytest
from test_agents import TOOL_TEMPLATE, begin, call, dialogues, say, words
from test_scoring import judge, scorer  # noqa: F401
from tiny_tokenizer import write_tokenizer

from samestep._run.identity.objects import digest_object

CELL = '''
from __future__ import annotations
import dataclasses, functools, os
from typing import Literal
import pydantic

@dataclasses.dataclass
class Size:
    unit: Literal["kg", "g"]
    amount: int = 1

class Order(pydantic.BaseModel):
    item: str

@functools.cache
def steps(n):
    return 1 + steps(n - 1) if n else 0

def weigh(order: Order, size: Size) -> str:
    """Weighs."""
    return f"{order.item} {steps(size.amount)}{size.unit} {os.getpid()}"
'''


@pytest.fixture
def run_cell(monkeypatch):
    def run(source):
        monkeypatch.setitem(sys.modules, "__main__", cell := type(sys)("__main__"))
        exec(source, vars(cell))
        return cell

    return run


def test_a_cells_tool_with_postponed_hints_a_dataclass_and_a_cache(run_cell, tmp_path):
    write_tokenizer(tmp_path)
    cell = run_cell(CELL)
    settings = {"tools": [cell.weigh], "reward": lambda completions: [0], "num_workers": 1}
    with dialogues(tmp_path, TOOL_TEMPLATE, **settings) as running:
        first = begin(running)
        assert '"enum": ["kg", "g"]' in words(first)
        turn = call("weigh", order={"item": "figs"}, size={"unit": "kg", "amount": 3})
        *said, process = words(say(running, first, turn)).split()
    assert said == ["<|tool|>figs", "3kg"] and int(process) != cell.os.getpid()


@pytest.mark.parametrize(
    ("old", "new"), [("item: str", "item: int"), ('"g"', '"lb"'), ("1 + steps", "2 + steps")]
)
@pytest.mark.parametrize("postponed", [True, False])
def test_an_edit_of_a_tools_types_or_cached_helpers_changes_its_digest(
    run_cell, old, new, postponed
):
    source = CELL if postponed else CELL.replace("from __future__ import annotations", "")
    first, again, edited = (
        digest_object(run_cell(text).weigh) for text in (source, source, source.replace(old, new))
    )
    assert first == again != edited


def test_what_was_set_in_a_module_reaches_the_worker(scorer, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "own_settings.py").write_text("SCALE = 1")
    (tmp_path / "own_table.py").write_text(
        "import os, threading, own_settings\n"
        "TABLE, LOCK = {}, threading.Lock()\n"
        "def score(completions):\n"
        "    with LOCK: return [own_settings.SCALE * TABLE.get(completions[0], 0), os.getpid()]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import own_table

    own_table.TABLE["a"], own_table.own_settings.SCALE = 7, 100
    with scorer(own_table.score) as running:
        score, process = judge(running, ["a", "b"]).scores
    assert score == 700 and process != own_table.os.getpid()


def test_a_copy_of_an_environment_keeps_its_methods_and_cleans_nothing_up(tmp_path):
    class Wrapper:
        __slots__ = ("inner", "lock")

        def reset(self):
            self.inner, self.lock = [1, 2], open(tmp_path / "lock", "w")  # noqa: PTH123, SIM115

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __del__(self):
            (tmp_path / "deleted").touch()

        def _total(self):
            return sum(self.inner)

    write_tokenizer(tmp_path)
    reward = lambda **given: [x._total() + x.index(2) for x in given["environments"]]  # noqa: E731
    with dialogues(tmp_path, environment=Wrapper, reward=reward, num_workers=1) as running:
        assert say(running, begin(running), "Done.")[2:5] == (4, True, "")
    assert not (tmp_path / "deleted").exists()
