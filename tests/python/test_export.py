"""What `samestep export` and a checkpoint's model/ give to transformers."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from test_adapters import LORA, ONE_STEP, distance, ours, write_adapter
from tiny_models import LLAMA3_ROPE, edit_json, load_oracle, write_model
from tiny_tokenizer import EOS

import samestep
from samestep._commands.main import main


def export(source, folder, *flags):
    assert main(["export", str(source), str(folder), *flags]) == 0
    return folder


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_it_says_how_much_of_a_small_adapter_the_rounding_kept(tmp_path, capsys):
    base = write_model(tmp_path / "base", dtype=torch.bfloat16)
    exact = write_adapter(base, tmp_path / "adapter", lora_alpha=0.01).merge_and_unload()
    for flags, least, most in [([], 0.999, 1.001), (["--precision", "bfloat16"], 0.02, 0.6)]:
        after = weights(export(tmp_path / "adapter", tmp_path / str(least), *flags))
        pairs = [
            (after[name].float() - before.float(), exact.get_parameter(name).data - before.float())
            for name, before in weights(base).items()
        ]
        kept = sum((a * b).sum() for a, b in pairs) / sum((b * b).sum() for _, b in pairs)
        assert least < kept < most
        said = re.search(r"kept (\d+)%", capsys.readouterr().out)[1]
        assert int(said) == pytest.approx(100 * kept.item(), abs=0.6)


def test_a_full_checkpoint_is_exported_and_built_on_from_its_masters(work, new_workspace, tmp_path):
    step = work.train(ONE_STEP, "policy.lr=1e-6").checkpoint
    for name in (step, step / "model"):
        exported = weights(export(name, tmp_path / name.name))
        assert all(exported[key].equal(master) for key, master in work.state().items())
    later = new_workspace(step)
    later.train(ONE_STEP, "policy.lr=0")
    assert all(later.state()[key].equal(master) for key, master in work.state().items())
    assert ours(step).equal(ours(step / "model"))


def test_it_overwrites_nothing_and_a_failure_leaves_nothing(models, tmp_path, capsys):
    write_adapter(models("llama"), tmp_path / "adapter")
    target = tmp_path / "exports/model"
    target.mkdir(parents=True)
    before = {path: path.read_bytes() for path in export(tmp_path / "adapter", target).iterdir()}
    assert main(["export", str(models("qwen2")), str(target)]) == 2
    assert "already exists" in capsys.readouterr().err
    edit_json(tmp_path / "adapter/adapter_config.json", use_dora=True)
    assert main(["export", str(tmp_path / "adapter"), str(target.with_name("other"))]) == 2
    assert [*target.parent.iterdir()] == [target]
    assert {path: path.read_bytes() for path in target.iterdir()} == before


@pytest.mark.parametrize("has_file", [True, False], ids=["generation_config", "none"])
def test_transformers_stops_where_the_run_did(new_workspace, models, tmp_path, has_file):
    """The tokenizer's own stop token is in neither config."""
    folder = shutil.copytree(models("qwen3"), tmp_path / "model")
    edit_json(folder / "config.json", eos_token_id=1)
    edit_json(folder / "generation_config.json", eos_token_id=1)
    if not has_file:
        (folder / "generation_config.json").unlink()
    prompt = torch.tensor([[5, 9]])
    greedy = load_oracle(folder).generate(prompt, max_new_tokens=6)[0, 2:].tolist()
    stop = f"policy.generation.stop_token_ids=[{greedy[1]}]"
    lora = [] if has_file else [LORA]
    run = new_workspace(folder).train(
        ONE_STEP, "policy.lr=0", "policy.precision=float32", stop, *lora
    )
    oracle = load_oracle(
        export(run.checkpoint, tmp_path / "e") if lora else run.checkpoint / "model"
    )
    wanted = greedy[: greedy.index(greedy[1]) + 1]
    assert oracle.generate(prompt, max_new_tokens=6)[0, 2:].tolist() == wanted
    assert set(oracle.generation_config.eos_token_id) == {1, EOS, greedy[1]}
    model = samestep.Model(run.checkpoint / "model", "float32")
    assert model.generate([[5, 9]], temperature=0)[0][0].token_ids == wanted


def test_the_config_has_what_transformers_4_reads(models, tmp_path):
    config = export(models("llama"), tmp_path / "llama") / "config.json"
    old = json.loads(config.read_text())
    assert old["rope_scaling"] | {"rope_theta": old["rope_theta"]} == LLAMA3_ROPE
    assert old["torch_dtype"] == "float32"
    assert distance(ours(models("llama")), load_oracle(config.parent)) < 1e-4
    experts = export(models("qwen3_moe"), tmp_path / "experts") / "config.json"
    assert json.loads(experts.read_text())["num_experts"] == 6
