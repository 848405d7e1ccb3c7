"""`samestep eval`, and training's warning of equal rewards."""

import json
import re
import shutil
import signal
from itertools import combinations
from statistics import fmean, stdev

import pytest
from launches import BIN
from rank_pool import with_logprobs
from test_agents_training import GAMES
from test_gym_training import row as gym_row
from test_gym_training import use_gym
from test_server import serving
from tiny_tokenizer import BOS
from tokenizers import Tokenizer, processors
from workspace import REWARDS

import samestep
from samestep._commands.main import main
from samestep._run.reporter import Reporter
from samestep._run.task import Task

# A sample is unscored, right or wrong by its first token.
MIXED = """
def mixed(completion_ids, **_):
    return [None if ids[0] % 10 == 0 else float(ids[0] % 3 == 0) for ids in completion_ids]

def zero(completion_ids, **_):
    return [0.0] * len(completion_ids)

def nothing(completion_ids, **_):
    return [None] * len(completion_ids)

def stuck(completion_ids, **_):
    import pathlib, time
    pathlib.Path(__file__).with_name("called").touch()
    time.sleep(1000)
"""
STOPS = set(range(0, 256, 8))
SOME_STOP = f"policy.generation.stop_token_ids={sorted(STOPS)}"
VALIDATION = "data.validation.data_path=rows.jsonl"


@pytest.fixture
def work(work):
    (work.folder / "rewards.py").write_text(REWARDS + MIXED)
    return work


@pytest.fixture
def evaluate(capsys, monkeypatch):
    """Gives the command's JSON, and the groups that the reward was asked about, by row."""
    groups, submit = {}, Task.submit

    def record(self, ticket, group):
        groups[group.row] = group.prompt, [sample.token_ids for sample in group.samples]
        submit(self, ticket, group)

    def run(work, *overrides):
        groups.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Task, "submit", record)
            assert main(["eval", str(work.recipe), "--json", *overrides]) == 0
        return json.loads(capsys.readouterr().out), dict(groups)

    return run


def over_prompts(values):
    error = stdev(values) / len(values) ** 0.5
    return pytest.approx({"mean": fmean(values), "standard_error": error, "prompts": len(values)})


def test_every_figure_equals_a_count_over_the_samples(work, evaluate):
    size = "grpo.num_generations_per_prompt=6"
    found, groups = evaluate(work, "env.python.reward=rewards.py:mixed", size, SOME_STOP)
    samples = [ids for _, ids in groups.values()]
    passes = [[ids[0] % 3 == 0 for ids in group if ids[0] % 10] for group in samples]

    assert (found["split"], found["prompts"], found["samples"]) == ("train", 64, 384)
    assert found["unscored_samples"] == 384 - sum(map(len, passes)) > 0
    assert [*found["pass_at_k"]] == ["1", "2", "4", "6"]
    for k in (1, 2, 4, 6):
        chances = [fmean(map(any, combinations(each, k))) for each in passes if len(each) >= k]
        assert found["pass_at_k"][str(k)] == over_prompts(chances)
    assert found["pass_at_k"]["6"]["prompts"] < 64
    assert found["score"] == over_prompts([fmean(each) for each in passes])
    assert found["length"] == over_prompts([fmean(map(len, group)) for group in samples])
    cut = [fmean(ids[-1] not in STOPS | {256} for ids in group) for group in samples]
    assert found["truncation_rate"] == over_prompts(cut) and 0 < fmean(cut) < 1
    differ = [len(set(each)) > 1 for each in passes]
    assert found["groups_with_gradient"] == over_prompts(differ) and 0 < fmean(differ) < 1
    assert {path.name for path in work.folder.iterdir()}.isdisjoint({"results", "logs"})


def test_shaping_and_filtering_decide_which_groups_give_a_gradient(work, evaluate):
    def share(*overrides):
        return evaluate(work, "grpo.max_val_samples=8", *overrides)[0]["groups_with_gradient"]

    ramp = "grpo.reward_shaping={enabled: true, overlong_buffer_length: 8, max_response_length: 8}"
    by_length = "env.python.reward=rewards.py:zero", SOME_STOP, ramp
    assert share(*by_length)["mean"] > 0.5
    assert share(*by_length, "grpo.use_dynamic_sampling=true")["mean"] == 0
    endless = "policy.generation.ignore_eos=true"
    assert share(endless)["mean"] > 0.5
    assert share(endless, "grpo.overlong_filtering=true")["mean"] == 0


def test_fault_train_eval_and_serve_give_a_prompt_the_same_ids(
    new_workspace, models, tmp_path, evaluate
):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    adds_bos = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    tokenizer.post_processor = adds_bos
    tokenizer.save(str(folder / "tokenizer.json"))
    work = new_workspace(folder)
    greedy = "policy.generation.top_k=1"
    work.train("grpo.max_num_steps=1", greedy)
    trained = {
        group["row"]: (group["prompt_ids"], [sample["token_ids"] for sample in group["samples"]])
        for group in work.log("rollouts.jsonl")
    }
    assert evaluate(work, "grpo.max_val_samples=4", greedy)[1] == trained
    rows = [json.loads(line) for line in (work.folder / "rows.jsonl").read_text().splitlines()]
    with serving(folder) as served:
        for row, (prompt, _) in trained.items():
            messages = [{"role": "user", "content": rows[row]["input"]}]
            assert (
                served.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
                == prompt
            )
            assert prompt.count(BOS) == 1


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_nano_moe"])
def test_it_agrees_with_validation_before_and_after_training(
    family, new_workspace, models, evaluate, capsys
):
    work = new_workspace(models(family))
    greedy = VALIDATION, "grpo.max_val_samples=8", "policy.generation.top_k=1"
    both_ends = "grpo.val_at_start=true", "grpo.val_at_end=true"
    run = work.train(
        *greedy, *both_ends, "policy.generation.top_k=null", "policy.generation.val_top_k=1"
    )
    before, after = (row["validation/accuracy"] for row in (run.metrics[0], run.metrics[-1]))
    saved, trained = work.checkpoint_bytes(), f"policy.model_name={run.checkpoint / 'model'}"
    assert before != after

    found = evaluate(work, *greedy, trained)[0]
    assert (found["split"], found["score"]["mean"]) == ("validation", pytest.approx(after))
    assert main(["eval", str(work.recipe), *greedy]) == 0
    out, err = capsys.readouterr()
    assert re.search(rf"^score +{before:.3f} \+/- ", out, re.MULTILINE) and trained in err
    assert out.startswith("8 of 64 validation prompts, 32 samples, 0 unscored.")
    assert work.checkpoint_bytes() == saved


def test_it_plays_an_agents_turns_as_validation_does(work, evaluate):
    (work.folder / "games.py").write_text(GAMES)
    settings = (
        *("data.default.env_name=agent", "env.agent.environment=games.py:Echo", VALIDATION),
        *("grpo.max_rollout_turns=3", "grpo.max_val_samples=4"),
    )
    at_start = "grpo={val_at_start: true, val_num_generations_per_prompt: 4, max_num_steps: 1}"
    validated = work.train(*settings, at_start).metrics[0]
    found = evaluate(work, *settings)[0]
    assert found["score"]["mean"] == pytest.approx(validated["validation/accuracy"])
    assert found["length"]["mean"] == validated["validation/avg_length"] > 8


def test_gym_reaches_the_policy_through_its_server(work, evaluate):
    use_gym(work, [gym_row("one"), gym_row("two")])
    found = evaluate(work)[0]
    assert (found["prompts"], found["samples"], found["unscored_samples"]) == (2, 8, 0)
    assert found["length"]["mean"] > 8  # More than one turn.


def test_a_lora_recipe_is_evaluated_as_its_base_model(work, evaluate):
    few = "grpo.max_val_samples=4"
    assert evaluate(work, few, "policy.dtensor_cfg.lora_cfg.enabled=true") == evaluate(work, few)


def test_one_row_is_enough_and_has_no_error_bar(work, evaluate):
    (work.folder / "rows.jsonl").write_text('{"input": "a"}\n')
    score = evaluate(work)[0]["score"]
    assert (score["prompts"], score["standard_error"]) == (1, None)


def test_it_fails_as_training_does_when_too_much_goes_unscored(work, capsys):
    assert main(["eval", str(work.recipe), "env.python.reward=rewards.py:nothing"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "52 of 256 samples went unscored" in err


APART = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 2}}"


@pytest.mark.parametrize(("ranks", "placement"), [(2, []), (4, [APART])])
def test_ranks_that_share_the_experts_find_what_one_does(
    ranks, placement, new_workspace, models, pool, monkeypatch
):
    monkeypatch.setattr(Reporter, "_describe_sample", with_logprobs(Reporter._describe_sample))
    work = new_workspace(models("qwen3_moe"))
    few, shared = "grpo.max_val_samples=6", "policy.generation.expert_parallel_size=2"
    env = {rank: {"EVALUATE": 1} for rank in range(ranks)}
    first, *others = pool.train(work, ranks, few, shared, *placement, env=env)
    alone = samestep.evaluate(work.recipe, [few])
    assert first == alone and others == [alone | {"groups": []}] * (ranks - 1)


def test_a_signal_stops_it_while_it_waits_for_a_reward(work, launch):
    job = launch(
        [BIN / "samestep", "eval", work.recipe, "env.python.reward=rewards.py:stuck"], work
    )
    job.until((work.folder / "called").exists)
    job.process.send_signal(signal.SIGTERM)
    job.process.wait(120)
    assert job.process.returncode == 128 + signal.SIGTERM


def test_training_warns_of_equal_rewards_at_the_first_such_step_and_the_tenth(work, capsys):
    work.train("env.python.reward=rewards.py:zero", "grpo.max_num_steps=12")
    warnings = re.findall(
        r"No group of step (\d+) .*Every reward was 0\..*max_new_tokens", capsys.readouterr().err
    )
    assert warnings == ["1", "10"]


def test_training_does_not_warn_while_some_group_differs(work, capsys):
    work.train("env.python.reward=rewards.py:first_is_low", "grpo.max_num_steps=1")
    rewards = [
        {sample["reward"] for sample in group["samples"]} for group in work.log("rollouts.jsonl")
    ]
    assert {len(each) for each in rewards} == {1, 2}
    assert "No group" not in capsys.readouterr().err
