"""Recipes for SFT, DPO and distillation, NeMo RL's among them."""

import pytest
from test_recipe import NEMO, assert_loads_again, recipe

from samestep import InputError
from samestep._recipe import load

__all__ = ["recipe"]

RECIPES = sorted(
    path
    for path in (NEMO.parent / "nemo-objectives").rglob("*.yaml")
    if path.name.startswith(("sft", "dpo", "distillation"))
)
TEACHER = "distillation.seed=1 teacher.model_name=large"


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_nemos_recipes_resolve(path, tmp_path):
    loaded = load(path, ["cluster.gpus_per_node=8"])
    assert path.name.startswith(loaded.objective)
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize("overrides", ["sft.max_num_steps=7", "dpo.max_num_epochs=2", TEACHER])
def test_a_resolved_recipe_has_only_its_own_section(recipe, tmp_path, overrides):
    loaded = recipe(f"{overrides} data.train.split_validation_size=0.1")
    assert loaded.resolved.keys() & {"grpo", "sft", "dpo", "distillation"} == {loaded.objective}
    assert not loaded.ignored and not loaded.env_names
    assert loaded.engine["checkpointing"]["metric_name"].endswith("loss")
    assert not loaded.engine["checkpointing"]["higher_is_better"]
    assert_loads_again(loaded, tmp_path)


def test_the_keys_of_other_objectives_are_listed_as_ignored(recipe):
    others = "policy.generation.temperature=0.5 loss_fn.ratio_clip_min=0.1 teacher.model_name=x"
    loaded = recipe(f"sft.seed=1 {others}")
    assert [*loaded.ignored] == [each.partition("=")[0] for each in others.split()]
    assert loaded.engine["policy"]["generation"]["temperature"] == 1
    assert [*recipe("data.add_eos=false loss_fn.kl_type=forward").ignored] == [
        "data.add_eos",
        "loss_fn.kl_type",
    ]


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ("distillation.seed=1", "teacher.model_name: is required"),
        ("grpo.adv_estimator.name=opd", "teacher.model_name: is required"),
        (
            f"{TEACHER} teacher.tensor_parallel_size=2",
            "teacher.tensor_parallel_size: 2 must divide",
        ),
        (f"{TEACHER} teacher.precision=float32", "must equal policy.precision"),
        ("data.train.env_name=none", "nothing would score it"),
        ("sft.seed=1 policy.lr_schedule=cosine", "set sft.max_num_steps"),
        ("sft.seed=1 data.train.dataset_name=HelpSteer3", "the dataset HelpSteer3"),
        ("grpo.adv_estimator.name=gdpo grpo.reward_scaling.enabled=true", "own scores"),
    ],
)
def test_refusals(recipe, overrides, problem):
    with pytest.raises(InputError, match=problem):
        recipe(overrides)


@pytest.mark.parametrize("option", [{"keywords": {"reward": len}}, {"evaluating": True}])
def test_sft_has_no_reward(recipe, option):
    with pytest.raises(InputError, match="samples nothing"):
        recipe("sft.seed=1", **option)
