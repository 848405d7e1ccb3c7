"""Whatever decides a run's rewards or prompts is compared when it resumes."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from workspace import series

import samestep
from samestep._commands.main import main

MORE = "grpo.max_num_steps=4"
LENIENT = "checkpointing.allow_changes=true"
RUBRIC_REWARD = """
from pathlib import Path
from helper import limit

SCALE = float(Path(__file__).with_name("rubric.txt").read_text())

def low_ids(completion_ids, **_):
    return [SCALE * (ids[0] < limit()) for ids in completion_ids]
"""
CACHING_REWARD = """
import json, sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "lib"))
from grader import grade

seen = json.loads((HERE / "cache.json").read_text())

def low_ids(completion_ids, **_):
    seen.extend(completion_ids)
    (HERE / "cache.json").write_text(json.dumps(seen))
    return [*map(grade, completion_ids)]
"""
SCRIPT = """
import dataclasses, numpy, pydantic
from random import choice
from samestep._run.identity.objects import digest_object

class Answer(pydantic.BaseModel):
    value: int

@dataclasses.dataclass
class Rubric:
    measure: object = lambda text: len(text)

dice, words = numpy.random.default_rng(), {"red", "green", "blue"}
print(digest_object(lambda completions: [Answer, Rubric(), choice, dice, words]))
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def assert_refused(work, cause, *overrides, **options):
    saved = work.checkpoint_bytes()
    with pytest.raises(samestep.InputError, match=rf"(?s){cause}.*--fresh.*allow_changes"):
        work.train(*overrides, **options)
    assert work.checkpoint_bytes() == saved


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("rewards.py", "<", ">"),
        ("helper.py", "100", "90"),
        ("rubric.txt", "2", "3"),
        ("system.txt", "brief", "kind"),
    ],
)
def test_an_edited_file_is_refused_by_name_even_if_the_run_has_finished(work, name, old, new):
    (work.folder / "rewards.py").write_text(RUBRIC_REWARD)
    (work.folder / "helper.py").write_text("def limit():\n    return 100\n")
    (work.folder / "rubric.txt").write_text("2")
    (work.folder / "system.txt").write_text("Be brief")
    system = "data.default.system_prompt_file=system.txt"
    work.train(system)
    edit(work.folder / name, old, new)
    assert_refused(work, rf"{name}[^\n]*: has changed", system)
    assert work.train(system, MORE, LENIENT).checkpoint.name == "step_4"
    assert work.train(system, "grpo.max_num_steps=5").checkpoint.name == "step_5"


def test_comments_layout_and_a_move_are_no_change(work, tmp_path):
    work.train()
    edit(work.folder / "rewards.py", "def low_ids", "# Small ids are good.\n\n\ndef low_ids")
    moved = shutil.copytree(work.folder, tmp_path / "moved")
    run = samestep.train(moved / "tiny.yaml", [MORE])
    assert series(run.metrics, "step") == [1, 2, 3, 4]


def test_a_module_on_a_path_that_the_reward_adds_counts_and_its_cache_does_not(work):
    (work.folder / "lib").mkdir()
    (work.folder / "lib/grader.py").write_text("def grade(ids): return ids[0] / 100")
    (work.folder / "cache.json").write_text("[]")
    (work.folder / "rewards.py").write_text(CACHING_REWARD)
    work.train()
    assert work.train(MORE).checkpoint.name == "step_4"
    edit(work.folder / "lib/grader.py", "100", "-100")
    assert_refused(work, r"grader.py[^\n]*: has changed")


def test_a_variable_for_the_users_code_counts_and_a_librarys_does_not(work):
    def variables(**values):
        return [f"policy.dtensor_cfg.env_vars.{name}={x}" for name, x in values.items()]

    work.train(*variables(SIGN=1, NCCL_DEBUG="INFO"))
    assert work.train(MORE, *variables(SIGN=1)).checkpoint.name == "step_4"
    assert_refused(work, "env_vars.SIGN", *variables(SIGN=-1))


def test_a_scripts_reward_has_one_digest_in_every_process():
    def digest(source):
        command = [sys.executable, "-c", source]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    assert digest(SCRIPT) == digest(SCRIPT) != digest(SCRIPT.replace("value: int", "value: str"))


def test_after_a_change_of_reward_steps_are_ranked_afresh(work):
    def score(base):
        return lambda completion_ids, **_: [base + ids[0] / 1000 for ids in completion_ids]

    settings = "data.train.split_validation_size=4", "grpo.val_period=1"
    settings += ("checkpointing.keep_top_k=1",)
    work.train(*settings, reward=score(100))
    earlier = work.saved_steps()
    work.train(*settings, "grpo.max_num_steps=6", LENIENT, reward=score(0))
    later = work.train(*settings, "grpo.max_num_steps=12", reward=score(0)).metrics[3:]
    best = max(later, key=lambda row: row["validation/accuracy"])["step"]
    assert best < 12
    assert work.saved_steps() == [*earlier, best, 12]


def test_an_edited_environment_is_refused(work):
    game = (
        "class Game:\n    def reset(self): pass\n    def step(self, a): return '', len(a), True\n"
    )
    (work.folder / "game.py").write_text(game)
    agent = "data.default.env_name=agent", "env.agent.environment=game.py:Game"
    work.train(*agent)
    edit(work.folder / "game.py", "len(a)", "-len(a)")
    assert_refused(work, r"env.agent.environment \(game.py\): has changed", *agent)


def test_a_reward_that_is_passed_counts_with_what_it_closes_over(work):
    def below(limit):
        return lambda completion_ids, **_: [float(ids[0] < limit) for ids in completion_ids]

    work.train(reward=below(100))
    for other in (below(90), lambda completions, **_: [*map(len, completions)]):
        assert_refused(work, "reward, function 1 of those passed to train", MORE, reward=other)
    assert_refused(work, "reward, function 1 of those passed to train", MORE)
    assert work.train(MORE, reward=below(100)).checkpoint.name == "step_4"


def test_two_recipes_of_one_name_do_not_pass_for_one_run(new_workspace, capsys):
    first, second = new_workspace(), new_workspace()
    first.train()
    edit(second.folder / "rewards.py", "token < 100", "token > 100")
    capsys.readouterr()
    shared = f"checkpointing.checkpoint_dir={first.checkpoints}"
    assert main(["train", str(second.recipe), shared]) == 2
    said = capsys.readouterr().err
    assert "rewards.py): has changed" in said
    assert "Model:" not in said


def test_fresh_starts_again_and_deletes_nothing(new_workspace):
    work, clean = new_workspace(), new_workspace()
    first = work.train()
    saved = work.state_bytes()
    for each in (work, clean):
        edit(each.folder / "rewards.py", "token < 100", "token > 100")
    assert main(["train", str(work.recipe), "--fresh", "grpo.max_num_steps=2"]) == 0
    clean.train("grpo.max_num_steps=2")
    assert (work.saved_steps(), work.state_bytes()) == ([2], clean.state_bytes())
    earlier = (work.checkpoints / "earlier_1/step_3").glob("*/*.safetensors")
    assert {path.name: path.read_bytes() for path in earlier} == saved
    assert len((first.log_dir / "metrics.jsonl").read_text().splitlines()) == 3
    assert work.train(fresh=True).log_dir.name == "exp_003"
    assert (work.checkpoints / "earlier_2/step_2").is_dir()


def test_fresh_with_bad_input_leaves_the_run_where_it_was(work):
    work.train()
    saved = work.checkpoint_bytes()
    for mistake in (
        "env.python.reward=rewards.py:typo",
        f"policy.model_name={work.checkpoints}/step_3",
    ):
        with pytest.raises(samestep.InputError):
            work.train(mistake, fresh=True)
    assert work.checkpoint_bytes() == saved


def test_the_logs_keep_the_recipe_of_the_earlier_steps(work):
    work.train()
    logs = work.train(MORE, LENIENT, "policy.lr=0.5").log_dir
    rates = [yaml.safe_load(x.read_text())["policy"]["lr"] for x in sorted(logs.glob("recipe*"))]
    assert rates == [3e-3, 0.5]
    assert (logs / "recipe.until_step_3.yaml").exists()


def test_rows_that_a_new_limit_skips_leave_the_rest_of_the_epoch_in_order(new_workspace):
    def questions(work, after):
        groups = work.log("rollouts.jsonl")
        return [int(group["answer"]) for group in groups if group["step"] > after]

    calm, cut = new_workspace(), new_workspace()
    calm.train("grpo.max_num_steps=16")
    cut.train()
    cut.train("grpo.max_num_steps=8", "data.max_input_seq_length=12", LENIENT)
    fits = [row for row in questions(calm, 3) if len(f"{row} {'?' * (row % 7)}") + 4 < 12]
    assert len(fits) < len(questions(calm, 3))
    assert questions(cut, 3) == fits[:20]


def test_other_rows_are_refused(work):
    work.train()
    with (work.folder / "rows.jsonl").open("a") as file:
        file.write(json.dumps({"input": "new", "output": "0"}))
    assert_refused(work, "data.train: its rows differ", MORE)
