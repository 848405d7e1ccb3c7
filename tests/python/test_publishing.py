"""The model card of an export, and `samestep export --push`."""

import re
import shutil

import hub_stand_in
import pytest
from hub_mirror import NAME
from huggingface_hub import ModelCard

from samestep._commands.main import main


@pytest.fixture
def export(work):
    checkpoint = work.train(steps=2, system_prompt="A trade secret.").checkpoint
    return lambda *flags: main(["export", str(checkpoint), str(work.folder / "out"), *flags])


@pytest.mark.parametrize("lora", [4, False])
def test_the_card_names_the_base_and_its_example_runs(work, hub, lora, monkeypatch, capsys):
    hub.publish(work.model)
    validated = "data.validation.data_path=rows.jsonl", "grpo.val_at_end=true"
    run = work.train(*validated, model=NAME, lora=lora, steps=2)
    assert main(["export", str(run.checkpoint / "model"), str(work.folder / "out")]) == 0
    card = ModelCard.load(work.folder / "out/README.md")
    assert (card.data.base_model, card.data.tags) == (NAME, ["samestep", "grpo"])
    assert "after 2 steps of GRPO" in card.text and ("LoRA" in card.text) == bool(lora)
    assert f"in validation | {run.metrics[-1]['validation/accuracy']:.4g} |" in card.text
    monkeypatch.chdir(work.folder / "out")
    example = re.search(r"```python\n(.*)```", card.text, re.DOTALL)[1]
    exec(example.replace("}]))", "}], max_new_tokens=2))"))
    assert "'role': 'assistant'" in capsys.readouterr().out


@pytest.mark.parametrize("has_lfs", [True, False])
def test_a_push_is_private_and_replaces_the_earlier_weights(
    work, export, monkeypatch, capsys, has_lfs
):
    with hub_stand_in.serve(monkeypatch, has_lfs) as hub:
        earlier = "model-00001-of-00002.safetensors", "model.safetensors.index.json"
        hub.files = dict.fromkeys([*earlier, "adapter_config.json", "notes.txt"], b"earlier")
        assert export("--push", "sums") == 0
    written = {path.name: path.read_bytes() for path in (work.folder / "out").iterdir()}
    assert hub.files == written | {"notes.txt": b"earlier"} and "model.safetensors" in written
    assert hub.private == {"someone/sums": True}
    assert f"Pushed it: {hub.url}/someone/sums/commit/" in capsys.readouterr().out
    assert b'"someone/sums"' in written["README.md"]
    for private in (str(work.folder.parent), "trade secret", "rows.jsonl"):
        assert not [name for name, data in written.items() if private.encode() in data]


def test_a_refused_token_is_found_before_the_export(work, export, monkeypatch, capsys):
    with hub_stand_in.serve(monkeypatch):
        monkeypatch.setenv("HF_TOKEN", "another")
        assert export("--push", "org/sums") == 2
    assert "hf auth login" in capsys.readouterr().err and not (work.folder / "out").exists()


def test_a_failed_push_keeps_the_folder(work, export, monkeypatch, capsys):
    with hub_stand_in.serve(monkeypatch) as hub:
        hub.refuses_commits = True
        assert export("--push", "org/sums") == 1
    said = capsys.readouterr().err
    assert "Storage limit reached" in said and f"hf upload org/sums {work.folder}/out" in said
    assert (work.folder / "out/model.safetensors").is_file()


def test_a_folder_that_looks_like_a_hub_name_stays_out_of_the_card(work):
    shutil.copytree(work.model, work.folder / "clients/acme")  # Beside the recipe, and not here.
    run = work.train(model="clients/acme", steps=1)
    assert main(["export", str(run.checkpoint), str(work.folder / "out")]) == 0
    assert "acme" not in (work.folder / "out/README.md").read_text()
