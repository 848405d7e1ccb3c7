"""Tools, an environment and rewards in one episode, driven as the engine drives them."""

import functools
import json
import os
import sqlite3
import threading

import pytest
from test_agents import TOOL_TEMPLATE, answer, begin, call, dialogues, say, words
from tiny_tokenizer import write_tokenizer

from samestep._errors import InputError

# As TRL's environment_factory takes it.
COUNTER = '''
class Counter:
    def __init__(self, limit=100):
        self.limit = limit

    def reset(self, target, **kwargs):
        self.count, self.target = 0, target
        return f"Count to {target}."

    def increment(self, step: int) -> int:
        """Adds to the counter.

        Args:
            step: How much to add.
        """
        if step > self.limit:
            raise ValueError("too far")
        self.count += step
        return self.count

    async def peek(self) -> int:
        """Reads the counter."""
        return self.count

    def get_reward(self):
        return float(self._is_done())

    def _is_done(self):
        return self.count == self.target

    def close(self): ...
'''


def double(number: int) -> int:
    """Doubles a number."""
    return 2 * number


def counted(environments, **_):
    return [environment.count for environment in environments]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    write_tokenizer(folder)
    (folder / "counting.py").write_text(COUNTER)
    return folder


def counter_from(home):
    exec(COUNTER, cell := {"__name__": "__main__"})
    counter, lock = cell["Counter"], threading.Lock()

    def with_a_lock():
        made = counter(limit=9)
        made.lock = lock
        return made

    factories = {"class": counter, "factory": functools.partial(counter, limit=9)}
    return (factories | {"file": "counting.py:Counter", "unpicklable": with_a_lock})[home]


@pytest.mark.parametrize("home", ["file", "class", "factory", "unpicklable"])
def test_a_classes_methods_are_tools_beside_functions_and_rewards(folder, home):
    from transformers.utils import get_json_schema

    settings = {"tools": [double], "reward": counted, "reward_weights": [0.5], "num_workers": 1}
    with dialogues(folder, TOOL_TEMPLATE, environment=counter_from(home), **settings) as running:
        first, other = begin(running, {"target": 5}), begin(running, {"target": 1})
        schemas = json.loads(words(first).removesuffix("Hi\n\nCount to 5."))
        assert [tool["function"]["name"] for tool in schemas] == ["double", "increment", "peek"]
        own = get_json_schema(counter_from("class")().increment)["function"]
        assert schemas[1]["function"] | {"return": own["return"]} == own

        turn = call("increment", step=2) + call("double", number=21) + call("increment", step=999)
        assert words(say(running, first, turn)).split("<|tool|>")[1:] == [
            "2",
            "42",
            "Error: ValueError: too far",
        ]
        assert words(say(running, other, call("peek"))) == "<|tool|>0"
        say(running, first, call("increment", step=3) + "<tool_call>{")
        last = say(running, first, "Done.")
    assert (last.error, last.reward) == ("", 3.5)
    assert last.reward.by_function == {"Counter": 1, "counted": 5}
    assert last.notes.measurements == {"tool_calls": 5, "tool_errors": 2}


class Quiz:
    def reset(self):
        self.asked = 0

    def step(self, action):
        self.asked += 1
        return self.hint(), float(action == "8"), action == "8"

    def hint(self):
        return "Again."


def test_turns_without_a_call_go_to_step_and_the_rewards_add_up(folder):
    def roles(completions, environments):
        said = " ".join(message["role"] for message in completions[0])
        assert said == "assistant tool assistant user assistant"
        return [environments[0].asked * 10]

    settings = {"tools": [double], "reward": [roles, lambda **_: [None]], "num_workers": 1}
    with dialogues(folder, TOOL_TEMPLATE, environment=Quiz, **settings) as running:
        assert "hint" not in words(first := begin(running))
        assert words(say(running, first, call("double", number=4))) == "<|tool|>8"
        assert words(say(running, first, "7")) == "Again."
        assert say(running, first, "8").reward.by_function == {"Quiz": 1, "roles": 20}


def test_an_environments_reward_counts_where_no_function_applies(folder):
    settings = {"environment": Quiz, "reward": lambda **_: [None], "num_workers": 1}
    with dialogues(folder, **settings) as running:
        assert say(running, begin(running), "8")[2:5] == (1, True, "")


def test_get_reward_alone_scores_an_episode_that_a_limit_ends(folder):
    with dialogues(folder, TOOL_TEMPLATE, environment="counting.py:Counter") as running:
        first = begin(running, {"target": 2})
        running.finish(say(running, first, call("increment", step=2)).ticket)
        assert answer(running)[2:5] == (1, True, "")


def test_an_environment_that_nothing_scores_is_refused(folder):
    idle = type("Idle", (), {"reset": lambda self: None})
    with (
        pytest.raises(InputError, match="nothing would score"),
        dialogues(folder, environment=idle),
    ):
        pass


def test_a_tool_with_a_connection_runs_here_and_has_a_deadline(folder):
    connection, released = sqlite3.connect(":memory:", check_same_thread=False), threading.Event()

    def query(text: str):
        return [os.getpid(), *connection.execute(text).fetchone()] if text else released.wait(600)

    settings = {"tools": [query], "reward": lambda completions: [1], "timeout_s": 2}
    with dialogues(folder, TOOL_TEMPLATE, num_workers=1, **settings) as running:
        assert (
            "outlasted its deadline" in say(running, begin(running), call("query", text="")).error
        )
        seen = say(running, begin(running), call("query", text="select 6 * 7"))
        released.set()
    assert words(seen) == f"<|tool|>[{os.getpid()}, 42]"
