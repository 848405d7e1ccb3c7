"""Learning from a teacher, and GDPO, against plain PyTorch."""

import shutil

import pytest
import torch
import yaml
from plain_grpo import spread_of
from test_gradients import EXACT, STOP_EARLY, as_parameters
from test_layouts import layout
from tiny_models import load_oracle
from tokenizers import Tokenizer
from workspace import series

import samestep
from samestep._commands.main import main

K = 7
SPLIT = "policy.sequence_packing.train_mb_tokens=40", "policy.logprob_chunk_size=5"
HELD_OUT = "data.train.split_validation_size=5", "distillation.val_at_start=true"


@pytest.fixture
def teacher(models):
    """Of another family, with a vocabulary that is padded further."""
    return models("qwen3_moe", vocab_size=272)


@pytest.fixture
def new_run(new_workspace, teacher):
    def new_run():
        work = new_workspace()
        recipe = yaml.safe_load(work.recipe.read_text())
        del recipe["env"], recipe["data"]["default"]
        recipe["distillation"] = recipe.pop("grpo") | {"topk_logits_k": K, "max_num_steps": 1}
        work.recipe.write_text(yaml.safe_dump(recipe | {"teacher": {"model_name": str(teacher)}}))
        return work

    return new_run


def logits(model, groups, temperature=1):
    """At every sampled token."""
    rows = [
        model(torch.tensor([group["prompt_ids"] + sample["token_ids"][:-1]])).logits[0][
            len(group["prompt_ids"]) - 1 :
        ]
        for group in groups
        for sample in group["samples"]
    ]
    return torch.cat(rows) / temperature


def divergence(student, teacher, forward_weight, zero_outside):
    top, ids = teacher[:, : student.shape[1]].topk(K)
    p, everything = top.log_softmax(-1), student.log_softmax(-1)
    q = everything.gather(1, ids) if zero_outside else student.gather(1, ids).log_softmax(-1)
    reverse = (q.exp() * (q - p)).sum(-1)
    if zero_outside:
        outside = torch.ones_like(everything).scatter(1, ids, 0)
        reverse = reverse + (outside * everything.exp() * (everything + 100)).sum(-1)
    return (forward_weight * (p.exp() * (p - q)).sum(-1) + (1 - forward_weight) * reverse).mean()


def assert_has_gradient(work, model, loss):
    loss.backward()
    moments = as_parameters(work, "exp_avg")
    for name, parameter in model.named_parameters():
        wanted = parameter.grad / 10
        assert (moments[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-8, name


@pytest.mark.parametrize(
    ("kind", "weight", "zero_outside", "temperature"),
    [
        ("forward", 1, False, 1),
        ("reverse", 0, False, 0.7),
        ("mixed", 0.3, False, 1),
        ("forward", 1, True, 1),
        ("mixed", 0.3, True, 1.3),
    ],
)
def test_the_loss_and_its_gradient(new_run, teacher, kind, weight, zero_outside, temperature):
    work = new_run()
    loss_fn = (
        f"loss_fn={{kl_type: {kind}, mixed_kl_weight: 0.3, zero_outside_topk: {zero_outside}}}"
    )
    sampling = f"policy.generation.temperature={temperature}", "policy.generation.top_p=0.9"
    [metrics] = work.train(*EXACT, *SPLIT, STOP_EARLY, loss_fn, *sampling).metrics
    model, groups = load_oracle(work.model), work.log("rollouts.jsonl")
    taught = logits(load_oracle(teacher), groups, temperature).detach()
    loss = divergence(logits(model, groups, temperature), taught, weight, zero_outside)
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["train/max_logprob_gap"] == 0
    assert not [name for name in metrics if "reward" in name and name.startswith("train/")]
    assert_has_gradient(work, model, loss)


def test_the_held_out_divergence_falls_and_a_run_resumes_exactly(new_run):
    whole, parts = new_run(), new_run()
    settings = *HELD_OUT, "distillation.val_period=4", "policy.dtensor_cfg.lora_cfg.enabled=true"
    run = whole.train(*settings, "distillation.max_num_steps=12")
    losses = series(run.metrics, "validation/loss")
    assert len(losses) == 4 and losses[-1] < 0.8 * losses[0]
    for steps in (5, 12):
        parts.train(*settings, f"distillation.max_num_steps={steps}")
    assert parts.state_bytes() == whole.state_bytes()


def test_a_run_does_not_resume_under_another_teacher_of_the_same_name(new_run, teacher, tmp_path):
    work, folder = new_run(), shutil.copytree(teacher, tmp_path / "teacher")
    work.train(f"teacher.model_name={folder}")
    changed = load_oracle(folder)
    changed.model.norm.weight.data += 1
    changed.save_pretrained(tmp_path / "changed")
    shutil.copy(tmp_path / "changed/model.safetensors", folder)
    with pytest.raises(samestep.InputError, match=r"teacher\.model_name: its weights are not"):
        work.train(f"teacher.model_name={folder}", "distillation.max_num_steps=2")


def test_a_model_has_nothing_to_learn_from_itself_but_for_quantisation(new_run):
    def loss(*overrides):
        work = new_run()
        return work.train(f"teacher.model_name={work.model}", *overrides).metrics[0]["train/loss"]

    assert abs(loss()) < 1e-9 < loss("teacher.quantisation.format=mxfp8") < 0.05


@pytest.mark.parametrize(
    "overrides",
    [
        (*layout(tensor=2, context=2), *layout("teacher", expert=2)),
        (*layout(pipeline=2), *layout("teacher", tensor=2, context=2)),
    ],
)
def test_the_teacher_may_have_another_layout(new_run, pool, overrides):
    settings = *EXACT, *SPLIT, *HELD_OUT, "loss_fn.zero_outside_topk=true"
    alone = new_run().train(*settings).metrics
    together = pool.train(new_run(), 4, *settings, *overrides)[0]
    assert isinstance(together, list), together
    for name in ("validation/loss", "train/loss", "train/grad_norm"):
        assert series(together, name) == pytest.approx(series(alone, name), rel=1e-4)
    assert series(together, "train/max_logprob_gap") == [0]


def test_plan_counts_the_teacher(new_run, capsys):
    assert main(["plan", str(new_run().recipe), "--json"]) == 0
    phases = yaml.safe_load(capsys.readouterr().out)["roles"]["trainer"]["phases"]
    assert phases["teacher"]["activations"] > 0 and phases["training"]["teacher"] > 0


def test_a_teacher_with_another_tokenizer_is_refused(new_run, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    tokenizer = Tokenizer.from_file(str(other / "tokenizer.json"))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save(str(other / "tokenizer.json"))
    with pytest.raises(
        samestep.InputError, match=r"other has another tokenizer.*'<new>' as id 261"
    ):
        new_run().train(f"teacher.model_name={other}")


def test_opd_takes_the_teachers_logprob_as_the_advantage(work, teacher):
    opd = "grpo.adv_estimator.name=opd", f"teacher.model_name={teacher}", "grpo.max_num_steps=1"
    work.train(*EXACT, *SPLIT, STOP_EARLY, *opd, "loss_fn.reference_policy_kl_penalty=0")
    model, groups = load_oracle(work.model), work.log("rollouts.jsonl")
    ids = torch.tensor([x for group in groups for s in group["samples"] for x in s["token_ids"]])
    own, taught = (
        logits(each, groups).log_softmax(-1).gather(1, ids[:, None])
        for each in (model, load_oracle(teacher))
    )
    assert_has_gradient(work, model, -((taught - own).detach() * own).mean())


@pytest.mark.parametrize(
    "weights",
    ["env.python.reward_weights=[0.5,2]", "grpo.adv_estimator.reward_weights=[2,0.5]"],
)
def test_gdpo_normalises_each_function_apart(work, weights):
    rewards = "env.python.reward=[rewards.py:low_ids,rewards.py:even_ids]"
    work.train("grpo.adv_estimator.name=gdpo", rewards, weights, "grpo.max_num_steps=1")
    groups, sums = work.log("rollouts.jsonl"), []
    for group in groups:
        for i in range(4):
            sums.append(0)
            for name, weight in (("low_ids", 0.5), ("even_ids", 2)):
                scores = torch.tensor([x["scores"][name] for x in group["samples"]]).double()
                others = torch.cat([scores[:i], scores[i + 1 :]])
                sums[-1] += weight * (scores[i] - others.mean()) / spread_of(scores, others)
    wanted = (torch.stack(sums) - torch.stack(sums).mean()) / torch.stack(sums).std()
    ours = [sample["advantage"] for group in groups for sample in group["samples"]]
    assert ours == pytest.approx(wanted.tolist(), abs=1e-5)
