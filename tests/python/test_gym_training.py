"""Training through the stand-in for Gym, whose agents call Samestep's real server."""

import json
import statistics

import pytest
import yaml
from gym_stand_in import install, read_record
from launches import command
from workspace import series

from samestep import RunError

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content or '' }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TOOL = {"type": "function", "name": "count", "parameters": {"type": "object", "properties": {}}}


def row(question, says=(None, None, "done"), agent="ann", **columns):
    request = {"input": [{"role": "user", "content": question}], "tools": [TOOL]}
    reference = {"type": "responses_api_agents", "name": agent}
    return {"responses_create_params": request, "agent_ref": reference, "says": says, **columns}


def use_gym(work, rows):
    """Each step takes all the rows."""
    (work.folder / "gym.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    recipe = yaml.safe_load(work.recipe.read_text())
    gym = {
        "venv": str(install(work.folder / "venv")),
        "agents": ["ann", "bob"],
        "record": str(work.folder / "record"),
    }
    recipe["env"] = {"should_use_nemo_gym": True, "nemo_gym": gym}
    recipe["data"] = {"train": {"data_path": "gym.jsonl"}}
    recipe["grpo"] |= {"num_prompts_per_step": len(rows), "max_num_steps": 1}
    recipe["policy"] |= {"max_total_sequence_length": 128, "tokenizer": {"chat_template": TEMPLATE}}
    work.recipe.write_text(yaml.safe_dump(recipe))
    return gym


def groups_by_row(work):
    return {group["row"]: group["samples"] for group in work.log("rollouts.jsonl")}


def test_three_turns_with_tools_keep_the_gap_at_zero_and_validate(work, monkeypatch):
    monkeypatch.setenv("KEY", "open sesame")
    gym = use_gym(work, [row("one"), row("two", agent="bob")])
    metrics = work.train(
        "grpo={max_num_steps: 3, val_at_start: true, val_at_end: true}",
        "policy.generation={temperature: 0.8, top_p: 0.9, val_temperature: 0.5}",
        "policy.generation.http_server.api_key_env=KEY",
        "data.validation.data_path=gym.jsonl",
        "checkpointing.metric_name=val:total_reward/mean",
    ).metrics
    assert series(metrics, "train/max_logprob_gap") == [0, 0, 0]
    assert series(metrics, "train/avg_turns_per_sample") == [3, 3, 3]
    assert series(metrics, "train/unscored_samples") == [0, 0, 0]
    assert min(series(metrics, "train/grad_norm")) > 0
    record = read_record(gym)
    rewards = [entry["reward"] for entry in record if "reward" in entry]
    asked = [entry["row"]["responses_create_params"] for entry in record if "row" in entry]
    assert [each["temperature"] for each in asked] == [0.5] * 2 + [0.8] * 24 + [0.5] * 2
    means = [statistics.mean(part) for part in (rewards[:2], rewards[-2:], rewards[2:10])]
    assert series(metrics, "validation/total_reward/mean") == pytest.approx(means[:2])
    assert series(metrics, "train/total_reward/mean")[0] == pytest.approx(means[2])


def test_flags_penalties_and_masks_reach_the_loss(work):
    says = [["<tool_call>"], ["a </think>"], ["<tool_call>", "fine"], [None, " "], ["fine"]]
    rows = [row(str(i), each) for i, each in enumerate(says)]
    use_gym(work, [*rows, row("5", mask_sample=True)])
    work.train(
        "grpo={invalid_tool_call_advantage: -5, malformed_thinking_advantage: -7}",
        "grpo={normalize_rewards: false, use_leave_one_out_baseline: false}",
        "reward_penalties.penalize_empty_final_answer=true",
    )
    groups = groups_by_row(work)
    advantages = {i: [sample["advantage"] for sample in group] for i, group in groups.items()}
    rewards = {i: [sample["reward"] for sample in group] for i, group in groups.items()}
    centred = {i: [r - statistics.mean(each) for r in each] for i, each in rewards.items()}
    assert (advantages[0], advantages[1]) == ([-5] * 4, [-7] * 4)
    # The log has the mean over both turns' tokens, of which only the first turn's are flagged.
    assert all(-5 < got < own for got, own in zip(advantages[2], centred[2], strict=True))
    assert rewards[3] == [0] * 4 and min(rewards[4]) > 0
    assert advantages[4] == pytest.approx(centred[4], abs=1e-5)
    assert [i for i in sorted(groups) if any(sample["masked"] for sample in groups[i])] == [5]


def test_an_episode_that_fills_the_context_is_trained_as_truncated(work):
    use_gym(work, [row("long", [None] * 20)])
    (step,) = work.train().metrics
    assert (step["train/truncation_rate"], step["train/max_logprob_gap"]) == (1, 0)
    assert 1 < step["train/avg_turns_per_sample"] < 20


def test_fault_each_kind_of_failure_costs_only_its_own_episodes(work):
    faults = "errors", "garbles", "rewrites_history", "unknown_id"
    bad = [*(row(fault, fault=fault) for fault in faults), row("dies", agent="bob", fault="dies")]
    use_gym(work, [row("good"), *bad])
    (step,) = work.train("env.nemo_gym.max_unscored_fraction=0.9").metrics
    assert (step["train/unscored_samples"], step["train/max_logprob_gap"]) == (20, 0)
    assert step["train/grad_norm"] > 0
    assert all(sample["reward"] > 0 for sample in groups_by_row(work)[0])


def test_fault_too_many_failures_stop_the_run_and_show_the_first(work):
    use_gym(work, [row("hangs", fault="hangs")])
    with pytest.raises(RunError, match=r"agent ann did not answer in 0\.2 s"):
        work.train("env.nemo_gym.timeout_s=0.2")


def test_gym_does_not_outlive_a_killed_run(work, launch, tmp_path):
    gym = use_gym(work, [row("hangs", fault="hangs")])
    (work.folder / "record").touch()
    job = launch(command(work), work, TMPDIR=tmp_path)
    job.until(lambda: any("row" in entry for entry in read_record(gym)))
    assert {entry["pid"] for entry in read_record(gym) if "pid" in entry} < set(job.pids())
    assert list(tmp_path.glob("gym-*"))
    job.process.kill()
    job.until(lambda: not job.pids())
    assert not list(tmp_path.glob("gym-*"))
