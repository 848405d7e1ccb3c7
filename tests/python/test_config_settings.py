"""A setting of config.json, or an override of one, takes effect or is refused by name."""

import json
import shutil

import pytest
import transformers
import yaml
from test_adapters import LORA, ONE_STEP, distance, ours
from tiny_models import FAMILIES, LLAMA3_ROPE, YARN, edit_json, load_oracle

import samestep

THETA = LLAMA3_ROPE["rope_theta"]
SCALING = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
PLAIN = {"rope_type": "default", "rope_theta": THETA}
NEW_PLAIN, NEW_SCALED = {"rope_parameters": PLAIN}, {"rope_parameters": LLAMA3_ROPE}
OLD_SCALED = {"rope_theta": THETA, "rope_scaling": SCALING}


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    edit_json(folder / "config.json", ["rope_parameters"], **changes)
    return folder


def train(work, overrides, *more):
    recipe = yaml.safe_load(work.recipe.read_text())
    recipe["policy"]["hf_config_overrides"] = overrides
    work.recipe.write_text(yaml.safe_dump(recipe))
    return work.train(ONE_STEP, "policy.lr=0", "policy.precision=float32", *more)


@pytest.mark.parametrize(
    ("config", "overrides", "wanted", "more"),
    [
        (NEW_PLAIN, {"rope_scaling": SCALING}, LLAMA3_ROPE, []),
        (NEW_SCALED, {"rope_theta": 90}, LLAMA3_ROPE | {"rope_theta": 90.0}, [LORA]),
        (NEW_SCALED, {"rope_scaling": None}, PLAIN, []),
        (NEW_SCALED, {"rope_scaling": YARN}, YARN, []),
        (OLD_SCALED, {"rope_parameters": {"factor": 2.0}}, LLAMA3_ROPE | {"factor": 2.0}, []),
    ],
)
def test_a_rope_override_takes_effect_in_either_spelling(
    new_workspace, models, tmp_path, config, overrides, wanted, more
):
    folder = edited(models("llama"), tmp_path / "given", **config)
    oracle = load_oracle(edited(models("llama"), tmp_path / "wanted", rope_parameters=wanted))
    assert distance(ours(folder), oracle) > 1e-3
    run = train(new_workspace(folder), overrides, *more)
    assert distance(ours(run.checkpoint / "model"), oracle) < 1e-4


@pytest.mark.parametrize(
    "config",
    [
        NEW_SCALED | {"rope_scaling": {}},
        NEW_SCALED | {"original_max_position_embeddings": 16},
        NEW_PLAIN | OLD_SCALED,
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "attention_factor": 1.5}},
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8.0, "beta_slow": 2.0}},
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
        NEW_PLAIN | {"sliding_window": 512, "no_rope_layers": [1, 1], "logits_scaling": 1.0},
    ],
)
def test_a_config_is_read_as_transformers_reads_it(models, tmp_path, config):
    folder = edited(models("llama"), tmp_path / "model", **config)
    assert distance(ours(folder), load_oracle(folder)) < 1e-4


@pytest.mark.parametrize(
    ("family", "config", "name"),
    [
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("granite_moe", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"logits_scaling": 8.0}, "logits_scaling"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"attention_chunk_size": 8}, "attention_chunk_size"),
        ("qwen2", {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("qwen2", {"rope_parameters": {"full_attention": PLAIN}}, "rope_parameters.full_attention"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor"),
        ("llama", NEW_PLAIN | {"rope_scaling": SCALING}, "rope_scaling hides the rope_theta"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(models, tmp_path, family, config, name):
    with pytest.raises(samestep.InputError, match=name):
        samestep.Model(edited(models(family), tmp_path / "model", **config))


@pytest.mark.parametrize(
    ("family", "config", "overrides", "message"),
    [
        ("llama", {}, {"rope_thetta": 5}, "rope_thetta is not a setting"),
        ("llama", {}, {"rope_scaling": {"factr": 2}}, "rope_scaling.factr"),
        (
            "llama",
            NEW_PLAIN,
            {"rope_scaling": {"type": "longrope"}},
            'rope_scaling.rope_type is "longrope"',
        ),
        ("llama", NEW_PLAIN, {"rope_scaling": {"factor": 2}}, "factor has no effect"),
        ("qwen2", {}, {"attention_bias": False}, "attention_bias is not a setting"),
        ("nemotron_dense", {"rope_theta": 5}, {"rope_theta": 6}, "rope_theta is not a setting"),
        ("nemotron_dense", {}, {"hybrid_override_pattern": "M-*M"}, "layers.4.* has no place"),
        (
            "llama",
            {"model_type": "smollm3", "no_rope_layers": [1, 0]},
            {"model_type": "llama"},
            "no_rope_layers is not supported for model_type llama",
        ),
        ("llama", {"model_type": "gemma"}, {"model_type": "llama"}, 'cannot turn "gemma"'),
    ],
)
def test_an_override_that_would_be_ignored_is_refused(
    new_workspace, models, tmp_path, family, config, overrides, message
):
    work = new_workspace(edited(models(family), tmp_path / "model", **config))
    with pytest.raises(samestep.InputError, match=message):
        train(work, overrides)


# These shape only a fresh model, or the order of a sum.
IDLE = {"initializer_range", "time_step_min", "time_step_max", "time_step_floor", "chunk_size"}


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "qwen2",
        "qwen3_moe",
        "granite_moe",
        "nemotron_nano_moe",
        "qwen3_5",
        "smollm3",
        "mistral",
        "olmo3",
        "gemma3",
        "gemma4",
        "gemma4_moe_stacked",
        "gpt_oss_moe_stacked",
        "deepseek_moe",
    ],
)
def test_every_number_and_flag_that_transformers_declares(models, tmp_path, family):
    """Changed alone, each is refused, or gives transformers' logprobs."""
    folder = shutil.copytree(models(family), tmp_path / "model")
    path = folder / "config.json"
    text, accepted = path.read_text(), []
    declared = vars(transformers.AutoConfig.for_model(FAMILIES[family][0]))
    for key, value in json.loads(text).items():
        if key not in declared or key in IDLE or not isinstance(value, int | float):
            continue
        path.write_text(text)
        edit_json(path, **{key: not value if isinstance(value, bool) else value + 1})
        try:
            logprobs = ours(folder)
        except samestep.InputError:
            continue
        accepted.append(key)
        assert distance(logprobs, load_oracle(folder)) < 1e-4, key
    assert len(accepted) > 3
