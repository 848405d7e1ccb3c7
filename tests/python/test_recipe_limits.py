"""A limit that a recipe sets wins over a default, and limits that conflict get a notice."""

import json

import pytest
import yaml
from test_recipe import MEGATRON, VALIDATED, assert_loads_again, recipe
from tiny_models import write_model
from workspace import series

from samestep._commands.main import main

__all__ = ["recipe"]

TOTAL = "policy.max_total_sequence_length"
REPLY = "policy.generation.max_new_tokens"
PROMPT = "data.max_input_seq_length"
VLLM = "policy.generation.vllm_cfg"
SHAPING = "grpo.reward_shaping"
AGENT = "data.default.env_name=agent env.agent.environment=game.py:Game"
PUZZLE = "data.train={dataset_name:sliding_puzzle,data_path:null}"
CONTROLLER = "data_plane.enabled=true async_rl.sampler.name=in_order"
COSINE = f"{MEGATRON} policy.megatron_cfg.scheduler.lr_decay_style=cosine"


def with_four_rows(work, context):
    """Its recipe has no total length and no number of epochs."""
    rows = work.folder / "rows.jsonl"
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:4]))
    written = yaml.safe_load(work.recipe.read_text())
    del written["policy"]["max_total_sequence_length"], written["grpo"]["max_num_epochs"]
    model = write_model(work.folder / "model", "llama", max_position_embeddings=context)
    written["policy"]["model_name"] = str(model)
    written["policy"]["generation"]["ignore_eos"] = True
    written["grpo"] |= {"num_prompts_per_step": 2, "num_generations_per_prompt": 2}
    work.recipe.write_text(yaml.safe_dump(written))
    return work


def plan(work, capsys, *overrides):
    assert not main(["plan", str(work.recipe), *overrides, "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_run_takes_the_steps_and_tokens_that_it_was_given_and_can_be_given_more(work):
    with_four_rows(work, context=640)  # Less than a default prompt and this reply together.
    run = work.train(f"{REPLY}=600", "grpo.max_num_steps=3")
    assert series(run.metrics, "train/mean_gen_tokens_per_sample") == [600] * 3

    resolved = (run.log_dir / "recipe.yaml").read_text()
    work.recipe.write_text(resolved)
    more = work.train("grpo.max_num_steps=5")
    assert series(more.metrics, "train/mean_gen_tokens_per_sample") == [600] * 5


def test_a_default_length_fits_a_short_model_and_says_what_that_cuts(work, capsys):
    with_four_rows(work, context=256)
    found = plan(work, capsys)
    assert found["recipe"]["policy"]["max_total_sequence_length"] == 256
    assert not any("max_new_tokens" in notice for notice in found["notices"])
    assert "4 of 4 prompts leave room for" in str(plan(work, capsys, f"{REPLY}=255")["notices"])
    notices = plan(work, capsys, f"{REPLY}=1000")["notices"]
    assert "max_position_embeddings is 256" in str(notices)


def test_epochs_that_end_a_run_before_its_steps_get_a_notice(work, capsys):
    with_four_rows(work, context=640)
    notices = plan(work, capsys, "grpo.max_num_steps=10", "grpo.max_num_epochs=2")["notices"]
    assert "ends the run by step 4" in str(notices)


@pytest.mark.parametrize(
    ("overrides", "total", "prompt", "reply"),
    [
        (f"{REPLY}=1000", 1512, 512, 1000),
        (f"{REPLY}=64", 576, 512, 64),
        (f"{REPLY}=1000 {PROMPT}=2000", 3000, 2000, 1000),
        (f"{REPLY}=1000 {PROMPT}=null", 1512, 512, 1000),
        (f"{PROMPT}=2000", 2512, 2000, 512),
        (f"{VLLM}.max_model_len=4096", 4096, 4096, 4096),
        (f"{REPLY}=1000 {VLLM}.max_model_len=${{{TOTAL}}}", 1512, 512, 1000),
        (
            "policy.generation={backend:sglang,sglang_cfg:{context_length:900}}",
            *(900, 900, 900),
        ),
        ("policy.generation={backend:trtllm,trtllm_cfg:{max_model_len:90}}", 90, 90, 90),
        ("policy.generation={backend:dynamo,vllm_cfg:{max_model_len:900}}", 900, 900, 900),
        (f"{SHAPING}.enabled=true {SHAPING}.max_response_length=2000", 2512, 512, 2000),
        (f"{AGENT} grpo.max_rollout_turns=3 {REPLY}=100", 512 + 300 + 1024, 512, 100),
        (f"{AGENT} grpo.max_rollout_turns=3", 6 * 512, 512, 512),
    ],
)
def test_no_default_cuts_a_length_that_is_set(recipe, tmp_path, overrides, total, prompt, reply):
    loaded = recipe(overrides)
    policy = loaded.engine["policy"]
    assert policy["max_total_sequence_length"] == total
    assert loaded.data["max_input_seq_length"] == prompt
    assert policy["generation"]["max_new_tokens"] == reply
    assert total <= policy["train_mb_tokens"] < 2048 + total
    assert loaded.notices == []
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "key", "least"),
    [
        ("grpo.max_num_steps=10", "grpo.max_num_epochs", 10**9),
        ("grpo.max_num_epochs=10", "grpo.max_num_steps", 10**9),
        (
            "policy.generation.max_batch_sequences=5000",
            "policy.generation.max_batch_tokens",
            5000,
        ),
        (
            f"{CONTROLLER} async_rl.max_inflight_prompts=500",
            "grpo.async_grpo.max_buffered_rollouts",
            500,
        ),
        (
            f"{VALIDATED} data.validation.env_name=python env.python.reward=r.py:f "
            "env.python.max_unscored_fraction=0.5",
            "data.max_unscored_fraction",
            0.5,
        ),
    ],
)
def test_no_default_cuts_another_limit(recipe, tmp_path, overrides, key, least):
    loaded = recipe(overrides)
    value = loaded.engine
    for name in key.split("."):
        value = value[name]
    assert value >= least
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    "overrides", ["data.train.split_validation_size=500", f"{VALIDATED} data.validation.repeat=16"]
)
def test_validation_rows_that_are_counted_out_are_all_used(recipe, tmp_path, overrides):
    assert recipe(overrides).engine["grpo"]["max_val_samples"] is None
    assert_loads_again(recipe(overrides), tmp_path)


def test_puzzles_have_the_moves_and_the_rows_that_are_asked_for(recipe, tmp_path):
    validated = "data.validation.dataset_name=sliding_puzzle grpo.max_val_samples=500"
    loaded = recipe(f"{PUZZLE} {validated} grpo.max_rollout_turns=50")
    assert loaded.env["sliding_puzzle_game"]["max_moves"] == 50
    assert loaded.data["validation"][0]["rows"] == 500
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(("reply", "buffer"), [(1000, 128), (64, 16)])
def test_reward_shaping_ends_where_replies_do(recipe, tmp_path, reply, buffer):
    loaded = recipe(f"{SHAPING}.enabled=true {REPLY}={reply}")
    shaping = loaded.engine["grpo"]["reward_shaping"]
    assert (shaping["max_response_length"], shaping["overlong_buffer_length"]) == (reply, buffer)
    assert_loads_again(loaded, tmp_path)


def test_megatrons_decay_spans_the_run_and_more_steps_are_no_change(recipe, tmp_path):
    short, long = (recipe(f"{COSINE} grpo.max_num_steps={steps}") for steps in (5, 5000))
    decay = long.engine["policy"]["lr_schedule"][-1]
    assert decay["start"] + decay["steps"] == 5000
    assert short.identity == long.identity
    assert_loads_again(short, tmp_path)
    brief = recipe(f"{COSINE} policy.megatron_cfg.scheduler.lr_decay_iters=10")
    assert [phase["steps"] for phase in brief.engine["policy"]["lr_schedule"]] == [1, 9]


@pytest.mark.parametrize(
    ("overrides", "notice"),
    [
        (f"{TOTAL}=600 {REPLY}=1000", f"{REPLY} is 1,000, but {TOTAL} ends every sample at 600"),
        (f"{TOTAL}=600 {PROMPT}=700", f"{PROMPT} is 700, but {TOTAL}"),
        (f"{TOTAL}=600 {VLLM}.max_model_len=500", f"{TOTAL} is 600, but {VLLM}.max_model_len"),
        (
            f"{REPLY}=100 {SHAPING}={{enabled:true,max_response_length:900}}",
            "penalises nothing: it starts after 772 tokens",
        ),
        ("data.train.split_validation_size=500 grpo.max_val_samples=300", "asks for 500"),
        (
            f"{CONTROLLER} async_rl={{max_inflight_prompts:99,max_buffered_rollouts:64}}",
            "holds only 64",
        ),
        ("grpo.max_num_steps=11", "reaches only 1.4e-06 of 5e-06"),
    ],
)
def test_limits_that_conflict_get_a_notice(recipe, tmp_path, overrides, notice):
    loaded = recipe(overrides)
    (said,) = loaded.notices
    assert notice in said
    assert_loads_again(loaded, tmp_path)
