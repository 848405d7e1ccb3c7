"""Nothing in a model's or a dataset's folder runs, and nobody is asked whether it may."""

import json
import pickle
import shutil

import datasets
import pytest
from tiny_tokenizer import write_tokenizer

import samestep
from samestep._core.paths import find_path
from samestep._data.sources import Source
from samestep._errors import InputError
from samestep._text import Text

HI = [{"role": "user", "content": "hi"}]
MODEL_CODE = {"auto_map": dict.fromkeys(["AutoConfig", "AutoProcessor"], "custom.Custom")}
TOKENIZER_CODE = {"auto_map": {"AutoTokenizer": ["custom.Custom", None]}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds code and a pickle which, like a question to the user, fail the test if they run."""
    marker, questions = tmp_path / "ran", []

    class Trap:
        def __reduce__(self):
            return open, (str(marker), "w")

    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    folder = tmp_path / "model"
    write_tokenizer(folder)
    for name in ("custom.py", "model.py"):
        (folder / name).write_text(f"open({str(marker)!r}, 'w')")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    yield folder
    assert not marker.exists()
    assert not questions


def update(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize(
    ("config", "tokenizer_config", "message"),
    [
        ({}, TOKENIZER_CODE | {"tokenizer_class": "Custom"}, "custom code"),
        (MODEL_CODE, {"tokenizer_class": "AutoConfig"}, "AutoConfig is not a tokenizer"),
        (MODEL_CODE, {"tokenizer_class": "AutoProcessorFast"}, "is not a tokenizer"),
        (MODEL_CODE | {"tokenizer_class": "AutoConfig"}, {"tokenizer_class": None}, "not a tok"),
        ({"model_type": "llama"}, {"tokenizer_class": "LlamaModel"}, "is not a tokenizer"),
        ({"model_type": "rag"}, {"tokenizer_class": None}, "RagTokenizer is not a tokenizer"),
    ],
)
def test_a_tokenizer_that_needs_more_than_data_is_refused(
    folder, config, tokenizer_config, message
):
    update(folder / "config.json", {"model_type": "custom"} | config)
    update(folder / "tokenizer_config.json", tokenizer_config)
    with pytest.raises(InputError, match=message):
        Text(folder)


def test_a_model_that_also_has_code_loads_without_it(folder, models, tmp_path):
    shutil.copytree(models("llama"), folder, dirs_exist_ok=True)
    update(folder / "config.json", MODEL_CODE)
    update(folder / "tokenizer_config.json", TOKENIZER_CODE)
    samples = (
        samestep.Model(x).generate(["hi"], max_new_tokens=2) for x in (folder, models("llama"))
    )
    assert next(samples) == next(samples)
    Text(folder).save(tmp_path / "export")
    assert "auto_map" not in (tmp_path / "export/tokenizer_config.json").read_text()


def test_pickled_weights_are_refused(folder, models):
    shutil.copy(models("llama") / "config.json", folder)
    with pytest.raises(InputError, match=r"no \.safetensors weights"):
        samestep.Model(folder)


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.system('touch MARKER') }}",
        "{{ (raise_exception|attr('__globals__')).__builtins__.open('MARKER', 'w') }}",
        "{% include 'custom.py' %}",
        "{{ messages.pop() }}",
    ],
)
def test_a_template_stays_in_its_sandbox(folder, tmp_path, template):
    (folder / "chat_template.jinja").write_text(template.replace("MARKER", str(tmp_path / "ran")))
    with pytest.raises(InputError, match="the chat template failed"):
        Text(folder).encode_prompts([HI])


def test_a_datasets_loading_script_is_refused(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="scripts are no longer supported"):
        Source({"data_path": str(folder)}, find_path, seed=0, stream=0)
