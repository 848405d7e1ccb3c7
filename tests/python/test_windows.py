"""Sliding windows, and the published forms of the families that have them. The other files test
their text models with every family."""

import json
import random
import shutil

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from test_adapters import LORA, ONE_STEP, distance, ours
from test_config_settings import edited, train
from test_layouts import FP32
from test_qwen3_5 import load_whole
from tiny_models import edit_json, load_oracle, oracle_logprobs, randomise

import samestep

LINEAR = {"rope_type": "linear", "factor": 8.0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 8}


@pytest.mark.parametrize("window", [1, 64, 270, None])
def test_a_window_may_end_anywhere_in_a_long_input(models, tmp_path, window):
    folder = shutil.copytree(models("mistral"), tmp_path / "model")
    edit_json(folder / "config.json", sliding_window=window, max_position_embeddings=1024)
    ids = random.Random(0).choices(range(261), k=700)
    (logprobs,) = samestep.Model(folder, "float32").logprobs([ids])
    assert (torch.tensor(logprobs) - oracle_logprobs(load_oracle(folder), ids)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3", {}),
        ("gemma3", {"rope_theta": 900.0, "rope_local_base_freq": 40.0, "rope_scaling": LINEAR}),
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 2}),
        ("olmo3", {"rope_theta": 500000, "rope_scaling": {"rope_type": "yarn", "factor": 8.0}}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_published_spellings_are_read_as_transformers_reads_them(models, tmp_path, family, config):
    folder = edited(models(family), tmp_path / "model", **config)
    assert distance(ours(folder), load_oracle(folder)) < 1e-4


@pytest.mark.parametrize(
    "overrides", [{"rope_scaling": LINEAR}, {"rope_parameters": {"full_attention": LINEAR}}]
)
def test_an_override_scales_only_the_layers_without_a_window(
    models, new_workspace, tmp_path, overrides
):
    rope = json.loads((models("gemma3") / "config.json").read_text())["rope_parameters"]
    rope["full_attention"] = LINEAR | {"rope_theta": rope["full_attention"]["rope_theta"]}
    wanted = edited(models("gemma3"), tmp_path / "wanted", rope_parameters=rope)
    assert distance(ours(models("gemma3")), load_oracle(wanted)) > 1e-3
    exported = train(new_workspace(models("gemma3")), overrides).checkpoint / "model"
    assert distance(ours(exported), load_oracle(wanted)) < 1e-4
    assert distance(ours(wanted), load_oracle(exported)) < 1e-4


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_activation": "gelu"}, "hidden_activation"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"rope_parameters": {"sliding_attention": LINEAR}}, "rope_parameters.sliding_attention"),
    ],
)
def test_a_gemma_that_it_would_compute_wrongly_is_refused(models, tmp_path, config, name):
    with pytest.raises(samestep.InputError, match=name):
        samestep.Model(edited(models("gemma3"), tmp_path / "model", **config))


@pytest.fixture(scope="module", params=["gemma3", "gemma3 as in memory", "mistral"])
def multimodal(request, models, tmp_path_factory):
    family, _, own_layout = request.param.partition(" ")
    folder = shutil.copytree(models(family), tmp_path_factory.mktemp(family) / "model")
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    parts = {
        "text_config": text,
        "vision_config": VISION | {"num_attention_heads": 2, "patch_size": 2},
    }
    if family == "gemma3":
        config = transformers.Gemma3Config(**parts, mm_tokens_per_image=4)
    else:
        config = transformers.Mistral3Config(**parts, tie_word_embeddings=False)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, save_original_format=not own_layout)
    return folder


def test_a_multimodal_model_trains_its_text_model_and_carries_the_rest(multimodal, new_workspace):
    assert distance(ours(multimodal), load_whole(multimodal)) < 1e-4
    exported = new_workspace(multimodal).train(ONE_STEP, FP32).checkpoint / "model"
    before, after = (load_file(each / "model.safetensors") for each in (multimodal, exported))
    assert after.keys() == before.keys()
    assert all(before[name].equal(after[name]) != ("language_model" in name) for name in before)
    assert distance(ours(exported), load_whole(exported)) < 1e-4


def test_peft_loads_a_multimodal_models_adapter(multimodal, new_workspace):
    run = new_workspace(multimodal).train(ONE_STEP, FP32, LORA, "policy.lr=0.01")
    adapted = PeftModel.from_pretrained(load_whole(multimodal), run.checkpoint / "model")
    assert distance(ours(run.checkpoint), adapted) < 1e-4
    assert distance(ours(multimodal), adapted) > 0.02
