"""Every row of the gate matrix at tiny size, and its recipes at the other sizes."""

import copy
import functools
import json

import pytest
from gates import runner
from gates.comparisons import compare
from gates.results import Result
from gates.rows import RECIPES, ROWS, Trial, select
from gym_stand_in import install
from planes import require_mooncake
from workspace import series

import samestep
from samestep import _recipe
from samestep._logs.gates import judge

MOONCAKE = "long_horizon_mooncake"
GYM_AGENT = "example_single_tool_call_simple_agent"
EVERY_VERSION = "checkpointing.save_period=1", "checkpointing.keep_top_k=null"


def on_stand_in(folder):
    venv = install(folder / "gym")
    stand_in = f"env.nemo_gym={{venv: '{venv}', agents: [{GYM_AGENT}], record: '{venv}/record'}}"
    # Episodes take longer, and their rewards differ more often, so a few give a gradient.
    return stand_in, "grpo.num_generations_per_prompt=4"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("matrix")


@pytest.fixture(scope="module")
def tiny(root, pool):
    """Trains a row once, in the shared ranks. Gives its trial, its result and its metrics."""
    with_gym = *on_stand_in(root), *EVERY_VERSION
    extras = {name: with_gym for name in ROWS if "gym" in name}
    extras["multiturn"] = ["grpo.num_generations_per_prompt=8"]

    @functools.cache
    def train(name):
        trial = Trial(ROWS[name], "tiny", root, extras.get(name, ()))
        runner.write_model(trial.generated_model, trial.row.family)
        ranks = trial.load().cluster["gpus_per_node"]
        metrics = pool.train(trial.row, ranks, *trial.overrides)[0]
        assert isinstance(metrics, list), metrics
        result = Result()
        result.collect(trial)
        return trial, result, metrics

    return train


def failures(trial, metrics):
    verdicts = judge(trial.load().gates, metrics)
    return {name: verdict.detail for name, verdict in verdicts.items() if not verdict.passed}


@pytest.mark.parametrize("name", [name for name in ROWS if name != MOONCAKE])
def test_a_row_passes_and_would_not_without_its_last_step(tiny, name):
    trial, result, metrics = tiny(name)
    assert failures(trial, metrics) == {}
    assert min(series(metrics, "train/grad_norm")) > 0
    assert "last_step" in failures(trial, metrics[:-1])
    if trial.row.baseline:
        assert compare(trial.row, result, tiny(trial.row.baseline)[1]) == []


def test_the_mooncake_row_passes_with_the_same_weights(tiny, root):
    require_mooncake()
    result = runner.run(Trial(ROWS[MOONCAKE], "tiny", root))
    if "cannot make a network namespace" in (result.error or ""):
        pytest.skip(result.error)
    assert result.passed, result
    assert min(result.metrics["train/grad_norm"].values()) > 0
    assert min(result.metrics["data_plane/stored_bytes"].values()) > 0
    assert compare(ROWS[MOONCAKE], result, tiny("long_horizon")[1]) == []


@pytest.mark.parametrize("name", [name for name in ROWS if name.endswith("async_gym")])
def test_each_async_sample_has_the_bits_of_its_own_version(tiny, name):
    trial, _, _ = tiny(name)
    saved = (trial.folder / f"checkpoints/step_{step}/model" for step in (1, 2))
    versions = [samestep.Model(folder) for folder in (trial.generated_model, *saved)]
    groups = (trial.folder / "logs/exp_001/rollouts.jsonl").read_text().splitlines()
    assert len(groups) == 12
    errors = [0, 0]  # From each sample's own version, and from the next.
    for group in map(json.loads, groups):
        for sample in group["samples"]:
            version = sample["weight_version"]
            assert group["step"] - 1 - version in (0, 1)
            assert len(sample["turns"]) == 2
            errors[0] += distance_from(versions[version], group, sample)
            if "reshard" in name:
                errors[1] += distance_from(versions[(version + 1) % 3], group, sample)
    # A resharded run adds two segments of each sum, and so rounds otherwise than a lone Model.
    assert errors[0] <= errors[1] / 100


def distance_from(model, group, sample):
    [scores] = model.logprobs([group["prompt_ids"] + sample["token_ids"]])
    scores = scores[len(group["prompt_ids"]) - 1 :]
    own = [score for begin, end in sample["turns"] for score in scores[begin:end]]
    return sum(abs(ours - theirs) for ours, theirs in zip(own, sample["logprobs"], strict=True))


REGRESSIONS = {
    "train/loss of step 1": ("train/loss", "1", 1e-9),
    "mean train/reward": ("train/reward", "3", -0.02),
    "train/gen_kl_error is off": ("train/gen_kl_error", "2", 1e-9),
    "train/js_divergence_error is off": ("train/js_divergence_error", "2", 1e-9),
    "train/probs_ratio is off": ("train/probs_ratio", "2", -1e-6),
    "logprob_error is off": ("train/num_masked_seqs_by_logprob_error", "3", 1),
}


@pytest.mark.parametrize("complaint", REGRESSIONS)
def test_a_comparison_sees_each_regression(tiny, complaint):
    name, step, change = REGRESSIONS[complaint]
    worse = copy.deepcopy(tiny("moe_hybridep")[1])
    worse.metrics[name][step] += change
    [fault] = compare(ROWS["moe_hybridep"], worse, tiny("moe_alltoall")[1])
    assert complaint in fault


def test_a_comparison_tells_runs_apart_and_needs_its_baseline(tiny):
    one, other = tiny("colocated")[1], tiny("topp_topk")[1]
    assert "final weights" in compare(ROWS[MOONCAKE], one, other)[0]
    assert "samples of step 1" in compare(ROWS["moe_hybridep"], one, other)[0]
    assert "did not finish" in compare(ROWS[MOONCAKE], one, Result())[0]


def names(*words):
    return [row.name for row in select(words)]


def test_lanes_and_names_choose_rows_and_bring_their_baselines():
    assert names() == [*ROWS] and {*ROWS} == {path.stem for path in RECIPES.glob("*.yaml")}
    async_gym = "non_colocated_async_gym", "colocated_reshard_async_gym"
    assert names("fast") == ["topp_topk", *async_gym, "gym_single_controller"]
    quick = ["nano_async_gym_quick", "nano_reshard_async_gym_quick"]
    assert names("quick", "multiturn") == ["multiturn", *quick]
    lower_rows = names()[names().index("single_controller_sync") :]
    assert names("nightly") == [name for name in lower_rows if name not in quick]
    assert names("moe_hybridep_1024") == ["moe_alltoall", "moe_alltoall_1024", "moe_hybridep_1024"]


# By the start of a row's name: the model, and NeMo RL's seconds a step on H100 and GB200.
FULL = {
    "long_horizon": ("Llama-3.2-1B", 12, 20),
    "single_controller_sync": ("Qwen2.5-Math-1.5B", 18, 30),
    "nano_mxfp8": ("Nemotron-3-Nano", None, 48),
    "nano": ("Nemotron-3-Nano", 1000, 1500),
    "moe": ("Qwen3-30B-A3B", None, None),
}


@pytest.mark.parametrize("path", sorted(RECIPES.glob("full/*.yaml")), ids=lambda path: path.stem)
def test_a_full_recipe_loads_with_its_rows_gates_and_steps(path, tmp_path):
    name, cluster = path.stem.split("-")
    model, *limits = next(facts for start, facts in FULL.items() if name.startswith(start))
    limit, per_node = (limits[0], 8) if cluster == "h100" else (limits[1], 4)
    full, real = _recipe.load(path), Trial(ROWS[name], "real", tmp_path).load()
    assert model in full.model_name and full.cluster["gpus_per_node"] == per_node
    expected = dict(real.gates)
    if limit:
        expected["step_time"] = f'median(data["timing/train/total_step_time"]) < {limit}'
    assert full.gates == expected
    assert all(full.locate(each["prompt_file"] or ".") for each in full.data["train"])
