"""SFT and DPO runs, against plain PyTorch and TRL."""

import json

import pytest
import torch
import yaml
from test_gradients import EXACT, as_parameters
from test_layouts import layout
from tiny_models import load_oracle
from torch.nn.functional import logsigmoid
from workspace import Workspace, series

import samestep
from samestep._commands.main import main

LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"
SPLIT = "policy.sequence_packing.train_mb_tokens=24", "policy.logprob_chunk_size=5"
HELD_OUT = "data.validation.data_path=held_out.jsonl"


def say(role, content):
    return {"role": role, "content": content}


def rows_of(objective, numbers):
    for i in numbers:
        earlier = [say("user", "hi"), say("assistant", "o" * i)] * (i % 3 == 1)
        prompt, chosen = [*earlier, say("user", f"{i}?" * (1 + i % 4))], [say("assistant", f"{i}!")]
        if objective == "sft":
            yield {"messages": prompt + chosen}
        else:
            yield {
                "prompt": prompt,
                "chosen": chosen,
                "rejected": [say("assistant", "no" * (i + 1))],
            }


@pytest.fixture
def new_run(tmp_path_factory, models):
    def new_run(objective, family="llama"):
        work = Workspace(tmp_path_factory.mktemp(objective), models(family))
        work.rows = [*rows_of(objective, range(12))]
        for name, rows in (("rows", work.rows), ("held_out", rows_of(objective, range(12, 17)))):
            (work.folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
        recipe = yaml.safe_load(work.recipe.read_text())
        del recipe["grpo"], recipe["env"], recipe["policy"]["generation"], recipe["data"]["default"]
        recipe["policy"]["train_global_batch_size"] = 6
        recipe["data"]["shuffle"] = False
        work.recipe.write_text(yaml.safe_dump(recipe | {objective: {"max_num_steps": 3}}))
        return work

    return new_run


def logprobs(model, messages, first_trained=0):
    """Of the assistant's tokens, with ids worked out from tiny_tokenizer's template."""
    ids, trained = [257], [False]
    for index, message in enumerate(messages):
        is_reply = message["role"] == "assistant"
        ids += [260 if is_reply else 259, *message["content"].encode(), 256]
        trained += [False] + [is_reply and index >= first_trained] * (len(ids) - len(trained) - 1)
    ids = torch.tensor(ids)
    everything = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return everything[torch.tensor(trained[1:])]


def sft_metrics(model, _, rows):
    return {"loss": -torch.cat([logprobs(model, row["messages"]) for row in rows]).mean()}


def dpo_metrics(model, reference, rows, beta=0.05, weights=(1, 0), averages=(False, False)):
    def both(of, side):
        return [logprobs(of, row["prompt"] + row[side], len(row["prompt"])) for row in rows]

    def total(values, average):
        return torch.stack([x.mean() if average else x.sum() for x in values])

    chosen, rejected = (
        total(both(model, side), averages[0]) - total(both(reference, side), averages[0]).detach()
        for side in ("chosen", "rejected")
    )
    preference = -logsigmoid(beta * (chosen - rejected)).mean()
    sft = -total(both(model, "chosen"), averages[1]).mean() * (weights[1] > 0)
    return {
        "loss": weights[0] * preference + weights[1] * sft,
        "preference_loss": preference,
        "sft_loss": sft,
        "accuracy": (chosen > rejected).float().mean(),
        "rewards_chosen_mean": chosen.mean(),
        "rewards_rejected_mean": rejected.mean(),
    }


def replay(work, metrics_of, *overrides):
    """Adam with a large epsilon is linear in the gradient, so rounding is not blown up."""
    run = work.train(*EXACT, *SPLIT, "policy.lr=0.05", "policy.adam_eps=1.0", *overrides)
    model, reference = load_oracle(work.model), load_oracle(work.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1.0)
    for ours, rows in zip(run.metrics, [work.rows[:6], work.rows[6:], work.rows[:6]], strict=True):
        theirs = metrics_of(model, reference, rows)
        optimizer.zero_grad()
        theirs["loss"].backward()
        theirs["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        for name, value in theirs.items():
            assert ours[f"train/{name}"] == pytest.approx(value.item(), rel=1e-3, abs=1e-4), name
    moments = as_parameters(work, "exp_avg")
    for name, parameter in model.named_parameters():
        wanted = optimizer.state[parameter]["exp_avg"]
        assert (moments[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-8, name
    return run, model, reference


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_stacked"])
def test_sft_against_plain_pytorch(new_run, family):
    work = new_run("sft", family)
    run, model, _ = replay(work, sft_metrics, HELD_OUT, "sft.val_at_end=true")
    wanted = sft_metrics(model, None, [*rows_of("sft", range(12, 17))])["loss"].item()
    assert series(run.metrics, "validation/val_loss") == [pytest.approx(wanted, rel=1e-4)]
    assert series(run.metrics, "memory/sampler_weight_bytes") == [0] * 3


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ("", {}),
        (
            "reference_policy_kl_penalty=2 preference_average_log_probs=true sft_loss_weight=0.3",
            {"beta": 2, "weights": (1, 0.3), "averages": (True, True)},
        ),
        ("preference_loss_weight=0.5 sft_loss_weight=0.1", {"weights": (0.5, 0.1)}),
    ],
)
def test_dpo_against_plain_pytorch(new_run, overrides, options):
    def metrics_of(*arguments):
        return dpo_metrics(*arguments, **options)

    overrides = [f"dpo.{each}" for each in ("val_at_end=true", *overrides.split())]
    run, *models = replay(new_run("dpo"), metrics_of, HELD_OUT, *overrides)
    for name, value in metrics_of(*models, [*rows_of("dpo", range(12, 17))]).items():
        assert run.metrics[-1][f"validation-default/{name}"] == pytest.approx(
            value.item(), abs=1e-3
        )
    assert run.metrics[0]["train/rewards_chosen_mean"] == 0
    assert run.metrics[0]["train/num_valid_samples"] == 6


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_steps_beside_trl(new_run, objective):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    work = new_run(objective)
    if objective == "sft":
        work.rows = [
            {"prompt": x["messages"][:-1], "completion": x["messages"][-1:]} for x in work.rows
        ]
        (work.folder / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in work.rows))
    run = work.train(
        "policy.precision=float32", "policy.train_global_batch_size=12", "policy.lr=1e-3"
    )
    settings = {"output_dir": work.folder / "trl", "use_cpu": True, "bf16": False, "max_steps": 3}
    settings |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "weight_decay": 0.01}
    settings |= {"per_device_train_batch_size": 12, "logging_steps": 1, "report_to": "none"}
    settings |= {"save_strategy": "no", "gradient_checkpointing": False}
    given = {
        "model": load_oracle(work.model),
        "train_dataset": Dataset.from_list(work.rows),
        "processing_class": AutoTokenizer.from_pretrained(work.model),
    }
    if objective == "sft":
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), **given)
    else:
        reference = load_oracle(work.model)
        trainer = trl.DPOTrainer(
            args=trl.DPOConfig(**settings, beta=0.05), ref_model=reference, **given
        )
    trainer.train()
    for name in ("loss", "grad_norm"):
        theirs = [*map(float, series(trainer.state.log_history, name))]
        assert series(run.metrics, f"train/{name}") == pytest.approx(theirs, rel=2e-3)


@pytest.mark.parametrize(("objective", "lora"), [("sft", ()), ("dpo", ()), ("dpo", (LORA,))])
def test_a_resumed_run_ends_with_the_same_bytes(new_run, objective, lora):
    whole, parts = new_run(objective), new_run(objective)
    settings = "data.shuffle=true", HELD_OUT, f"{objective}.val_period=2", *lora
    whole.train(*settings, f"{objective}.max_num_steps=5")
    for steps in (3, 5):
        parts.train(*settings, f"{objective}.max_num_steps={steps}")
    assert parts.state_bytes() == whole.state_bytes()
    assert series(parts.log(), "train/loss") == series(whole.log(), "train/loss")
    (parts.folder / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in parts.rows[1:]))
    with pytest.raises(samestep.InputError, match="its rows differ"):
        parts.train(*settings, f"{objective}.max_num_steps=6")


def test_dpos_reference_sees_each_row_once(new_run, monkeypatch):
    from samestep._run.reporter import Reporter

    phases = []
    monkeypatch.setattr(Reporter, "on_progress", lambda _, phase, *__: phases.append(phase))
    new_run("dpo").train("dpo.max_num_steps=6", "policy.train_micro_batch_size=64")
    assert (phases.count("logprobs"), phases.count("training")) == (2, 6)


@pytest.mark.parametrize(
    ("objective", "family", "overrides"),
    [
        ("sft", "qwen3_moe", layout(pipeline=2, expert=2)),
        ("dpo", "llama", layout(tensor=2, context=2)),
        ("dpo", "llama", ("policy.shard_weights=true",)),
    ],
)
def test_four_ranks_train_as_one_does(new_run, pool, objective, family, overrides):
    settings = *EXACT, *SPLIT, HELD_OUT, f"{objective}.val_at_end=true", "policy.adam_eps=1.0"
    alone = new_run(objective, family).train(*settings).metrics
    together = pool.train(new_run(objective, family), 4, *settings, *overrides)[0]
    for ours, theirs in zip(together, alone, strict=True):
        for name in (name for name in theirs if name.endswith(("loss", "grad_norm", "toks"))):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4), name


def test_the_lowest_validation_loss_is_kept(new_run):
    work = new_run("sft")
    settings = "sft.val_period=1", "sft.max_num_steps=8", "checkpointing.keep_top_k=1"
    losses = series(
        work.train(HELD_OUT, "policy.lr=0.03", *settings).metrics, "validation/val_loss"
    )
    assert work.saved_steps() == sorted({1 + losses.index(min(losses)), 8})
    assert losses.index(max(losses)) not in (losses.index(min(losses)), 7)


@pytest.mark.parametrize("lora", [(), (LORA,)])
def test_one_stages_checkpoint_is_the_next_ones_model_and_reference(
    new_run, work, lora, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)  # For the report.
    tuned = new_run("sft").train(*lora).checkpoint
    assert main(["report", str(tuned.parents[1] / "logs")]) == 0
    preferred = new_run("dpo").train(f"policy.model_name={tuned}", *lora)
    assert preferred.metrics[0]["train/rewards_chosen_mean"] == 0
    assert preferred.metrics[2]["train/accuracy"] == 1
    run = work.train(f"policy.model_name={preferred.checkpoint}", "grpo.max_num_steps=1", *lora)
    assert run.metrics[0]["train/kl_penalty"] == 0


def test_plan_shows_what_is_trained_on(new_run, capsys):
    recipe = str(new_run("dpo").recipe)
    assert (
        main(["plan", recipe, "cluster.hardware.tflops=1", "cluster.hardware.memory_gb_s=9"]) == 0
    )
    printed = capsys.readouterr().out
    assert (
        "<|assistant|>⟦0!<|endoftext|>⟧" in printed and "<|assistant|>⟦no<|endoftext|>⟧" in printed
    )
    assert "sampling" not in printed and "kv cache" not in printed and "reference" in printed


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        (
            "policy.train_global_batch_size=13",
            "12 usable rows.*lower policy.train_global_batch_size",
        ),
        ("grpo.seed=1", "sft: a recipe has one objective, and this has grpo too"),
        ("sft.max_num_step=1", "did you mean sft.max_num_steps"),
        ("sft.seed=-1", r"sft\.seed: "),
    ],
)
def test_refusals_name_the_recipes_own_keys(new_run, override, problem):
    with pytest.raises(samestep.InputError, match=problem):
        new_run("sft").train(override)
