"""NeMo RL's own recipes: each resolves as it is, and trains once it is scaled down."""

import json
import re
from collections import namedtuple
from contextlib import ExitStack

import pytest
from forked_jobs import ForkedJob
from gym_stand_in import install
from hosts import lone_host
from launches import command
from planes import require_mooncake
from test_gym_training import row
from test_recipe import NEMO, assert_loads_again, needs_nemo
from tiny_models import write_model
from tiny_tokenizer import EOS
from tokenizers import Tokenizer
from workspace import series

from samestep._recipe import load

pytestmark = needs_nemo

RECIPES = {path.stem: path for path in sorted(NEMO.rglob("*.yaml"))}
STEPS = 2
Deployment = namedtuple("Deployment", "samplers lag in_flight format store")
DEPLOYED = {  # The other recipes have none of these.
    "single_controller": (1, 1, True, None, "simple"),
    "tq_mooncake": (0, 0, False, None, "mooncake_cpu"),
    "noncolocated": (8, 0, False, None, None),
    "async-gym": (8, 1, True, None, None),
    "async-1off": (16, 1, True, None, None),
    "mxfp8-rollout": (0, 0, False, "mxfp8", None),
}
FAMILIES = {
    "llama3": "llama",
    "nanov3": "nemotron_nano_moe",
    "super": "nemotron_super_moe_stacked",
    "nano_v2": "nemotron_dense",
    "qwen3": "qwen3_moe",
}
ALLOWED = {
    "model": r"policy\.(model_name|tokenizer\.name)",
    "data": r"data\..+",
    "environment": r"env\..+",
    "length": r"policy\.(max_total_sequence_length|generation\.max_new_tokens)",
    "batch": r"grpo\.num_(prompts_per_step|generations_per_prompt)|policy\.train_global_batch_size",
    "steps": r"grpo\.max_num_steps",
    "parallel size": r"policy\.\S+_parallel_size",
    "loggers": r"logger\..+|checkpointing\.checkpoint_dir",  # Where the run writes.
    "cluster": r"(cluster|policy\.generation\.colocated\.resources)\.(gpus_per_node|num_nodes)",
}
MOVES = [f"<action>{move}</action>" for move in ("up", "down", "left", "right")]


def by_name(table, name, default):
    return next((value for part, value in table.items() if part in name), default)


def deployment(loaded):
    asynchrony = loaded.engine["grpo"]["async_grpo"]
    return Deployment(
        loaded.engine["parallel"]["sampler_ranks"],
        asynchrony["max_trajectory_age_steps"],
        asynchrony["in_flight_weight_updates"],
        loaded.engine["policy"]["generation"]["quantisation"]["format"],
        loaded.data_plane and loaded.data_plane["backend"],
    )


@pytest.mark.parametrize("name", RECIPES)
def test_resolves_unchanged(name, tmp_path):
    loaded = load(RECIPES[name])
    assert deployment(loaded) == by_name(DEPLOYED, name, (0, 0, False, None, None))
    assert_loads_again(loaded, tmp_path)


def flatten(tree, section=""):
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{section}{name}.")
        else:
            yield f"{section}{name}", value


def fewer_ranks(full):
    """Up to four, with each tensor and expert size 2 that was more, and a pipeline if it fits."""
    cluster, sampling = full.cluster, full.engine["parallel"]["sampler_ranks"]
    sizes = {
        key: 1 if "context" in key or ("pipeline" in key and sampling) else 2
        for key, size in flatten(full.resolved)
        if key.endswith("_parallel_size") and key not in full.ignored and (size or 1) > 1
    }
    stages = sizes.get("policy.megatron_cfg.pipeline_model_parallel_size", 1)
    training = min(cluster["num_nodes"] * cluster["gpus_per_node"] - sampling, 2 * stages)
    sampling = min(sampling, 2)
    if "reshard" in full.name:  # Or the two layouts would become one.
        sizes["policy.megatron_cfg.tensor_model_parallel_size"] = 1
    if sampling:
        resources = "policy.generation.colocated.resources"
        sizes |= {f"{resources}.gpus_per_node": sampling, f"{resources}.num_nodes": 1}
    return sizes | {"cluster.gpus_per_node": training + sampling, "cluster.num_nodes": 1}


def sums(work, _):
    """A random model solves none, so the reward is another."""
    return {
        "data.train": {"data_path": work.folder / "rows.jsonl", "dataset_name": "ResponseDataset"},
        "data.default.prompt_file": NEMO / "examples/prompts/cot.txt",
        "data.default.env_name": "python",
        "env.python": {"reward": work.folder / "rewards.py:id_sum", "num_workers": 1},
        "policy.generation.max_new_tokens": 8,
    }


def gym(work, family):
    """A quarter of the tokens end a turn, since one recipe leaves out episodes that are cut."""
    work.model = write_model(work.folder / "model", family, eos_token_id=[EOS, *range(64)])
    path = work.folder / "gym.jsonl"
    path.write_text("".join(json.dumps(row(str(i), [None, "done"])) + "\n" for i in range(8)))
    return {
        "data.train.data_path": path,
        "data.validation.data_path": path,
        "env.nemo_gym.venv": install(work.folder / "venv"),
        "env.nemo_gym.agents": "[ann]",
        "env.nemo_gym.record": work.folder / "record",
        "policy.generation.max_new_tokens": 12,
    }


def puzzles(work, family):
    """Each move is one token and one move solves a board, so a random model solves some."""
    tokenizer = Tokenizer.from_file(str(work.model / "tokenizer.json"))
    tokenizer.add_tokens(MOVES)
    work.model = write_model(work.folder / "model", family, vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(work.model / "tokenizer.json"))
    return {
        "env.sliding_puzzle_game.cfg.game_config": {"size": 2, "shuffle_moves": 1},
        "env.sliding_puzzle_game.cfg.max_moves": 2,
        "policy.generation.max_new_tokens": 100,
        "grpo.num_generations_per_prompt": 16,
    }


def scale_down(full, work, family):
    task = {"math": sums, "nemo_gym": gym, "sliding_puzzle_game": puzzles}
    changes = {"grpo.num_prompts_per_step": 4, "grpo.num_generations_per_prompt": 4}
    changes |= task[full.data["train"][0]["env_name"]](work, family) | fewer_ranks(full)
    return changes | {
        "policy.model_name": work.model,
        "policy.tokenizer.name": work.model,
        "policy.max_total_sequence_length": 512,
        "policy.train_global_batch_size": 4 * changes["grpo.num_generations_per_prompt"],
        "grpo.max_num_steps": STEPS,
        "checkpointing.checkpoint_dir": work.checkpoints,
        "logger.log_dir": work.folder / "logs",
    }


def train_beside_mooncake(work, overrides):
    """Its servers listen on every interface, so they get a host that has only loopback."""
    require_mooncake()
    with ExitStack() as stack:
        try:
            host = stack.enter_context(lone_host())
        except OSError as error:
            pytest.skip(str(error))
        job = ForkedJob(command(work, *overrides), work.folder, inside=host.pid)
        stack.callback(job.kill)
        assert job.wait() == 0, job.said
    return work.log()


def train(work, pool, overrides, small):
    ranks = small.cluster["gpus_per_node"]
    if deployment(small).store == "mooncake_cpu":
        return train_beside_mooncake(work, overrides)
    if ranks == 1:
        return work.train(*overrides).metrics
    answers = pool.train(work, ranks, *overrides)
    assert not any(isinstance(answer, str) for answer in answers), answers
    return answers[0]


def steps_without_a_gap(small):
    """A sampler with a lag has the trainer's weights only at first."""
    layouts, deployed = small.engine["parallel"], deployment(small)
    sizes = "tensor", "expert_tensor"
    if deployed.format or any(layouts["trainer"][x] != layouts["sampler"][x] for x in sizes):
        return 0
    return 1 if deployed.lag else STEPS


@pytest.mark.parametrize("name", RECIPES)
def test_trains_when_scaled_down(name, models, new_workspace, pool):
    family = by_name(FAMILIES, name, "qwen2")
    full, work = load(RECIPES[name]), new_workspace(models(family))
    work.recipe = RECIPES[name]
    changes = dict(flatten(scale_down(full, work, family)))
    assert [key for key in changes if not re.fullmatch("|".join(ALLOWED.values()), key)] == []
    overrides = [f"{key}={value}" for key, value in changes.items()]
    small = load(work.recipe, overrides)
    wanted = deployment(full)
    assert deployment(small) == wanted._replace(samplers=min(wanted.samplers, 2))

    metrics = train(work, pool, overrides, small)
    norms, gaps = (series(metrics, f"train/{x}") for x in ("grad_norm", "max_logprob_gap"))
    assert len(norms) == STEPS and min(norms) > 0
    assert series(metrics, "train/unscored_samples") == [0] * STEPS
    assert not any(gaps[: steps_without_a_gap(small)]), gaps
    if wanted.store:
        assert sum(series(metrics, "data_plane/stored_bytes")) > 0
