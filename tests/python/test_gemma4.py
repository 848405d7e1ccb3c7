"""Gemma 4's published forms. The other files test its text models with every family."""

import json
import shutil

import pytest
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from test_adapters import LORA, ONE_STEP, distance, ours
from test_layouts import FP32
from test_qwen3_5 import load_whole
from tiny_models import copy_with, edit_json, load_oracle, oracle_logprobs, randomise, write_model

import samestep

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 16}


def test_the_global_layers_sizes_may_be_given_once(models, tmp_path):
    folder = shutil.copytree(models("gemma4_moe_stacked"), tmp_path / "model")
    sizes = {"global_head_dim": 40, "num_global_key_value_heads": 1}
    edit_json(folder / "config.json", ["per_layer_config"], **sizes)
    assert distance(ours(folder), load_oracle(folder)) < 1e-4


def test_several_layers_share_the_last_keys_of_their_type(tmp_path):
    types = [f"{'sliding' if kind == 's' else 'full'}_attention" for kind in "sfssfsf"]
    write_model(tmp_path, "gemma4", num_hidden_layers=7, layer_types=types, num_kv_shared_layers=4)
    [[sample]] = samestep.Model(tmp_path, "float32").generate([[5]], max_new_tokens=150)
    wanted = oracle_logprobs(load_oracle(tmp_path), [5, *sample.token_ids])
    assert sample.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "leaves no full_attention layer to share"),
        ({"per_layer_config": {"1": {"head_dim": 40}}}, "every full_attention layer the same"),
        ({"per_layer_config": {key: {"x": 1} for key in "13"}}, "x is not supported"),
        ({"vocab_size_per_layer_input": 9}, "is below vocab_size"),
        ({"rope_parameters": None}, "rope_parameters is missing"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(models, tmp_path, config, words):
    with pytest.raises(samestep.InputError, match=words):
        samestep.Model(copy_with(models("gemma4"), tmp_path / "model", **config))


@pytest.fixture(scope="module")
def multimodal(models, tmp_path_factory):
    folder = shutil.copytree(models("gemma4"), tmp_path_factory.mktemp("gemma4") / "model")
    text = json.loads((folder / "config.json").read_text()) | {
        "use_bidirectional_attention": "vision"
    }
    del text["architectures"]
    text["pad_token_id"] = 260
    config = transformers.Gemma4Config(
        text_config=text, vision_config=VISION | {"position_embedding_size": 8}, audio_config=AUDIO
    )
    randomise(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    own = "model.language_model.layers.0.self_attn.k_proj.weight"
    unused = {own.replace(".0.", ".2."): tensors[own].clone()}  # As the published files have.
    save_file(tensors | unused, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_multimodal_model_trains_its_text_model_and_carries_the_rest(multimodal, new_workspace):
    assert distance(ours(multimodal), load_whole(multimodal)) < 1e-4
    exported = new_workspace(multimodal).train(ONE_STEP, FP32).checkpoint / "model"
    before, after = (load_file(each / "model.safetensors") for each in (multimodal, exported))
    assert after.keys() == before.keys()
    for name in before:
        is_trained = "language_model" in name and not name.endswith(
            ("scalar", "2.self_attn.k_proj.weight")
        )
        assert before[name].equal(after[name]) != is_trained, name
    assert distance(ours(exported), load_whole(exported)) < 1e-4


def test_peft_loads_a_multimodal_models_adapter(multimodal, new_workspace):
    run = new_workspace(multimodal).train(ONE_STEP, FP32, LORA, "policy.lr=0.01")
    adapted = PeftModel.from_pretrained(load_whole(multimodal), run.checkpoint / "model")
    assert distance(ours(run.checkpoint), adapted) < 1e-4
    assert distance(ours(multimodal), adapted) > 0.02
