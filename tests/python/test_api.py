"""`samestep.train` and `samestep.evaluate` with keywords, as a notebook calls them."""

import copy
import json
import re
from pathlib import Path

import datasets
import pandas
import pytest
import yaml
from workspace import series

import samestep
from samestep import InputError
from samestep._commands.main import main
from samestep._recipe import keys, keywords, trl_names

ROWS = [{"prompt": f"What is {i}?", "answer": str(i)} for i in range(12)]


def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def first_is_low(completion_ids, **_):
    return [float(ids[0] < 128) for ids in completion_ids]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(models):
    usual = {"model": models("llama"), "data": ROWS, "reward": low_ids, "max_new_tokens": 4}
    usual |= {"steps": 2, "lr": 1e-3, "output": "run"}
    return lambda *arguments, **given: samestep.train(*arguments, **usual | given)


@pytest.fixture
def evaluate(models):
    usual = {"model": models("llama"), "data": ROWS, "max_new_tokens": 4}
    return lambda *arguments, **given: samestep.evaluate(*arguments, **usual | given)


def weights(run):
    return (run.checkpoint / "state/master.safetensors").read_bytes()


def recorded(run):
    return yaml.safe_load((run.log_dir / "recipe.yaml").read_text())


def rollouts(run):
    return [json.loads(line) for line in (run.log_dir / "rollouts.jsonl").read_text().splitlines()]


def test_keywords_a_dict_and_a_file_train_the_same_weights(train, models):
    by_keywords = train(system_prompt="Cost: ${price}", lora=4, seed=3, group_size=2, steps=5)
    assert by_keywords.checkpoint == Path("run/step_5").resolve()  # Past the first epoch.
    assert by_keywords.log_dir == Path("run/exp_001").resolve()
    assert "Cost: ${price}" in rollouts(by_keywords)[0]["prompt"]

    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("system.txt").write_text("Cost: ${price}")
    recipe = {
        "policy": {
            "model_name": str(models("llama")),
            "lr": 1e-3,
            "lr_schedule": "constant",
            "dtensor_cfg": {"lora_cfg": {"enabled": True, "dim": 4}},
            "generation": {"max_new_tokens": 4},
        },
        "grpo": {"num_prompts_per_step": 4, "num_generations_per_prompt": 2, "seed": 3},
        "data": {"train": {"data_path": "rows.jsonl", "system_prompt_file": "system.txt"}},
    }
    Path("same.yaml").write_text(yaml.safe_dump(recipe))
    untouched = copy.deepcopy(recipe)
    by_dict = samestep.train(recipe, {"grpo.max_num_steps": 5}, low_ids)
    by_file = samestep.train("same.yaml", ["grpo.max_num_steps=5"], low_ids)
    assert weights(by_keywords) == weights(by_dict) == weights(by_file)
    assert recipe == untouched


def test_the_recorded_recipe_runs_again_once_its_objects_are_passed(train, capsys):
    first = train(reward=[low_ids, first_is_low], reward_weights=[2, 0.5], system_prompt="${a}")
    assert recorded(first)["env"]["python"]["reward"] == [
        "<passed: low_ids>",
        "<passed: first_is_low>",
    ]
    saved = first.log_dir / "recipe.yaml"
    assert main(["train", str(saved)]) == 2
    assert "<passed: rows> stands for an object that was passed" in capsys.readouterr().err
    again = samestep.train(saved, data=ROWS, reward=[low_ids, first_is_low], output="again")
    assert weights(again) == weights(first)


def test_keywords_win_over_overrides_which_win_over_the_recipe(work):
    recipe = {"defaults": work.recipe, "policy.lr": 1, "grpo": {"seed": 1, "max_num_epochs": 1}}
    recipe |= {"data": {"train": {"dataset_name": "GSM8K", "system_prompt_file": "gone.txt"}}}
    overrides = {"policy": {"lr": 2}, "grpo.seed": 2, "data.train.split_validation_size": 2}
    given = {"data": ROWS, "reward": low_ids, "system_prompt": "Hi", "lr": 0.5, "steps": 3}
    run = samestep.train(recipe, overrides, **given)
    assert (series(run.metrics, "train/lr"), recorded(run)["grpo"]["seed"]) == ([0.5] * 3, 2)
    assert recorded(run)["data"]["train"] == {
        "data_path": "<passed: rows>",
        "dataset_name": "PromptDataset",
        "split_validation_size": 2,
    }


def test_every_kind_of_data_gives_the_same_samples(evaluate):
    rows = [{"input": "left by map", "level": [i]} | row for i, row in enumerate(ROWS[:3])]
    for row in rows:
        row["prompt"] = [{"role": "user", "content": row["prompt"]}]
    untouched, dataset = copy.deepcopy(rows), datasets.Dataset.from_list(rows)
    dataset.with_format("numpy").save_to_disk("saved")
    datasets.DatasetDict(test=dataset.select([0]), train=dataset).save_to_disk("splits")
    dataset.to_parquet("rows.parquet")

    def level(level, **_):
        return [each[0] if type(each) is list else -1 for each in level]

    def groups(data):
        return evaluate(data=data, reward=level, group_size=2)["groups"]

    wanted = groups(rows)
    assert [group["samples"][0]["reward"] for group in wanted] == [0, 1, 2]
    assert "What is 0?" in wanted[0]["prompt"] and rows == untouched
    others = dataset.with_format("torch"), pandas.read_parquet("rows.parquet"), Path("rows.parquet")
    for data in (*others, "saved", "splits"):
        assert groups(data) == wanted, data


def test_rows_in_memory_resume_only_if_they_are_the_same(train):
    train(steps=1)
    assert weights(train(data=datasets.Dataset.from_list(ROWS))) == weights(train(output="whole"))
    with pytest.raises(InputError, match="its rows differ"):
        train(data=ROWS[::-1], steps=3)


SUPERVISED_ROWS = {
    "sft": [{"prompt": row["prompt"], "completion": row["answer"]} for row in ROWS],
    "dpo": [{"prompt": row["prompt"], "chosen": "Yes", "rejected": "No"} for row in ROWS],
}


@pytest.mark.parametrize("objective", ["sft", "dpo", "distillation"])
def test_the_other_objectives(models, objective, token_cache):
    rows = SUPERVISED_ROWS.get(objective, ROWS)
    overrides = {"policy.train_global_batch_size": 4}
    given = {"model": models("llama"), "data": rows[:8], "validation": rows[8:], "lr": 1e-3}
    if objective == "distillation":
        overrides["distillation.num_prompts_per_step"] = 4
        given |= {"teacher": models("qwen3"), "max_new_tokens": 4}
    run = samestep.train(None, overrides, objective=objective, steps=3, **given)
    assert recorded(run)[objective]["max_num_steps"] == len(series(run.metrics, "train/loss")) == 3
    assert any(re.match("validation.*loss", name) for name in run.metrics[-1])
    assert not token_cache.exists()  # Rows in memory could never be found there again.


def test_on_step_gets_each_trained_step_and_can_stop_the_run(train):
    seen = []

    def on_step(metrics):
        seen.append(metrics)
        return samestep.STOP if metrics["step"] == 2 else "anything else"

    validated = {"overrides": {"grpo.val_at_start": True}, "validation": ROWS[:2], "steps": 3}
    stopped = train(on_step=on_step, **validated)
    assert seen == stopped.metrics[1:] and "train/reward/low_ids" in seen[0]
    assert (stopped.finished, stopped.checkpoint.name) == (False, "step_2")
    resumed = train(on_step=lambda _: samestep.STOP, **validated)
    assert resumed.finished and weights(resumed) == weights(train(steps=3, output="whole"))


def test_an_error_in_on_step_reaches_the_caller_and_the_step_is_saved(train):
    with pytest.raises(KeyError, match="train/rewrad"):
        train(on_step=lambda metrics: metrics["train/rewrad"])
    assert [path.name for path in Path("run").glob("step_*")] == ["step_1"]


@pytest.mark.parametrize(("beta", "line"), [(0.1, r"kl \S+  grad norm"), (0, r"\d  grad norm")])
def test_the_steps_line_shows_the_norm_and_a_kl_that_is_measured(train, capsys, beta, line):
    run = train(overrides={"loss_fn.reference_policy_kl_penalty": beta})
    last = re.search(r"step 2/2.*", capsys.readouterr().err)[0]
    assert re.search(f"{line} {run.metrics[-1]['train/grad_norm']:.3g} ", last)
    assert (f"kl {run.metrics[-1]['train/kl_penalty']:.2g} " in last) == (beta > 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_generations": 4}, "'num_generations'. Use group_size=, which sets grpo.num_gen"),
        ({"beta": 0}, 'overrides={"loss_fn.reference_policy_kl_penalty": ...}'),
        ({"max_completion_length": 4}, "Use max_new_tokens="),
        ({"train_dataset": 1, "peft_config": 1}, "Use data=, which sets data.train.data_path.\n"),
        ({"loss_type": "dr_grpo"}, 'loss_fn.constant_length for "dr_grpo"'),
        ({"top_p": 0.9}, '"policy.generation.top_p"'),
        ({"rewards": low_ids}, "Did you mean reward=?"),
        ({"xyzzy": 1}, "Its arguments are recipe, overrides, reward, model"),
        ({"overrides": {"beta": 0}}, "did you mean loss_fn.reference_policy_kl_penalty?"),
        ({"overrides": [("grpo.seed", 1)]}, "overrides is a list of texts"),
        ({"recipe": "org/model"}, "If it is a model, write model=."),
        ({"model": None}, "needs model=, or a recipe"),
        ({"model": object()}, "must be a hub name or a folder"),
        ({"lr": "fast"}, "the argument lr: policy.lr: must be a number"),
        ({"lora": object()}, "must be a rank, or a dict"),
        (
            {"lora": {"r": 4}},
            "the argument lora: policy.lora.r: unknown key; did you mean policy.lora.rank",
        ),
        ({"objective": "ppo"}, "objective must be one of"),
        ({"objective": "sft"}, "reward= has no use"),
        ({"teacher": "other"}, 'teacher= needs objective="distillation"'),
        ({"temperature": 0}, "must be a number above 0 in training"),
        ({"reward": [low_ids, 3]}, "the argument reward: env.python.reward: must be"),
        ({"reward_weights": [1, 2]}, "needs one weight for each function"),
        ({"on_step": lambda: 1}, "on_step must be a function"),
        ({"data": "rows", "validation": "rows"}, "both name rows. Choose a split"),
        ({"environment": object()}, "must be a class or a factory"),
        ({"on_step": [print]}, "on_step must be a function"),
        ({"data": {"train": ROWS}}, 'Pass one split, as in dataset["train"]'),
        ({"data": iter(ROWS)}, "has no length"),
        ({"data": ["What is 1?"]}, "row 1: 'What is 1?' is not a dict of columns"),
        ({"data": [*ROWS, {"promt": "?"}]}, "the data in memory, row 13: there is no column"),
        ({"data": [ROWS[0] | {"check": lambda: 1}]}, "row 1: a value cannot be sent"),
        ({"data": []}, "has no rows"),
    ],
)
def test_a_wrong_argument_names_the_right_one(train, given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        train(**given)
    assert not Path("run").exists()


def test_the_names_in_messages_are_trls_and_ours():
    from peft import LoraConfig
    from trl import DistillationTrainer, GRPOConfig, GRPOTrainer, ModelConfig, SFTConfig

    homes = LoraConfig, GRPOConfig, GRPOTrainer, ModelConfig, SFTConfig, DistillationTrainer
    theirs = {name for home in homes for name in home.__init__.__code__.co_varnames}
    assert {*trl_names.KEYS, *trl_names.ADVICE} - theirs == set()
    ours = {keys.listed_as(key) for key in (*trl_names.KEYS.values(), *keywords.KEYS.values())}
    assert ours <= keys.ENTRIES.keys()


def test_greedy_evaluation_gives_the_models_likeliest_reply_to_every_row(evaluate, models):
    rows = [{"prompt": f"{i}?"} for i in range(300)]
    found = evaluate(data=rows, reward=first_is_low, temperature=0)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    replies = samestep.Model(models("llama")).generate(chats, max_new_tokens=4, temperature=0)
    ids = [sample.token_ids for [sample] in replies]
    assert [sample["token_ids"] for g in found["groups"] for sample in g["samples"]] == ids
    assert found["pass_at_k"]["1"]["mean"] == pytest.approx(sum(first_is_low(ids)) / 300)


@pytest.mark.parametrize(
    ("reward", "success"),
    [
        ([low_ids, first_is_low], first_is_low),
        ([low_ids, first_is_low], "first_is_low"),
        (low_ids, first_is_low),
        (None, first_is_low),
    ],
)
def test_success_decides_a_pass_and_changes_no_score(evaluate, reward, success):
    found = evaluate(reward=reward, success=success, group_size=2)
    groups = [[sample["token_ids"] for sample in group["samples"]] for group in found["groups"]]
    passed = sum(max(first_is_low(group)) for group in groups) / len(groups)
    assert 0 < found["pass_at_k"]["2"]["mean"] == pytest.approx(passed)
    assert found["score"] == evaluate(reward=reward or success, group_size=2)["score"]


def test_success_may_be_an_environment_that_a_factory_makes(evaluate):
    class Game:
        def reset(self, answer):
            self.is_even = int(answer) % 2 == 0

        def get_reward(self):
            return self.is_even

    def make():
        return Game()

    for success in (make, "Game"):
        found = evaluate(environment=make, reward=low_ids, success=success, temperature=0)
        assert found["pass_at_k"]["1"]["mean"] == 0.5


def test_evaluate_takes_a_runs_recipe_and_every_new_row_but_not_its_folder(train, capsys):
    run = train(overrides={"grpo.max_val_samples": 2}, validation=ROWS, advantage=lambda x: x)
    given = {"model": run.checkpoint, "data": ROWS, "reward": low_ids}
    assert samestep.evaluate(run.log_dir / "recipe.yaml", **given)["prompts"] == len(ROWS)
    with pytest.raises(InputError, match=r"Name one, such as .*run/step_2"):
        samestep.evaluate(**given | {"model": "run"})


def test_eval_saves_its_samples_and_overwrites_nothing_else(work, capsys):
    few = ["grpo.max_val_samples=3", "env.python.reward=[rewards.py:id_sum,rewards.py:low_ids]"]
    flags = ["--json", "--temperature=0", "--success=low_ids", "--output"]
    for _ in range(2):
        assert main(["eval", str(work.recipe), *few, *flags, "new/samples.jsonl"]) == 0
        printed = json.loads(capsys.readouterr().out)
    saved = [json.loads(line) for line in Path("new/samples.jsonl").read_text().splitlines()]
    found = samestep.evaluate(work.recipe, few, temperature=0, success="low_ids")
    assert [{"step": 0} | group for group in found.pop("groups")] == saved
    assert found == printed and (printed["samples"], [*printed["pass_at_k"]]) == (3, ["1"])

    rows = (work.folder / "rows.jsonl").read_text()
    with pytest.raises(InputError, match="is not an evaluation's"):
        samestep.evaluate(work.recipe, output=work.folder / "rows.jsonl")
    assert (work.folder / "rows.jsonl").read_text() == rows
    with pytest.raises(InputError, match="one of the reward functions, which are low_ids"):
        samestep.evaluate(work.recipe, success="correct")
