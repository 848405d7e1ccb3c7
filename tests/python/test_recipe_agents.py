"""The keys of agents, the puzzle, NeMo Gym and the server."""

import re

import pytest
import test_recipe
from test_recipe import NEMO, VALIDATED, G, assert_loads_again, needs_nemo

from samestep._errors import InputError
from samestep._recipe import load
from samestep._text.replies.calls import TOOL_FORMATS

TOOLS = "data.default.env_name=agent env.agent.tools=t.py:add"
AGENT = f"{TOOLS} env.agent.reward=r.py:score"
GAME = "data.default.env_name=agent env.agent.environment=g.py:Game"
PUZZLE = "~data.train.data_path data.train.dataset_name=sliding_puzzle"
BOARD = "env.sliding_puzzle_game.cfg.game_config"
GYM = "env.should_use_nemo_gym=true"
SERVER = f"{G}.http_server"
CHAT = f"{G}.vllm_cfg.http_server_serving_chat_kwargs"
PARSERS = f"{G}.backend=megatron {G}.mcore_generation_config.parsers"

recipe = test_recipe.recipe  # The fixture.


def env_names(loaded):
    return [dataset["env_name"] for dataset in loaded.data["train"] + loaded.data["validation"]]


def test_an_agent_gets_its_tools_and_the_way_to_parse_calls(recipe, tmp_path):
    loaded = recipe(f"{AGENT} env.agent.max_unscored_fraction=0.5 {CHAT}.tool_parser=qwen3_coder")
    assert loaded.env["agent"] == {
        **dict.fromkeys(["environment", "reward_weights", "stop_strings", "concurrency"]),
        **{"tools": ["t.py:add"], "reward": "r.py:score", "options": {}, "num_workers": 8},
        **{"timeout_s": 60, "max_unscored_fraction": 0.5},
        **{"tool_format": "qwen3_coder", "reasoning": False},
    }
    assert loaded.engine["data"]["max_unscored_fraction"] == 0.5
    assert (loaded.env["nemo_gym"], loaded.server["enabled"], loaded.ignored) == (None, False, {})
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "turns"),
    [
        (GAME, 10),
        (f"{GAME} grpo.max_rollout_turns=3", 3),
        (f"{PUZZLE} env.sliding_puzzle_game.cfg.max_moves=7", 7),
        ("grpo.max_rollout_turns=3", 1),
    ],
)
def test_the_limit_on_turns(recipe, overrides, turns):
    loaded = recipe(overrides)
    assert loaded.engine["grpo"]["max_rollout_turns"] == turns
    assert loaded.identity.get("grpo.max_rollout_turns", 1) == turns


def test_an_agent_with_one_turn_gets_a_notice(recipe):
    (notice,) = recipe(f"{AGENT} grpo.max_rollout_turns=1").notices
    assert "grpo.max_rollout_turns is 1" in notice


def test_a_given_reward_leaves_agents_their_datasets(recipe, tmp_path):
    loaded = recipe(f"{TOOLS} {VALIDATED} data.validation.env_name=math", keywords={"reward": len})
    assert env_names(loaded) == ["agent", "python"]
    assert_loads_again(loaded, tmp_path, keywords={"reward": len})
    for overrides in (PUZZLE, GYM):
        with pytest.raises(InputError, match=r"call samestep\.train without reward"):
            recipe(overrides, keywords={"reward": len})


def test_a_puzzle_dataset_needs_only_its_name(recipe, tmp_path):
    loaded = recipe(f"{PUZZLE} {BOARD}.size=2 data.validation.env_name=sliding_puzzle_game")
    assert env_names(loaded) == ["sliding_puzzle_game"] * 2
    assert [loaded.data[split][0]["rows"] for split in ("train", "validation")] == [10_000, 256]
    assert loaded.env["sliding_puzzle_game"] == {
        **{"size": 2, "shuffle_moves": 10, "max_moves": 30},
        **{"timeout_s": 60, "max_unscored_fraction": 0.2},
    }
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize("data", ["", "~data"])
def test_a_configured_puzzle_replaces_datasets_that_have_one_turn(recipe, tmp_path, data):
    puzzle = f"{BOARD}.size=2 grpo.max_rollout_turns=5"
    loaded = recipe(f"{data} {puzzle}")
    named = recipe(f"{PUZZLE} {puzzle} data.validation.dataset_name=sliding_puzzle")
    assert (loaded.data, loaded.identity) == (named.data, named.identity)
    assert "plays generated puzzles" in loaded.notices[0]
    assert list(loaded.ignored) == ([] if data else ["data.train.data_path"])
    assert_loads_again(loaded, tmp_path)
    assert env_names(recipe(f"{GAME} {puzzle}")) == ["agent"]


def test_gym_takes_every_dataset_and_its_own_configuration(recipe, tmp_path):
    loaded = recipe(
        f"{GYM} {VALIDATED} data.train.env_name=math "
        "checkpointing.metric_name=val:total_reward/mean "
        "env.nemo_gym={config_paths:[a.yaml],judge:{url:x,more:{}},venv:gym,timeout_s:5} "
        "reward_penalties={penalize_unwanted_tokens:true,token_ids:{unwanted:[2]}} "
        "grpo.invalid_tool_call_advantage=-5 grpo.max_val_samples=3"
    )
    penalties = loaded.env["nemo_gym"].pop("reward_penalties")
    assert loaded.env["nemo_gym"] == {
        "config": {"config_paths": ["a.yaml"], "judge": {"url": "x", "more": {}}},
        **{"url": None, "venv": "gym", "timeout_s": 5},
        **{"max_unscored_fraction": 0.2, "mask_flagged": True},
        **{"num_samples_in_parallel": None, "most_open": 256, "is_trajectory_collection": None},
        "effort_levels": {"low_weight": 0, "low_penalty": 1, "low_ub": 64000, "low_string": ""},
    }
    assert {name: value for name, value in penalties.items() if value} == {
        "penalize_unwanted_tokens": True,
        "token_ids": {"unwanted": [2], "think_open": None, "think_close": None},
    }
    assert env_names(loaded) == ["nemo_gym"] * 2
    assert set(loaded.ignored) == {"data.train.env_name", "grpo.max_val_samples"}
    assert loaded.server["enabled"]
    grpo = loaded.engine["grpo"]
    assert (grpo["invalid_tool_call_advantage"], grpo["max_val_samples"]) == (-5, None)
    assert loaded.engine["checkpointing"]["metric_name"] == "validation/total_reward/mean"
    loaded.env["nemo_gym"]["reward_penalties"] = penalties
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "most_open"),
    [
        ("", 4096),
        ("env.nemo_gym.num_samples_in_parallel=3", 3),
        ("env.nemo_gym={num_samples_in_parallel:5000,timeout_s:5}", 5000),
    ],
)
def test_gym_opens_as_many_episodes_as_the_recipe_or_else_the_server_allows(
    recipe, overrides, most_open
):
    assert recipe(f"{GYM} {overrides}").env["nemo_gym"]["most_open"] == most_open


@pytest.mark.parametrize("key", ["env_name=nemo_gym", "dataset_name=NemoGymDataset"])
def test_one_dataset_may_go_to_gym_alone(recipe, key):
    assert env_names(recipe(f"{VALIDATED} data.validation.{key}")) == ["math", "nemo_gym"]


@pytest.mark.parametrize(
    ("overrides", "parsing"),
    [
        ("", (None, False)),
        (f"{CHAT}={{tool_parser:nemotron_json,reasoning_parser:nano_v3}}", ("nemotron_json", True)),
        (f"{PARSERS}=[deepseek-r1-reasoning,qwen3-coder-tool]", ("qwen3_coder", True)),
        (f"{CHAT}.tool_parser=jamba {SERVER}.tool_format=qwen3_coder", ("qwen3_coder", False)),
        (f"{PARSERS}=[deepseek-r1-reasoning] {SERVER}.reasoning=false", (None, False)),
    ],
)
def test_the_server_reads_either_backends_parsers(recipe, overrides, parsing):
    assert recipe(f"{SERVER}.enabled=true {overrides}").server == {
        **{"enabled": True, "host": "127.0.0.1", "port": 0, "api_key_env": None, "max_queue": 4096},
        **dict(zip(["tool_format", "reasoning"], parsing, strict=True)),
    }


@pytest.mark.parametrize(
    "overrides",
    [
        f"{G}.vllm_cfg.expose_http_server=true {CHAT}={{tool_parser:jamba,tool_parsers:2}}",
        f"{PARSERS}=[jamba-tool] {G}.mcore_generation_config.expose_http_server=true",
        "env.agent={tool:3,timeout_s:never} env.agents.x=1 env.sliding_puzzle.x=1",
        "env.agent=simple env.nemo_gym.url=3 env.should_mask_flagged_samples=maybe",
        f"{BOARD}.size=1 grpo.max_rollout_turns=1",
        "reward_penalties={token_ids:3,penalize_empty_final_answer:false}",
        f"{SERVER}.port=80 data.train.rows=5",
    ],
)
def test_keys_of_unused_features_change_nothing(recipe, overrides):
    loaded, plain = recipe(overrides), recipe()
    for part in ("identity", "engine", "data", "env", "server"):
        assert getattr(loaded, part) == getattr(plain, part), part
    for override in set(overrides.split()) - {f"{G}.backend=megatron"}:
        assert any(key.startswith(override.partition("=")[0]) for key in loaded.ignored), override


def test_the_switches_can_be_referred_to_while_unset(recipe):
    overrides = "grpo.seed=${grpo.max_rollout_turns} data.shuffle=${env.should_use_nemo_gym}"
    engine = recipe(overrides).engine
    assert (engine["grpo"]["seed"], engine["data"]["shuffle"]) == (1, False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.default.env_name=agent", "env.agent: needs an environment"),
        ("data.default.env_name=agent env.agent=simple", "env.agent: must be a map"),
        ("data.default.env_name=agent env.agent.tool=t.py:f", "did you mean env.agent.tools?"),
        (TOOLS, "env.agent.reward: is required"),
        (f"{AGENT} env.agent.reward_weights=[1,2]", "one weight for each function in env.agent"),
        (f"{GAME} env.agent.reward_weights=[1]", "one weight for each function in env.agent"),
        (f"{GAME} grpo.max_rollout_turns=0", "grpo.max_rollout_turns: must be"),
        (f"{PUZZLE} {BOARD}.size=1", "size: must be at least 2"),
        (f"{GYM} {G}.top_k=5", "generation.top_k: NeMo Gym"),
        (f"{GYM} {VALIDATED} {G}.val_top_k=5", "val_top_k: NeMo Gym"),
        (f"{GYM} env.nemo_gym.timeout=5", "did you mean env.nemo_gym.timeout_s?"),
        (f"{GYM} env.nemo_gym.url=11000", "env.nemo_gym.url: must be an address"),
        (f"{GYM} reward_penalties.penalize_unwanted_tokens=true", "token_ids.unwanted"),
        (f"{GYM} ~data.train.data_path data.train.dataset_name=GSM8K", "needs a data_path, to"),
        (
            f"{GYM} {CHAT}.tool_parser=jamba",
            f"{' or '.join(TOOL_FORMATS)} or null, not 'jamba'",
        ),
        (f"{GYM} {PARSERS}=[jamba-tool]", "'jamba-tool' is unknown; the parsers are hermes-"),
        (f"{GYM} {PARSERS}=[hermes-tool,qwen3-coder-tool]", "more than one tool parser"),
        (f"{GYM} {SERVER}.port=65536", "port: must be a whole number from 0 to 65535"),
        ("policy.tensor_parallel_size=true", "tensor_parallel_size: must be a whole number"),
    ],
)
def test_what_cannot_work_is_refused(recipe, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        recipe(overrides)


def test_a_resumed_run_may_move_its_servers_and_no_checkpoint_holds_a_key(recipe):
    moved = recipe(
        f"{GYM} {SERVER}={{port:9,api_key_env:KEY,tool_format:qwen3_coder}} env.nemo_gym={{"
        "url:'http://127.0.0.1:1',timeout_s:1,port_range_low:1,judge:{openai_api_key:secret}}"
    )
    assert moved.identity == recipe(f"{GYM} env.nemo_gym.venv=gym").identity
    assert recipe(f"{GAME} env.agent.timeout_s=1").identity == recipe(GAME).identity


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (GYM, "env.nemo_gym.agent.max_steps=2"),
        (GYM, "reward_penalties.penalize_empty_final_answer=true"),
        (GAME, "env.agent.options={level:2}"),
        (PUZZLE, "data.train.rows=5"),
        (PUZZLE, f"{BOARD}.size=4"),
    ],
)
def test_identity_names_a_change_to_the_episodes(recipe, base, change):
    key = change.partition("=")[0]
    assert recipe(f"{base} {change}").identity[key] != recipe(base).identity.get(key)


@needs_nemo
def test_nemos_puzzle_recipe_plays_puzzles():
    loaded = load(NEMO / "examples/configs/grpo_sliding_puzzle.yaml")
    assert env_names(loaded) == ["sliding_puzzle_game"] * 2
    assert loaded.data["train"][0]["prompt_file"] is None
    assert loaded.env["sliding_puzzle_game"]["size"] == 5
    assert loaded.engine["grpo"]["max_rollout_turns"] == 50


@needs_nemo
@pytest.mark.parametrize(
    ("name", "tool_format", "reasoning"),
    [
        ("nanov3", "qwen3_coder", True),
        ("qwen3_30ba3b_instruct", "hermes", False),
        ("workplace_assistant_nemotron_nano_v2_9b", "nemotron_json", False),
    ],
)
def test_nemos_gym_recipes_load_unchanged(name, tool_format, reasoning):
    loaded = load(NEMO / f"examples/nemo_gym/grpo_{name}.yaml")
    assert env_names(loaded) == ["nemo_gym"] * 2
    assert (loaded.server["tool_format"], loaded.server["reasoning"]) == (tool_format, reasoning)
    assert "vllm_model_for_training" in loaded.env["nemo_gym"]["config"]["config_paths"][0]
