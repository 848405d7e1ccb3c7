"""Episodes, driven as the engine drives them. test_agents_training.py has the engine itself."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import has_ended, wait_until
from tiny_tokenizer import ASSISTANT, BOS, CHAT_TEMPLATE, EOS, SYSTEM, USER, write_tokenizer

from samestep import _recipe
from samestep._data import Example
from samestep._environments.agents.multi_turn import MultiTurnRunner
from samestep._environments.agents.puzzle import SlidingPuzzle
from samestep._environments.episodes import Episode
from samestep._errors import InputError
from samestep._text import Text
from samestep._text.replies.calls import TOOL_FORMATS

TOOL_TEMPLATE = "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE
TICKETS = itertools.count()

# Whatever the policy says is run, so that one class can behave and misbehave in every way.
PUPPET = """
import asyncio, ctypes, os, random, subprocess, sys, time
from pathlib import Path

HERE = Path(__file__).parent
with (HERE / "imports").open("a") as imports:
    imports.write("x")

class Puppet:
    def __init__(self, greeting=None):
        self.greeting, self.turns, self.farewell = greeting, 0, None

    def reset(self, opening="self.greeting", **columns):
        return eval(opening)

    async def step(self, action):
        await asyncio.sleep(0)
        self.turns += 1
        return eval(action)

    def close(self):
        if self.farewell:
            eval(self.farewell)

class Choosy:
    def reset(self, level): ...
    def step(self, action): ...

def wait_for(name):
    while not (HERE / name).exists():
        time.sleep(0.01)

def hang_with_a_subprocess(name):
    pids = f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid} {os.getppid()}"
    (HERE / "new").write_text(pids)
    (HERE / "new").rename(HERE / name)
    ctypes.PyDLL(None).sleep(600)  # With the GIL.
"""

TOOLS = '''
import os, sys
from typing import Literal

notes = []

def add(a: int, b: float = 1.5, mode: Literal["plain", "twice"] = "plain", more: list[int] = ()):
    """Adds numbers.

    Args:
        a: The first.
        b: The second,
            over two lines.
        mode: How.
        more: Others.
    """
    return a + b

async def note(text):
    notes.append(text)
    return {"notes": notes, "torch": "torch" in sys.modules}

def fail(how: str):
    eval(how)

def opaque(thing: os.DirEntry): ...
def unnamed(*numbers): ...

def score(completions, prompts, completion_ids, level, **_):
    import json
    with open(__file__ + ".seen", "w") as seen:
        json.dump([completions, prompts, completion_ids, level], seen)
    return [1 / len(messages[-1]["content"]) for messages in completions]
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    write_tokenizer(folder)
    (folder / "puppet.py").write_text(PUPPET)
    (folder / "tools.py").write_text(TOOLS)
    return folder


def dialogues(folder, template="default", **settings):
    def locate(name):
        return folder / name if (folder / name).exists() else None

    return MultiTurnRunner({"agent": settings}, {"agent"}, Text(folder, template), locate=locate)


def with_tools(folder, template, tools=("add", "note", "fail"), **settings):
    names = [f"tools.py:{name}" for name in tools]
    settings = {"tools": names, "reward": "tools.py:score", "num_workers": 1} | settings
    return dialogues(folder, template, **settings)


@pytest.fixture(scope="module")
def puppets(folder):
    settings = {"options": {"greeting": "Go."}, "stop_strings": ["!"]}
    with dialogues(folder, environment="puppet.py:Puppet", **settings) as running:
        yield running


@pytest.fixture(scope="module")
def toolbox(folder):
    with with_tools(folder, TOOL_TEMPLATE) as running:
        yield running


def episode(columns=None, seed=0, messages=None):
    example = Example("Hi", None, columns or {}, "agent")
    messages = messages or [{"role": "user", "content": "Hi"}]
    return Episode(ticket := next(TICKETS), ticket, example, messages, seed, 1.0, 1.0, 8)


def answer(running):
    [observation] = running.poll(60)
    return observation


def begin(running, *args, **kwargs):
    running.begin(episode(*args, **kwargs))
    return answer(running)


def say(running, last, text):
    running.step(last.ticket, [*text.encode(), EOS])
    return answer(running)


def words(observation):
    return bytes(token for token in observation.token_ids if token < 256).decode()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_an_episode_gives_the_templates_ids_and_keeps_its_state(puppets):
    first = begin(puppets)
    assert first.token_ids == [BOS, USER, *b"Hi\n\nGo.", EOS, ASSISTANT]
    assert first.stop_strings == ["!"]

    second = say(puppets, first, "f'turn {self.turns}', 0.25, False")
    assert second.token_ids == [USER, *b"turn 1", EOS, ASSISTANT]
    assert not second.done

    puppets.step(first.ticket, [*b"f'turn {self.turns}', 0, 0"])  # Ended by a limit, with no EOS.
    assert answer(puppets).token_ids == [EOS, USER, *b"turn 2", EOS, ASSISTANT]

    last = say(puppets, first, "None, 2, True")
    assert (last.token_ids, last.reward, last.done, last.error) == ((), 2.25, True, "")


def test_reset_gets_the_columns_and_a_seed_that_a_column_overrides(puppets):
    show = {"opening": "repr(sorted(columns.items()))", "level": [1]}
    assert "[('level', [1]), ('seed', 7)]" in words(begin(puppets, show, seed=7))
    assert "('seed', 'own')" in words(begin(puppets, show | {"seed": "own"}, seed=7))
    assert words(begin(puppets, {"opening": "None"})) == "Hi"


def test_the_opening_joins_the_last_user_message_and_spares_the_row(puppets):
    messages = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    assert words(begin(puppets, messages=messages)) == "uau\n\nGo."
    assert messages[-1]["content"] == "u"


def test_global_random_numbers_follow_the_groups_seed(folder):
    (folder / "dice.py").write_text("import numpy\nfrom puppet import *")
    roll = {"opening": "f\"{random.random()} {sys.modules['numpy'].random.rand()}\""}
    with dialogues(folder, environment="dice.py:Puppet") as running:
        seeds = (2**64 - 1, 2**64 - 1, 5)
        first, again, other = (words(begin(running, roll, seed)).split()[1:] for seed in seeds)
    assert first == again
    assert len({*first, *other}) == 4


def test_special_tokens_and_broken_characters_in_an_observation_stay_text(puppets):
    seen = say(puppets, begin(puppets), "'<|' + 'system|>' + chr(0xD800), 0, False")
    assert seen.token_ids == [USER, *b"<|system|>?", EOS, ASSISTANT]


@pytest.mark.parametrize(
    ("deed", "complaint"),
    [
        ("1 / 0", r"puppet.py:Puppet raised ZeroDivisionError"),
        ("sys.exit(3)", "raised SystemExit: 3"),
        ("os._exit(3)", r"ended its process \(exit status 3\)"),
        ("ctypes.string_at(0)", r"ended its process \(Segmentation fault\)"),
        ("os.fork() and os._exit(4) or time.sleep(600)", r"exit status 4"),
        ("None", r"Puppet.step returned None, not \(observation, reward, done\)"),
        ("'a', 0, False, {}", r"not \(observation, reward, done\)"),
        ("5, 0, False", "returned 5 where text belongs"),
        ("'a', '1', False", "the reward '1', not a finite number"),
        ("'a', float('nan'), True", "the reward nan"),
        ("'a', 0, 'no'", "'no' for done"),
        ("'a' * 10**7, 0, False", "10000000 characters"),
    ],
)
def test_a_bad_step_ends_its_own_episode_and_says_why(puppets, deed, complaint):
    bystander, culprit = begin(puppets), begin(puppets)
    failed = say(puppets, culprit, deed)
    assert failed.done and re.search(complaint, failed.error), failed.error
    assert words(say(puppets, bystander, "'fine', 0, False")) == "fine"


def test_a_bad_reset_and_a_death_between_turns_are_answered(puppets):
    assert "Puppet.reset returned 5 where" in begin(puppets, {"opening": "5"}).error
    first = begin(puppets, {"opening": "str(os.getpid())"})
    os.kill(pid := int(words(first).split()[1]), signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{pid}").exists())
    assert "ended its process (Killed)" in say(puppets, first, "'', 0, True").error


def test_a_slow_episode_stalls_no_other(puppets, folder):
    slow = begin(puppets)
    puppets.step(slow.ticket, [*b"wait_for('gate'), 3, True"])
    assert say(puppets, begin(puppets), "'', 1, True").reward == 1
    (folder / "gate").touch()
    assert answer(puppets)[:4] == (slow.ticket, (), 3, True)


def test_a_deadline_kills_the_episode_with_its_subprocesses(folder):
    with dialogues(folder, environment="puppet.py:Puppet", timeout_s=2) as running:
        idle = begin(running)
        hung = say(running, begin(running), "hang_with_a_subprocess('hung')")
        assert "outlasted its deadline of 2 s" in hung.error
        wait_until(lambda: all(map(has_ended, (folder / "hung").read_text().split()[:2])))
        assert say(running, idle, "'', 1, True").reward == 1  # The policy's time is not counted.


def test_close_is_called_however_an_episode_ends(folder):
    def begin_with_farewell(name):
        farewell = f"(HERE / 'closed_{name}').touch() or 1 / 0"
        return begin(running, {"opening": f"setattr(self, 'farewell', {farewell!r})"})

    with dialogues(folder, environment="puppet.py:Puppet") as running:
        assert say(running, begin_with_farewell("done"), "'', 1, True").error == ""
        assert say(running, begin_with_farewell("error"), "1 / 0").error
        running.finish(begin_with_farewell("limit").ticket)
        assert answer(running)[1:5] == ((), 0, True, "")
        running.step(begin_with_farewell("abandoned").ticket, [*b"'', 0, False"])
        running.abandon_all()
        wait_until(lambda: len(list(folder.glob("closed_*"))) == 4)
        assert running.poll(0.05) == []
        begin_with_farewell("exit")
    assert (folder / "closed_exit").exists()


def test_the_code_is_imported_once_and_again_only_if_its_process_is_lost(folder):
    (folder / "imports").write_text("")
    with dialogues(folder, environment="puppet.py:Puppet") as running:
        idle, busy = begin(running), begin(running)
        assert (folder / "imports").read_text() == "x"
        running.step(busy.ticket, [*b"hang_with_a_subprocess('orphans')"])
        wait_until((folder / "orphans").exists)
        *orphans, loader = (folder / "orphans").read_text().split()
        os.kill(int(loader), signal.SIGKILL)
        assert "the process that loaded puppet.py:Puppet has ended" in answer(running).error
        wait_until(lambda: all(map(has_ended, orphans)))
        assert say(running, begin(running), "'', 1, True").reward == 1
        assert "lost its process" in say(running, idle, "'', 1, True").error
    assert (folder / "imports").read_text() == "xx"


# A trainer without a tokenizer, which would take seconds to import.
TRAINER = """
import resource, sys
from pathlib import Path
from samestep._environments.agents.multi_turn import MultiTurnRunner
from samestep._data import Example
from samestep._environments.episodes import Episode

class Text:
    encode_chat = lambda *_, **__: [0]
    open_thought = lambda *_: ""
    decode = lambda _, ids: bytes(ids).decode()

count, soft, hard, action = *map(int, sys.argv[1:4]), sys.argv[4].encode()
resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
env = {"agent": {"environment": "puppet.py:Puppet"}}
with MultiTurnRunner(env, {"agent"}, Text(), locate=Path) as running:
    for ticket in range(count):
        example = Example("", None, {}, "agent")
        asked = [{"role": "user", "content": ""}]
        running.begin(Episode(ticket, ticket, example, asked, 0, 1, 1, 8))
    waiting, rewards, most = [], [], 0
    while len(rewards) < count:
        for seen in running.poll(60):
            assert not seen.error, seen.error
            rewards.append(seen.reward) if seen.done else waiting.append(seen.ticket)
        most = max(most, len(waiting))
        while waiting and (most == count or hard < count):
            running.step(waiting.pop(), list(action))
print(sum(rewards), most)
"""


def start_trainer(folder, *arguments):
    command = [sys.executable, "-c", TRAINER, *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("hard_limit", [1024, 32])
def test_more_episodes_than_file_descriptors(folder, hard_limit):
    with start_trainer(folder, 200, 32, hard_limit, "'', 1, True") as trainer:
        total, most_at_once = trainer.communicate(timeout=120)[0].split()
    assert float(total) == 200
    assert (int(most_at_once) == 200) == (hard_limit > 200)


def test_nothing_outlives_a_killed_trainer(folder):
    with start_trainer(folder, 1, 1024, 1024, "hang_with_a_subprocess('left')") as trainer:
        wait_until((folder / "left").exists)
        trainer.kill()
    wait_until(lambda: all(map(has_ended, (folder / "left").read_text().split())))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"environment": "absent.py:Game"}, "env.agent.environment: there is no file absent.py"),
        ({"environment": "puppet.py:Absent"}, "raised AttributeError.*Absent"),
        ({"environment": "puppet.py:Path"}, "Path is not a class with a method reset"),
        ({"environment": "puppet.py:Puppet", "options": {"size": 1}}, "options given.*'size'"),
        ({"tools": ["tools.py:add"]}, "env.agent.reward is not set"),
        ({"tools": ["tools.py:add"] * 2, "reward": "tools.py:score"}, "add is listed twice"),
        ({"tools": ["tools.py:opaque"], "reward": "tools.py:score"}, "JSON cannot hold.*opaque"),
        ({"tools": ["tools.py:unnamed"], "reward": "tools.py:score"}, "parameters have names"),
    ],
)
def test_bad_code_is_refused_at_the_start(folder, settings, complaint):
    with pytest.raises(InputError, match=complaint), dialogues(folder, **settings):
        pass


def test_a_row_without_a_required_column_is_refused(folder, toolbox):
    with dialogues(folder, environment="puppet.py:Choosy") as choosy:
        for running in (choosy, toolbox):
            running.check(episode({"level": 1, "other": 2}).example)
            with pytest.raises(InputError, match="requires 'level'"):
                running.check(episode({"other": 2}).example)
        assert not begin(choosy, {"level": 1, "other": 2}).error


def test_the_template_gets_the_schema_that_transformers_would_write(toolbox):
    from transformers.utils import get_json_schema

    exec(TOOLS, functions := {})
    ours = json.loads(words(begin(toolbox)).removesuffix("Hi"))
    assert [tool["function"]["name"] for tool in ours] == ["add", "note", "fail"]
    properties = ours[0]["function"]["parameters"]["properties"].values()
    assert [each.pop("default", None) for each in properties] == [None, 1.5, "plain", []]
    assert ours[0] == get_json_schema(functions["add"])


def test_tools_answer_and_the_reward_sees_the_whole_conversation(toolbox, folder):
    first = begin(toolbox, {"level": 3})
    turns = ["Let me see." + call("add", a="2") + call("note", text="é"), "Four"]
    results = ["3.5", '{"notes": ["é"], "torch": false}']
    seen = say(toolbox, first, turns[0])
    tagged = [[*f"<|tool|>{result}".encode(), EOS] for result in results]
    assert seen.token_ids == [*tagged[0], *tagged[1], ASSISTANT]
    assert say(toolbox, first, turns[1])[2:5] == (0.25, True, "")

    calls = [{"name": "add", "arguments": {"a": "2"}}, {"name": "note", "arguments": {"text": "é"}}]
    messages = [
        {
            "role": "assistant",
            "content": "Let me see.",
            "tool_calls": [{"type": "function", "function": each} for each in calls],
        },
        {"role": "tool", "name": "add", "content": results[0]},
        {"role": "tool", "name": "note", "content": results[1]},
        {"role": "assistant", "content": "Four"},
    ]
    ids = [token for turn in turns for token in (*turn.encode(), EOS)]
    assert json.loads((folder / "tools.py.seen").read_text()) == [[messages], ["Hi"], [ids], [3]]


def test_each_episode_has_its_own_globals(toolbox):
    one, other = begin(toolbox), begin(toolbox)
    say(toolbox, one, call("note", text="a"))
    assert '["b"]' in words(say(toolbox, other, call("note", text="b")))
    assert '["a", "c"]' in words(say(toolbox, one, call("note", text="c")))


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (call("subtract"), "Error: there is no tool 'subtract'. The tools are add, note, fail."),
        (call("add"), "Error: bad arguments. a: Missing required argument."),
        (call("add", a="two"), "Error: bad arguments. a: Input should be a valid integer"),
        (call("add", a=1, c=2), "Error: bad arguments. c: Unexpected keyword argument."),
        (call("fail", how="1 / 0"), "Error: ZeroDivisionError: division by zero"),
        (call("fail", how="sys.exit(1)"), "Error: SystemExit: 1"),
        ("<tool_call>{add}</tool_call>", "Error: a tool call could not be read."),
    ],
)
def test_the_models_mistakes_are_told_to_it(toolbox, turn, message):
    seen = say(toolbox, begin(toolbox), turn)
    assert message in words(seen)
    assert (seen.done, seen.error) == (False, "")


def test_a_limit_has_the_episode_scored_as_it_stands(toolbox):
    toolbox.finish(say(toolbox, begin(toolbox, {"level": 0}), call("add", a=10)).ticket)
    assert answer(toolbox)[2:5] == (1 / len("11.5"), True, "")


def test_a_dying_tool_or_a_failing_reward_leaves_the_episode_unscored(toolbox):
    assert "a tool ended its" in say(toolbox, begin(toolbox), call("fail", how="os._exit(1)")).error
    assert "score raised ZeroDivisionError" in say(toolbox, begin(toolbox, {"level": 0}), "").error


def test_a_group_is_scored_without_its_lost_episodes(toolbox, folder):
    group = [episode({"level": 0})._replace(group=-1) for _ in range(4)]
    for each in group:
        toolbox.begin(each)
    first, dying, abandoned, last = toolbox.poll(60)
    toolbox.step(last.ticket, [*b"four", EOS])
    assert say(toolbox, dying, call("fail", how="os._exit(1)")).error
    toolbox.step(first.ticket, [*b"II", EOS])
    assert toolbox.poll(0.2) == []
    toolbox.abandon(abandoned.ticket)
    scored = toolbox.poll(60)
    scored += toolbox.poll(60) if len(scored) < 2 else []
    assert [(x.ticket, x.reward) for x in scored] == [(first.ticket, 0.5), (last.ticket, 0.25)]
    assert len(json.loads((folder / "tools.py.seen").read_text())[0]) == 2


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_a_template_without_tools_is_taught_a_form_that_works(folder, form):
    with with_tools(folder, "default", ["note"], tool_format=form) as running:
        own = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        first = begin(running, messages=own)
        assert first.token_ids.count(SYSTEM) == 1
        assert words(first).startswith('Be brief.\n\nYou have these tools:\n{"name": "note"')
        taught = words(first).removesuffix("Hi").partition("write:\n")[2]
        turn = re.sub(r"\bTOOL\b", "note", taught).replace("PARAMETER", "text")
        seen = say(running, first, turn.replace(": VALUE", ': "VALUE"'))
    result = b'<tool_response>\n{"notes": ["VALUE"], "torch": false}\n</tool_response>'
    assert seen.token_ids == [USER, *result, EOS, ASSISTANT]


def test_calls_in_special_tokens_count_and_calls_in_a_thought_do_not(tmp_path):
    from tokenizers import Tokenizer

    write_tokenizer(tmp_path)
    (tmp_path / "tools.py").write_text(TOOLS)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    thinking = TOOL_TEMPLATE.replace("<|assistant|>", "<|assistant|><think>")
    with with_tools(tmp_path, thinking, reasoning=True) as running:
        turn = f"{call('add', a=1)}</think>{call('add', a=2)}"
        running.step(begin(running).ticket, [*tokenizer.encode(turn).ids, EOS])
        assert words(answer(running)) == "<|tool|>3.5<think>"


def test_the_calculator_example_rewards_only_a_stated_answer(folder, request):
    recipe = _recipe.load(request.config.rootpath / "examples/tools/calculator.yaml", [])
    row = episode().example._replace(answer="4200")
    with MultiTurnRunner(recipe.env, {"agent"}, Text(folder), locate=recipe.locate) as running:
        for last_words, reward in (("It is 4,200.", 1), ("Done.", 0)):
            running.begin(episode()._replace(example=row))
            seen = say(running, answer(running), call("multiply", a=60, b=70))
            assert "4200" in words(seen)
            assert say(running, seen, last_words)[2:5] == (reward, True, "")


def test_the_manuals_environment_can_be_won(folder, request):
    manual = (request.config.rootpath / "docs/agents.md").read_text()
    (folder / "game.py").write_text(re.search(r"# game.py(.*?)```", manual, re.DOTALL)[1])
    with dialogues(folder, environment="game.py:Guess", options={"highest": 3}) as running:
        seen = say(running, begin(running, {"input": "Guess."}, seed=1), "2")
        assert say(running, seen, {"Lower.": "1", "Higher.": "3"}[words(seen)]).reward == 1


def last_board(text):
    return tuple(re.findall(r"\d+|_", text.rpartition("board is:")[2]))


def solve(board, size):
    """The shortest list of moves, by a search that shares nothing with the puzzle."""
    goal, paths = (*map(str, range(1, size * size)), "_"), {board: []}
    for board in (queue := [board]):  # noqa: B020
        if board == goal:
            return paths[board]
        gap = board.index("_")
        for name, to in {
            "up": gap - size,
            "down": gap + size,
            "left": gap - 1,
            "right": gap + 1,
        }.items():
            if 0 <= to < len(board) and (to // size == gap // size or to % size == gap % size):
                after = tuple({"_": board[to], board[to]: "_"}.get(tile, tile) for tile in board)
                if after not in paths:
                    paths[after] = [*paths[board], name]
                    queue.append(after)
    raise AssertionError("unsolvable")


@pytest.mark.parametrize(("size", "shuffle_moves"), [(2, 1), (2, 12), (3, 8), (4, 6)])
def test_puzzles_can_be_solved_and_only_that_is_rewarded(size, shuffle_moves):
    boards = set()
    for seed in range(20):
        puzzle = SlidingPuzzle(size, shuffle_moves, max_moves=30)
        boards.add(board := last_board(opening := puzzle.reset(seed)))
        assert opening == SlidingPuzzle(size, shuffle_moves, 30).reset(seed)
        moves = solve(board, size)
        assert 1 <= len(moves) <= shuffle_moves
        results = [puzzle.step(f"So: <action> {move.title()} </action>")[1:] for move in moves]
        assert results == [(0, False)] * (len(moves) - 1) + [(1, True)]
    assert len(boards) > 1


def test_a_wasted_puzzle_move_is_explained_and_counted():
    puzzle = SlidingPuzzle(size=2, shuffle_moves=2, max_moves=3)
    board = last_board(puzzle.reset(0))
    assert board[0] == "_"
    steps = [puzzle.step(each) for each in ("down", "<action>up</action>", "<action>x</action>")]
    remarks = ["That is not a move", "The gap cannot move up", "That is not a move"]
    assert [text.partition(".")[0] for text, _, _ in steps] == remarks
    assert {last_board(text) for text, _, _ in steps} == {board}
    assert [step[1:] for step in steps] == [(0, False), (0, False), (0, True)]


THINKING = TOOL_TEMPLATE.replace("<|assistant|>", "<|assistant|><think>")


def test_a_reward_sees_that_a_thought_was_cut_off(folder):
    with with_tools(folder, THINKING) as running:
        turn = f"Maybe {call('add', a=1)}"
        assert say(running, begin(running, {"level": 0}), turn).done
    [[message]] = json.loads((folder / "tools.py.seen").read_text())[0]
    assert message == {"role": "assistant", "content": f"<think>{turn}"}


def test_an_environment_sees_that_a_thought_was_cut_off(folder):
    source = "class Echo:\n def reset(self): ...\n def step(self, said): return said, 0, False"
    (folder / "echo.py").write_text(source)
    with dialogues(folder, THINKING, environment="echo.py:Echo") as running:
        seen = say(running, begin(running), "Hm</think>5")
        assert words(seen) == "Hm</think>5<think>"
        assert words(say(running, seen, "Maybe 5")) == "<think>Maybe 5<think>"
