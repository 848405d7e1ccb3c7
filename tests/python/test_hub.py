from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from samestep._errors import InputError
from samestep._hub import fetch_model, fetch_tokenizer

TOKENIZER = ["chat_template.jinja", "config.json", "generation_config.json", "tokenizer.json"]
WEIGHTS = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
CLUTTER = ["consolidated.safetensors", "modeling.py", "original/model.safetensors", "model.bin"]


def nowhere(name):
    return None


def http_error(kind):
    return kind("refused", response=SimpleNamespace(headers={}, request=None))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub, with `tmp_path` as the cache."""
    state = SimpleNamespace(files=TOKENIZER + WEIGHTS + CLUTTER, error=None)

    def download(name, allow_patterns, ignore_patterns, local_files_only):
        if local_files_only and not any(tmp_path.iterdir()):
            raise errors.LocalEntryNotFoundError("not cached")
        if not local_files_only:
            if state.error:
                raise state.error
            patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
            for file in filter_repo_objects(state.files, **patterns):
                (tmp_path / file).touch()
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return state


@pytest.mark.parametrize(
    ("fetch", "files"), [(fetch_model, TOKENIZER + WEIGHTS), (fetch_tokenizer, TOKENIZER)]
)
def test_only_the_needed_files_are_downloaded(hub, fetch, files):
    assert {path.name for path in fetch("org/model", nowhere).iterdir()} == set(files)


def test_a_folder_wins_over_the_hub(hub, tmp_path):
    (tmp_path / "config.json").touch()
    (tmp_path / "model.safetensors").touch()
    assert fetch_model("org/model", lambda name: tmp_path) == tmp_path
    assert not (tmp_path / "tokenizer.json").exists()


def test_the_cache_serves_when_the_hub_is_unreachable(hub):
    folder = fetch_model("org/model", nowhere)
    hub.error = ConnectionError("no route")
    assert fetch_model("org/model", nowhere) == folder


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(errors.GatedRepoError), "org/model is gated"),
        (http_error(errors.RepositoryNotFoundError), "neither a folder nor a model"),
        (ConnectionError("no route"), r"could not be downloaded .*\(no route\)"),
    ],
)
def test_failures_are_told_apart(hub, error, message):
    hub.error = error
    with pytest.raises(InputError, match=message):
        fetch_model("org/model", nowhere)


@pytest.mark.parametrize(
    ("files", "message"), [(TOKENIZER + CLUTTER, "no .safetensors"), (WEIGHTS, "no config.json")]
)
def test_an_incomplete_model_is_refused(hub, files, message):
    hub.files = files
    with pytest.raises(InputError, match=message):
        fetch_model("org/model", nowhere)


@pytest.mark.parametrize("name", ["./model", "/models/mine", "results/run/step_1/model"])
def test_a_missing_path_is_not_sought_on_the_hub(hub, name):
    with pytest.raises(InputError, match="no model folder"):
        fetch_model(name, nowhere)
