"""From reward functions to advantages and metrics, as a user of whole runs sees them."""

import json
import random
import re
from statistics import fmean, stdev

import pytest
from workspace import series

import samestep
from samestep._commands.main import main

ONE_STEP = "grpo.max_num_steps=1", "data.shuffle=false", "checkpointing.enabled=false"
VALIDATED = "data.validation.data_path=rows.jsonl", "grpo.val_at_start=true"
SHORT = "policy.generation.max_new_tokens=2"


def use_rows(work, rows):
    (work.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def logged(work, key):
    return [series(group["samples"], key) for group in work.log("rollouts.jsonl")]


def advantages_of(work, groups, *overrides):
    """Every row has the same prompt, and says what its samples score."""
    use_rows(work, [{"input": "a", "scores": scores} for scores in groups])
    rows = f"grpo.num_prompts_per_step={len(groups)}"
    samples = f"grpo.num_generations_per_prompt={len(groups[0])}"
    work.train(rows, samples, SHORT, *ONE_STEP, *overrides, reward=lambda scores: scores[0])
    return logged(work, "advantage")


def test_a_near_tie_among_the_others_does_not_inflate_an_advantage(work):
    [near_tie] = advantages_of(work, [[1, 0, 0.001, 0]])
    assert near_tie == pytest.approx([1.001, -0.578, -0.576, -0.578], abs=1e-3)
    assert advantages_of(work, [[3, 1]]) == [[1, -1]]


def test_rows_with_one_prompt_do_not_share_a_baseline(work):
    assert advantages_of(work, [[0] * 4, [1] * 4]) == [[0] * 4] * 2


def test_advantages_are_bounded_and_ignore_the_rewards_scale_and_shift(work):
    dice = random.Random(0)
    groups = [
        [(i == 0 or dice.random() < 0.1) + 10**-power * dice.random() for i in range(8)]
        for power in range(9)
    ]
    moved = [[1e3 * reward - 7 for reward in group] for group in groups]
    huge = [[-1e300 * reward for reward in group] for group in groups]
    found = advantages_of(work, groups + moved + huge)
    for plain, *others in zip(found[:9], found[9:18], found[18:], strict=True):
        assert 0.5 < max(map(abs, plain)) < 2 * 8**0.5
        assert others[0] == pytest.approx(plain, rel=1e-4, abs=1e-6)
        assert others[1] == pytest.approx([-value for value in plain], rel=1e-4, abs=1e-6)


def test_a_ranking_reward_that_raises_once_is_asked_again_about_the_whole_group(work, capsys):
    def rank(completions):
        if not (work.folder / "raised").exists():
            (work.folder / "raised").touch()
            raise ConnectionError("the judge is busy")
        return [1 - i / len(completions) for i in range(len(completions))]

    work.train(*ONE_STEP, reward=rank)
    assert logged(work, "reward") == [[1, 0.75, 0.5, 0.25]] * 4
    assert "raised ConnectionError: the judge is busy" in capsys.readouterr().err


FORKING = """
import os, sys

def fork(ending, status):
    if not (child := os.fork()):
        return ending()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status

fork(lambda: sys.exit(4), 4)

def exits(output):
    fork(lambda: sys.exit(3), 3)
    return [*map(float, output)]

def raises(output):
    fork(lambda: 1 / 0, 1)
    return [*map(float, output)]

async def returns(output):
    fork(lambda: None, 0)
    return [*map(float, output)]

class Game:
    def reset(self, output):
        self.score = float(output)
        fork(lambda: None, 0)

    def step(self, action):
        fork(lambda: sys.exit(3), 3)
        return "", 3 * self.score, True
"""


def test_a_ranking_reward_compares_the_episodes_of_a_tool_using_agent(work):
    (work.folder / "tools.py").write_text("def wait():\n    return 'ok'\n")

    def rank(completion_ids, **_):
        return [sum(other < ids for other in completion_ids) for ids in completion_ids]

    agent = "data.default.env_name=agent", "env.agent.tools=tools.py:wait"
    model = "policy.max_total_sequence_length=400", "grpo.max_num_steps=1"
    work.train(*agent, *model, reward=rank)
    for group in work.log("rollouts.jsonl"):
        samples = sorted(group["samples"], key=lambda sample: sample["token_ids"])
        assert series(samples, "reward") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "settings",
    [
        ["env.python.reward=[forking.py:exits,forking.py:raises,forking.py:returns]"],
        ["data.default.env_name=agent", "env.agent.environment=forking.py:Game"],
    ],
)
def test_a_fork_of_the_users_code_ends_with_its_own_status_and_never_answers(work, settings):
    (work.folder / "forking.py").write_text(FORKING)
    work.train(*ONE_STEP, *settings)
    assert logged(work, "reward") == [[3 * row] * 4 for row in range(4)]


@pytest.mark.parametrize("phase", [[], [*VALIDATED, "grpo.max_val_samples=16"]])
def test_a_reward_that_always_hangs_is_told_at_once_and_not_awaited(work, capsys, phase):
    (work.folder / "stuck.py").write_text(
        "import pathlib, time\n"
        "def score(completions):\n"
        "    with pathlib.Path(__file__).with_name('calls').open('a') as calls: calls.write('x')\n"
        "    time.sleep(1000)\n"
    )
    stuck = "env.python={reward: 'stuck.py:score', timeout_s: 0.1, max_unscored_fraction: 0.1}"
    with pytest.raises(samestep.RunError, match=r"went unscored.*deadline of 0\.1 s"):
        work.train(stuck, "grpo.num_prompts_per_step=16", *phase)
    assert (work.folder / "calls").stat().st_size < 10  # Two groups of the 16 decide it.
    assert "stuck.py:score outlasted its deadline" in capsys.readouterr().err


def test_an_environment_that_hangs_is_told_and_the_other_episodes_are_not_awaited(work, capsys):
    (work.folder / "stuck.py").write_text(
        "import time\n"
        "class Game:\n"
        "    def reset(self): time.sleep(1000)\n"
        "    def step(self, action): ...\n"
    )
    stuck = "env.agent={environment: 'stuck.py:Game', timeout_s: 0.1}"
    with pytest.raises(samestep.RunError, match="4 of 16 samples went unscored"):
        work.train("data.default.env_name=agent", stuck)
    assert "stuck.py:Game outlasted its deadline" in capsys.readouterr().err


ANSWERING = """
def score(answer):
    return [*map(float, answer)]

class Game:
    def reset(self, answer):
        self.answer = answer

    def step(self, action):
        return "", float(self.answer), True
"""
REWARD = ["env.python.reward=answering.py:score"]
GAME = ["data.default.env_name=agent", "env.agent.environment=answering.py:Game"]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"a": "42", "answer": "C"}, ["data.train.output_key=a", *REWARD]),
        ({"a": "42", "answer": "C"}, ["data.train.output_key=a", *GAME]),
        ({"answer": "6 * 7 = 42\n#### 42"}, ["data.train.dataset_name=GSM8K", *REWARD]),
        ({"output": "42"}, GAME),
    ],
)
def test_answer_is_what_the_recipe_says_it_is(work, row, settings):
    (work.folder / "answering.py").write_text(ANSWERING)
    use_rows(work, [{"question": "a"} | row] * 4)
    work.train(*ONE_STEP, *settings)
    assert logged(work, "reward") == [[42] * 4] * 4
    assert series(work.log("rollouts.jsonl"), "answer") == ["42"] * 4


SUMMED = """
def correct(completion_ids):
    return [float(ids[0] % 4 == 0) for ids in completion_ids]

def tidy(completion_ids):
    return [1.0] * len(completion_ids)

def eight(completions, **_):
    return [8] * len(completions)

def signed(completion_ids):
    return [2 * score - 1 for score in correct(completion_ids)]

def half(completion_ids):
    return [0.5] * len(completion_ids)

def tool():
    "Does nothing."
"""
BOTH = "{reward: [summed.py:correct, summed.py:tidy], reward_weights: [2, 0.5], num_workers: 1}"
WITH_TOOLS = (
    *("data.default.env_name=agent", f"env.agent={BOTH}", "env.agent.tools=[summed.py:tool]"),
    "policy.max_total_sequence_length=1024",
)


@pytest.mark.parametrize("settings", [[f"env.python={BOTH}"], WITH_TOOLS])
def test_each_function_is_logged_apart(new_workspace, models, capsys, settings):
    work = new_workspace(models("llama", max_position_embeddings=2048))
    (work.folder / "summed.py").write_text(SUMMED)
    before, step = work.train(*ONE_STEP, *settings, *VALIDATED, "grpo.max_val_samples=8").metrics

    right = [[ids[0] % 4 == 0 for ids in group] for group in logged(work, "token_ids")]
    assert logged(work, "scores") == [[{"correct": x, "tidy": 1} for x in each] for each in right]
    assert 0 < step["train/reward/correct"] == fmean(map(fmean, right)) < step["train/reward/tidy"]
    assert step["train/reward_std"] == pytest.approx(fmean(map(stdev, logged(work, "reward"))))
    assert before["validation/accuracy"] == 2 * before["validation/reward/correct"] + 0.5
    said = capsys.readouterr().err
    assert f"(correct {step['train/reward/correct']:.3f}, tidy 1.000)" in said
    assert "validation reward" in said and "accuracy" not in said


def evaluate(work, capsys, *words):
    (work.folder / "summed.py").write_text(SUMMED)
    assert main(["eval", str(work.recipe), "grpo.max_val_samples=8", *words]) == 0
    return capsys.readouterr().out


def test_eval_gives_a_sum_of_functions_no_pass_rate_and_each_its_own_score(work, capsys):
    found = json.loads(evaluate(work, capsys, f"env.python={BOTH}", "--json"))
    correct = found["functions"]["correct"]
    assert found["pass_at_k"] == {}
    assert 0 < correct["score"]["mean"] == correct["pass_at_k"]["1"]["mean"] < 1
    assert found["score"]["mean"] == 2 * correct["score"]["mean"] + 0.5

    table = evaluate(work, capsys, f"env.python={BOTH}")
    assert re.search(rf"^  correct +{correct['score']['mean']:.3f} ", table, re.MULTILINE)
    assert "pass" not in table


def test_eval_counts_passes_only_where_the_reward_is_a_verdict(work, capsys):
    def found(name, weight=1):
        reward = f"env.python={{reward: 'summed.py:{name}', reward_weights: [{weight}]}}"
        return json.loads(evaluate(work, capsys, reward, "--json"))

    signed = found("signed", 0.5)
    assert signed["pass_at_k"]["1"]["mean"] == signed["score"]["mean"] + 0.5
    assert found("half")["pass_at_k"] == found("correct", -1)["pass_at_k"] == {}
    assert found("eight")["pass_at_k"] == {}


def test_validation_takes_every_row_up_to_its_limit(work):
    use_rows(work, [{"input": str(i), "output": i} for i in range(500)])
    settings = *ONE_STEP, *VALIDATED, SHORT, "grpo.max_val_samples=500"
    run = work.train(*settings, reward=lambda answer: answer)
    assert run.metrics[0]["validation/accuracy"] == fmean(range(500))
