import asyncio
import os
import select
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from samestep._data import Example
from samestep._environments.rewards.scorer import Scorer
from samestep._errors import InputError

PLAIN = Example("2+2", "4", {"target": "4"}, "python")
CHAT = PLAIN._replace(prompt=[{"role": "user", "content": "2+2"}])


@pytest.fixture
def scorer(tmp_path):
    """Makes a scorer with one worker. `source` becomes rewards.py, and a string names from it."""

    def locate(name):
        return tmp_path / name if (tmp_path / name).exists() else None

    def scorer(reward, source="", **settings):
        (tmp_path / "rewards.py").write_text(source)
        env = {"python": {"reward": reward, "num_workers": 1} | settings}
        return Scorer(env, {"python"}, locate=locate)

    return scorer


def judge(scorer, completions, example=PLAIN):
    scorer.submit(7, example, completions, [[*text.encode()] for text in completions])
    (verdict,) = scorer.collect(60)
    return verdict


def test_rewards_get_trls_arguments(scorer):
    def score(**given):
        raise ValueError(sorted(item for item in given.items() if isinstance(item[1], list)))

    with scorer(score) as running:
        plain, chat = (judge(running, ["a"], example).error for example in (PLAIN, CHAT))
        own = judge(running, ["a"], PLAIN._replace(columns={"answer": {"x": 1}})).error
    assert (
        "[('answer', ['4']), ('completion_ids', [[97]]), ('completions', ['a']), "
        "('prompts', ['2+2']), ('target', ['4'])]"
    ) in plain
    assert "('completions', [[{'role': 'assistant', 'content': 'a'}]])" in chat
    assert "('prompts', [[{'role': 'user', 'content': '2+2'}]])" in chat
    assert "('answer', [{'x': 1}])" in own


def test_a_reward_may_start_a_session_of_its_own(scorer):
    with scorer(lambda completions: [os.setsid() or os.getpid()]) as running:
        _, [pid], error, _ = judge(running, ["a"])
        assert (error, os.getsid(int(pid))) == (None, pid)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_weights_none_and_async(scorer):
    async def length(completions):
        await asyncio.sleep(0)
        return [len(text) or None for text in completions]

    def digits(completions, **_):
        return [float(text) if text.isdigit() else None for text in completions]

    with scorer([length, digits], reward_weights=[0.5, 2]) as running:
        assert judge(running, ["12", "abc"])[:3] == (7, [25.0, 1.5], None)
        _, scores, error, _ = judge(running, ["", "1"])
    assert scores == [None, 2.5]
    assert "returned None" in error


FRAGILE = """\
import os, sys
def score(completions, **_):
    print("\\ud83d" * 10)
    if "throw" in completions:
        return [1 / 0]
    if "exit" in completions:
        sys.exit(3)
    if "crash" in completions:
        os.kill(os.getpid(), 9)
    if "short" in completions:
        return []
    if "scalar" in completions:
        return 1.0
    if "crowd" in completions and len(completions) > 1:
        raise MemoryError
    odd = {"nan": float("nan"), "inf": float("inf"), "text": "1"}
    return [odd.get(text, len(text)) for text in completions]
"""


def test_fault_reward_errors_cost_their_group_or_their_sample_and_name_their_place(
    scorer, tmp_path
):
    failures = {
        "throw": f"raised ZeroDivisionError: division by zero ({tmp_path}/rewards.py, line 5,",
        "exit": "raised SystemExit: 3",
        "crash": "ended its worker process (Killed",
        "short": "returned a list of 0 for 3 completions",
        "scalar": "returned 1.0, not a list",
        "nan": "returned nan",
        "inf": "returned inf",
        "text": "returned '1'",
    }
    with scorer(["rewards.py:score", lambda completions: [10] * len(completions)], FRAGILE) as s:
        (tmp_path / "rewards.py").write_text("an edit that must not reach a new worker")
        for completion, message in failures.items():
            _, scores, error, _ = judge(s, ["a", completion, "abc"])
            is_one_score = completion in ("nan", "inf", "text")
            assert scores == ([11.0, None, 13.0] if is_one_score else [None] * 3)
            assert error.startswith(f"rewards.py:score {message}")
        assert judge(s, ["a", "crowd"]).scores == [None, None]  # Though each would pass alone.
        assert judge(s, ["a"]).scores == [11.0]


def test_the_math_checker_loses_only_the_sample_that_it_fails_on(scorer):
    source = """\
import math_verify
from samestep.rewards import math

def parse(text, *more, parse=math_verify.parse, **options):
    return 1 / 0 if "13" in text else parse(text, *more, **options)

math_verify.parse = parse
"""
    with scorer("rewards.py:math", source) as running:
        assert judge(running, ["8/2", "26/2 = 13", "10/2"]).scores == [1.0, None, 0.0]


def test_functions_of_one_name_are_told_apart(scorer):
    def constant(completions, value):
        return [value] * len(completions)

    rewards = [partial(constant, value=1), partial(constant, value=2), lambda completions: [None]]
    with scorer([*rewards, lambda completions: [4]], reward_weights=[3, 1, 1, 1]) as running:
        [score] = judge(running, ["a"]).scores
    assert (score, score.by_function) == (9, {"constant": 1, "constant_2": 2, "lambda_2": 4})


def test_the_files_that_a_reward_reads_as_it_loads_are_known(scorer, tmp_path):
    (tmp_path / "rubric.txt").write_text("brief")
    (tmp_path / "helper.py").touch()
    source = """\
import decimal, helper, pathlib
here = pathlib.Path(__file__).parent
rubric = (here / "rubric.txt").read_text()
(here / "log.txt").write_text("loaded")
(here / "log.txt").read_text()
score = lambda completions: [1]
"""
    with scorer("rewards.py:score", source) as running:
        names = "rubric.txt", "helper.py", "rewards.py"
        assert running.files_read == {str(tmp_path / name) for name in names}


def test_abandoned_groups_do_not_hold_up_the_next(scorer, tmp_path):
    def score(completions):
        (tmp_path / completions[0]).touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return [1]

    with scorer(score) as running:
        for ticket, text in enumerate(["first", "second"]):
            running.submit(ticket, PLAIN, [text], [[]])
        running.abandon_all()
        running.submit(2, PLAIN, ["third"], [[]])
        (tmp_path / "go").touch()
        while running.collect(60)[-1].ticket != 2:
            pass
    assert not (tmp_path / "second").exists()


def test_fault_reward_a_deadline_kills_and_replaces_the_worker(scorer):
    def score(completions):
        return [9**9**9 if text == "hang" else os.getpid() for text in completions]

    with scorer(score, timeout_s=1) as running:
        (first,) = judge(running, ["a"]).scores
        _, (hung,), error, _ = judge(running, ["hang"])
        (second,) = judge(running, ["a"]).scores
        with pytest.raises(ProcessLookupError):
            os.kill(int(first), 0)
    assert hung is None
    assert second not in (None, first)
    assert error.startswith("score (test_scoring.py, line ")
    assert error.endswith("outlasted its deadline of 1 s")


def test_scoring_goes_on_between_calls_and_leaving_does_not_wait_for_it(scorer, tmp_path):
    def score(completions):
        (tmp_path / completions[0]).touch()
        time.sleep(600 if completions == ["hang"] else 0)
        return [len(completions[0])]

    threads = threading.active_count()
    with scorer(score) as running:
        assert running.collect(0) == []
        for ticket, text in enumerate(["a", "bb", "hang", "never"]):
            running.submit(ticket, PLAIN, [text], [[]])
        give_up = time.monotonic() + 30
        while not (tmp_path / "hang").exists() and time.monotonic() < give_up:
            time.sleep(0.01)
        assert [x[:3] for x in running.collect(0)] == [(0, [1.0], None), (1, [2.0], None)]
    assert time.monotonic() < give_up
    assert threading.active_count() == threads


def test_workers_are_light_and_no_more_than_the_cores(scorer):
    source = """\
import sys, samestep.rewards
def heavy(completions):
    return [len({"torch", "transformers", "datasets"} & set(sys.modules))]
"""
    threads = threading.active_count()
    with scorer("rewards:heavy", source, num_workers=os.cpu_count() + 1) as running:
        assert threading.active_count() - threads <= os.cpu_count()
        assert judge(running, ["a"]).scores == [0.0]


def test_each_dataset_goes_to_its_environment():
    env = {
        "math": {"num_workers": 1},
        "python": {"reward": lambda answer: [9, 9], "num_workers": 1},
    }
    gsm8k = Example(CHAT.prompt, "4", {"answer": "not this one: 5"}, "math")
    with Scorer(env, {"math", "python"}, locate=None) as running:
        assert judge(running, ["8/2", "5"], gsm8k)[:3] == (7, [1.0, 0.0], None)
        assert judge(running, ["8/2", "5"]).scores == [9.0, 9.0]


def test_the_dapo_checker_can_be_chosen():
    env = {"math": {"math_verify_impl": "dapo_math_verify", "num_workers": 1}}
    with Scorer(env, {"math"}, locate=None) as running:
        assert judge(running, ["Answer: 4", "4"], PLAIN._replace(env_name="math")).scores == [1, 0]


def test_a_missing_column_is_found_before_training(scorer):
    with scorer(lambda completions, answer, target, optional=None, **_: []) as running:
        running.check(PLAIN)
        with pytest.raises(InputError, match=r"requires 'target', .* only Target, answer, comp"):
            running.check(PLAIN._replace(columns={"Target": 1}))
        with pytest.raises(InputError, match="requires 'answer'"):
            running.check(PLAIN._replace(answer=None))


@pytest.mark.parametrize(
    ("reward", "source", "message"),
    [
        ("rewards.py", "", "as file.py:name"),
        ("gone.py:score", "", "there is no file gone.py"),
        ("gone:score", "", "No module named 'gone'"),
        ("rewards.py:scroe", FRAGILE, "no attribute 'scroe'"),
        ("rewards.py:score", "score = 1", "not a callable"),
        ("rewards.py:score", "\ndef score(:", r"SyntaxError: .*rewards\.py, line 2"),
        ("rewards.py:score", "\nimport gone", r"'gone' \(.*rewards\.py, line 2"),
        ("rewards.py:score", "import os; os._exit(4)", "exit status 4"),
        (threading.Lock().acquire, "", "acquire cannot be loaded: no signature"),
    ],
)
def test_a_reward_that_does_not_load_is_refused(scorer, reward, source, message):
    with pytest.raises(InputError, match=message), scorer(reward, source):
        pass


UNGUARDED_SCRIPT = """\
import os, signal, subprocess, sys, time, types
from samestep._environments.rewards.scorer import Scorer

def score(completions):
    if completions == ["hang"]:
        subprocess.Popen(["sleep", "60"])
        print("hanging")
        signal.alarm(60)
        9**9**9
    return [os.getpid()]

def judge(text):
    example = types.SimpleNamespace(prompt="", answer=None, columns={}, env_name="python")
    scorer.submit(0, example, [text], [[]])
    return scorer.collect(60)

with Scorer({"python": {"num_workers": 1, "reward": score}}, {"python"}, locate=None) as scorer:
    before = judge("a")
    try:
        os.killpg(0, signal.SIGINT)  # What a terminal does on Ctrl-C.
        time.sleep(60)
    except KeyboardInterrupt:
        assert judge("a") == before
    judge("hang")
"""


def test_workers_survive_ctrl_c_and_die_with_a_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        assert parent.stderr.readline() == b"hanging\n"
        parent.kill()
        # The pipe ends only once the worker and its own child, which both hold it, are gone.
        assert select.select([parent.stderr], [], [], 20)[0]
        assert parent.stderr.read() == b""
