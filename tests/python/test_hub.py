import pytest
from hub_mirror import NAME
from huggingface_hub import constants

from samestep._errors import InputError
from samestep._models.hub import fetch_tokenizer, find_model, find_shape

TOKENIZER = ["chat_template.jinja", "config.json", "generation_config.json", "tokenizer.json"]
TOKENIZER.insert(0, "additional_chat_templates/tool_use.jinja")
WEIGHTS = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
CLUTTER = ["consolidated.safetensors", "modeling.py", "original/model.safetensors", "model.bin"]


def nowhere(name):
    return None


def fetch_model(name, locate):
    return find_model(name, locate).folder


def named(files):
    return {name: name.encode() for name in files}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(autouse=True)
def published(hub):
    hub.files = named(WEIGHTS + TOKENIZER + CLUTTER)


@pytest.mark.parametrize(
    ("fetch", "files"), [(fetch_model, TOKENIZER + WEIGHTS), (fetch_tokenizer, TOKENIZER)]
)
def test_only_the_needed_files_are_downloaded(fetch, files):
    assert contents(fetch(NAME, nowhere)) == named(files)


def test_a_partly_cached_model_is_completed_with_its_weights_last(hub):
    find_shape(NAME, nowhere)
    assert contents(fetch_model(NAME, nowhere)) == named(TOKENIZER + WEIGHTS)
    assert sorted(hub.downloaded) == sorted(TOKENIZER + WEIGHTS)
    assert hub.downloaded[-1].endswith(".safetensors")


def test_a_folder_wins_over_the_hub(hub, tmp_path):
    (tmp_path / "config.json").touch()
    (tmp_path / "model.safetensors").touch()
    assert fetch_model(NAME, lambda name: tmp_path) == tmp_path
    assert hub.downloaded == []


def test_the_cache_serves_when_the_hub_is_down_or_switched_off(hub, monkeypatch):
    folder = fetch_model(NAME, nowhere)
    hub.refusal = 400, "Unknown"
    assert fetch_model(NAME, nowhere) == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model(NAME, nowhere) == folder


def test_a_cached_config_does_not_hide_why_weights_did_not_come(hub):
    find_shape(NAME, nowhere)
    hub.refusal = 403, "GatedRepo"
    with pytest.raises(InputError, match="is gated"):
        fetch_model(NAME, nowhere)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((403, "GatedRepo"), "org/model is gated"),
        ((404, "RepoNotFound"), "neither a folder nor a model"),
        ((410, "Unknown"), r"could not be downloaded .*410 Gone"),
    ],
)
def test_failures_are_told_apart(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(InputError, match=message):
        fetch_model(NAME, nowhere)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TOKENIZER + CLUTTER, "no .safetensors"),
        (WEIGHTS, "no config.json"),
        (CLUTTER, "no config.json"),
    ],
)
def test_an_incomplete_model_is_refused(hub, files, message):
    hub.files = named(files)
    with pytest.raises(InputError, match=message):
        fetch_model(NAME, nowhere)


@pytest.mark.parametrize("name", ["./model", "/models/mine", "results/run/step_1/model"])
def test_a_missing_path_is_not_sought_on_the_hub(name):
    with pytest.raises(InputError, match="no model folder"):
        fetch_model(name, nowhere)
