"""A PEFT folder or a checkpoint, wherever a model is named, against PEFT and transformers."""

import json
import random
import shutil

import httpx
import pytest
import torch
from hub_mirror import NAME
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_layouts import FP32, layout
from test_server import command
from tiny_models import edit_json, load_oracle, oracle_logprobs
from workspace import Workspace, series

import samestep
from samestep._commands.main import main

L = "policy.dtensor_cfg.lora_cfg"
LORA = f"{L}.enabled=true"
ONE_STEP = "grpo.max_num_steps=1"
IDS = random.Random(0).choices(range(261), k=40)
ATTENTION = ["q_proj", "v_proj"]


def write_adapter(base, folder, **settings):
    """Returns PEFT's own model, with both factors random."""
    torch.manual_seed(0)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, "task_type": "CAUSAL_LM"}
    model = get_peft_model(load_oracle(base), LoraConfig(**usual | settings))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.08)
    model.save_pretrained(folder)
    return model.eval()


def ours(name, precision="float32"):
    return torch.tensor(samestep.Model(name, precision).logprobs([IDS])[0])


def distance(logprobs, oracle):
    return (logprobs - oracle_logprobs(oracle, IDS)).abs().max()


@pytest.fixture(scope="module")
def adapter(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    write_adapter(models("llama"), folder)
    return folder


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    """A BF16 LoRA run, whose recipe names its base by a path from the recipe's folder."""
    folder = tmp_path_factory.mktemp("trained")
    shutil.copytree(models("llama"), folder / "base")
    work = Workspace(folder, "base")
    work.train(LORA, "grpo.max_num_steps=2")
    return work


VARIANTS = {
    "all linear, with dropout": ("qwen2", {"target_modules": "all-linear", "lora_dropout": 0.1}),
    "rsLoRA on one layer": ("llama", {"use_rslora": True, "layers_to_transform": [1]}),
    "patterns": (
        "qwen3",
        {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"^model\.layers\.1\..*q_proj": 20}},
    ),
    "experts": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "k_proj"]}),
    "one stack of experts": ("granite_moe", {"target_parameters": ["experts.down_proj"]}),
    "mamba": ("nemotron_dense", {"target_modules": ["in_proj", "up_proj"]}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_adapter_that_peft_wrote_gives_pefts_logprobs_apart_and_merged(models, tmp_path, name):
    family, settings = VARIANTS[name]
    oracle = write_adapter(models(family), tmp_path / "adapter", **settings)
    assert distance(ours(models(family)), oracle) > 0.02
    assert distance(ours(tmp_path / "adapter"), oracle) < 1e-4
    assert main(["export", str(tmp_path / "adapter"), str(tmp_path / "merged")]) == 0
    assert distance(oracle_logprobs(load_oracle(tmp_path / "merged"), IDS), oracle) < 1e-4


def test_sampling_applies_the_adapter_with_the_bases_tokenizer(adapter):
    model = samestep.Model(adapter)
    [[sample]] = model.generate(["hi"], max_new_tokens=8)
    assert model.logprobs([[*b"hi", *sample.token_ids]])[0][1:] == sample.logprobs


def test_an_adapter_on_the_hub(hub, adapter):
    hub.publish(adapter)
    assert ours(NAME).equal(ours(adapter))


def test_a_checkpoint_holds_the_adapter_and_loads_from_any_folder(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = trained.checkpoints / "step_2"
    files = {path.name for path in (step / "model").iterdir()}
    assert {"adapter_model.safetensors", "tokenizer.json"} < files
    assert not {"model.safetensors", "config.json"} & files
    base = load_oracle(trained.folder / "base")
    assert distance(ours(step), base) > 0.02
    assert distance(ours(step), load_oracle(step / "model")) < 1e-4
    assert distance(ours(step), PeftModel.from_pretrained(base, step / "adapter")) < 1e-4
    assert ours(step / "model").equal(ours(step))
    assert ours(step / "adapter").equal(ours(step))


def test_a_format_1_checkpoint_gives_its_adapter_and_not_its_merged_model(trained, tmp_path):
    """Such a checkpoint called its base what the recipe did: here, the name of its own model/."""
    shutil.copytree(trained.folder / "base", tmp_path / "model")
    step = shutil.copytree(trained.checkpoints / "step_2", tmp_path / "results/step_2")
    shutil.rmtree(step / "model")
    assert main(["export", str(step), str(step / "model"), "--precision", "bfloat16"]) == 0
    edit_json(step / "adapter/adapter_config.json", base_model_name_or_path="model")
    assert ours(step).equal(ours(trained.checkpoints / "step_2"))
    assert not ours(step / "model").equal(ours(step))


def test_a_checkpoint_is_not_applied_to_other_weights_of_its_bases_name(
    new_workspace, models, tmp_path
):
    base = shutil.copytree(models("llama"), tmp_path / "base")
    step = new_workspace(base).train(LORA, ONE_STEP).checkpoint
    weights = load_file(base / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, base / "model.safetensors")
    with pytest.raises(samestep.InputError, match="no longer has the weights"):
        samestep.Model(step)


def test_serve_applies_the_adapter(models, tmp_path):
    oracle = write_adapter(models("llama"), tmp_path)
    with command(tmp_path, "--port", "0", "--precision", "float32") as process:
        url = process.stderr.readline().split()[-1]
        body = {"model": str(tmp_path), "prompt": IDS, "max_tokens": 1, "temperature": 0}
        [choice] = httpx.post(f"{url}/completions", json=body | {"logprobs": 0}).json()["choices"]
    best = oracle(torch.tensor([IDS])).logits[0, -1].log_softmax(0).max().item()
    assert choice["logprobs"]["token_logprobs"] == [pytest.approx(best, abs=1e-4)]


def test_eval_and_plan_take_a_checkpoint(trained, capsys):
    def report(command, name, *more):
        words = [str(trained.recipe), f"policy.model_name={name}", *more, "--json"]
        assert main([command, *words]) == 0
        return json.loads(capsys.readouterr().out)

    step, few = trained.checkpoints / "step_2", "grpo.max_val_samples=16"
    assert report("eval", step, few)["score"] != report("eval", "base", few)["score"]
    written = sum(path.stat().st_size for path in step.glob("*/*.safetensors"))
    assert report("plan", step, LORA)["checkpoint"]["bytes"] == pytest.approx(written, rel=0.06)


def test_a_lora_run_goes_on_training_the_adapter_which_is_its_reference(
    new_workspace, models, tmp_path
):
    family, settings = VARIANTS["experts"]
    oracle = write_adapter(models(family), tmp_path, **settings)
    work = new_workspace(tmp_path)
    work.train(LORA, FP32, ONE_STEP, "policy.lr=0")
    step = work.checkpoints / "step_1"
    assert distance(oracle_logprobs(load_oracle(step / "model"), IDS), oracle) < 1e-4

    work = new_workspace(step)
    run = work.train(LORA, "grpo.max_num_steps=2")
    assert series(run.metrics, "train/max_logprob_gap") == [0, 0]
    first, second = series(run.metrics, "train/kl_penalty")
    assert first == 0 < second
    parts = new_workspace(step)
    parts.train(LORA, ONE_STEP)
    parts.train(LORA, "grpo.max_num_steps=2")
    assert parts.state_bytes() == work.state_bytes()

    weights = step / "model/adapter_model.safetensors"
    save_file({name: 2 * values for name, values in load_file(weights).items()}, weights)
    with pytest.raises(samestep.InputError, match="its adapter is not the one"):
        parts.train(LORA)


@pytest.mark.parametrize("saved", ["final", "checkpoint-2"])
def test_grpo_goes_on_from_the_adapter_that_trls_sft_wrote(new_workspace, models, tmp_path, saved):
    import trl
    from datasets import Dataset

    settings = {"use_cpu": True, "bf16": False, "max_steps": 2, "learning_rate": 0.02}
    trainer = trl.SFTTrainer(
        str(models("llama")),
        args=trl.SFTConfig(tmp_path, report_to="none", **settings),
        train_dataset=Dataset.from_list([{"prompt": "2 + 2 =", "completion": " 4"}] * 8),
        peft_config=LoraConfig(r=4, lora_alpha=6, lora_dropout=0.05, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert distance(ours(tmp_path / saved), trainer.model.eval()) < 1e-4
    assert distance(ours(models("llama")), trainer.model) > 0.01

    work = new_workspace(tmp_path / saved)
    run = work.train(FP32, lora=True, steps=1, lr=1e-3)
    before, after = (
        load_file(folder / "adapter_model.safetensors")
        for folder in (tmp_path / saved, run.checkpoint / "model")
    )
    assert before.keys() == after.keys() and run.metrics[0]["train/kl_penalty"] == 0
    moves = [(after[name] - before[name]).abs().max() for name in before]
    assert min(moves) > 0.9e-3 and max(moves) < 1.1e-3  # Adam's first step is its rate.
    continued = PeftModel.from_pretrained(load_oracle(models("llama")), run.checkpoint / "model")
    assert distance(ours(run.checkpoint), continued) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma3"])
def test_all_linear_adapts_what_peft_does(new_workspace, models, tmp_path, family):
    write_adapter(models(family), tmp_path, target_modules="all-linear")
    run = new_workspace(models(family)).train(lora={"rank": 4, "targets": "all-linear"}, steps=1)
    own, pefts = (
        {name.split("layers.")[1]: x.shape for name, x in load_file(path).items()}
        for path in (x / "adapter_model.safetensors" for x in (run.checkpoint / "model", tmp_path))
    )
    assert own == pefts


def test_a_full_run_merges_the_adapter_into_its_masters(new_workspace, adapter, models):
    work = new_workspace(adapter)
    run = work.train(ONE_STEP, "policy.lr=0")
    assert series(run.metrics, "train/kl_penalty") == [0]
    wanted = PeftModel.from_pretrained(load_oracle(models("llama")), adapter).merge_and_unload()
    for name, master in work.state().items():
        torch.testing.assert_close(master, wanted.get_parameter(name), atol=1e-7, rtol=0)


@pytest.mark.parametrize("lora", ["true", "false"])
def test_ranks_begin_from_the_adapter(pool, new_workspace, models, tmp_path, lora):
    family, settings = VARIANTS["experts"]
    oracle = write_adapter(models(family), tmp_path, **settings)
    work = new_workspace(tmp_path)
    split = layout(tensor=2, expert_tensor=2)
    metrics, *_ = pool.train(work, 2, f"{L}.enabled={lora}", FP32, ONE_STEP, "policy.lr=0", *split)
    assert series(metrics, "train/kl_penalty") == [0]
    assert distance(ours(work.checkpoints / "step_1"), oracle) < 1e-4


@pytest.mark.parametrize("setting", ["dim=8", "alpha=32", "target_modules=[k_proj]"])
def test_a_recipe_may_not_contradict_the_adapter(new_workspace, adapter, setting):
    with pytest.raises(samestep.InputError, match=f"{setting.partition('=')[0]} .* but the adap"):
        new_workspace(adapter).train(LORA, f"{L}.{setting}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is not"),
        ({"bias": "all"}, "bias is not"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights "pissa" is not'),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is not"),
        ({"a_later_variant": {"size": 1}}, "a_later_variant is not"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"alpha_pattern": {"(q|k)_proj": 1}}, "alpha_pattern"),
        ({"r": 5}, r"has shape \[4, 64\]"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "/gone"}, "adapter for /gone.*set base_model_name_or_path"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(adapter, tmp_path, changes, message):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(samestep.InputError, match=message):
        samestep.Model(folder)


def test_a_tensor_that_would_go_unused_is_refused(models, tmp_path):
    with pytest.warns(UserWarning, match="embedding"):
        write_adapter(models("qwen3"), tmp_path, target_modules=["q_proj", "lm_head"])
    with pytest.raises(samestep.InputError, match=r"lm_head\..* adapts no module"):
        samestep.Model(tmp_path)
