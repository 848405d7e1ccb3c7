"""The planner against what the engine measures, and its remedies against the recipe loader."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import recipe_sweep
from launches import command
from processes import Job
from published_shapes import MODELS, QWEN3_30B
from test_layouts import EIGHT_EXPERTS, ODD_HEADS, SHARDED, TWO_NODES, domains_of, layout
from test_recipe import NEMO, needs_nemo

import samestep
from samestep._models.hub import find_shape
from samestep._native import engine
from samestep._recipe import load
from samestep._run.prediction import predict
from samestep._run.preparation import engine_config

RECIPE = Path(__file__).parents[2] / "recipes/performance/qwen3-30b-a3b-h100.yaml"
# Packing pads a weight's outputs to a whole panel, which the plan leaves out.
ROUND = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
SPARSE = ROUND | EIGHT_EXPERTS | {"moe_intermediate_size": 256}
HYBRID = ROUND | {"moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 256}
SHAPES = {"llama": ROUND, "qwen3_moe": SPARSE, "nemotron_nano_moe": HYBRID}
STATE = "weights", "reference", "sampler_weights", "masters", "moments", "gradients"
LORA = "policy.dtensor_cfg.lora_cfg.enabled=true", "policy.dtensor_cfg.lora_cfg.dim=64"
APART = (
    "policy.generation.colocated.enabled=false",
    "policy.generation.colocated.resources.gpus_per_node=1",
)
UNPACKED = ("policy.sequence_packing.enabled=false",)


def plan_for(work, ranks, *overrides, **facts):
    recipe = load(work.recipe, [f"cluster.gpus_per_node={ranks}", *overrides])
    config = json.dumps(engine_config(recipe, find_shape(str(work.model), recipe.locate), "cpu"))
    return json.loads(engine.plan(config, ranks, ranks, json.dumps(facts)))


def last_step(pool, work, ranks, *overrides):
    overrides = "grpo.max_num_steps=1", *overrides
    if ranks == 1:
        return work.train(*overrides).metrics[-1]
    rows = pool.train(
        work, ranks, *overrides, env={r: {"LOCAL_WORLD_SIZE": ranks} for r in range(4)}
    )[0]
    assert isinstance(rows, list), rows
    return rows[-1]


@pytest.fixture(scope="module")
def plan_30b(tmp_path_factory):
    """On cards of so many GiB, from config.json alone."""
    folder = tmp_path_factory.mktemp("config_only")
    (folder / "config.json").write_text(json.dumps(QWEN3_30B | {"max_position_embeddings": 40960}))

    def plan(gib, *overrides):
        plain = "policy.activation_checkpointing=false"
        recipe = load(RECIPE, [f"cluster.memory_per_rank_gib={gib}", plain, *overrides])
        return predict(recipe, find_shape(str(folder), recipe.locate), "cuda", 8, None)

    return plan


@pytest.mark.parametrize(
    ("family", "ranks", "overrides"),
    [
        ("llama", 1, ()),
        ("llama", 1, LORA),
        ("llama", 1, ("policy.generation.quantisation.format=mxfp8",)),
        ("llama", 4, layout(pipeline=2)),
        ("llama", 4, layout(tensor=4)),
        ("llama", 3, APART),
        ("llama", 4, (*layout(context=2), SHARDED)),
        ("qwen3_moe", 4, (*layout(expert=2), *layout("policy.generation", tensor=2, expert=1))),
        ("qwen3_moe", 4, TWO_NODES),
        ("qwen3_moe", 4, layout(tensor=2, expert=2, expert_tensor=2)),
        ("qwen3_moe", 4, (*layout(expert=2), "policy.defer_grad_sync=true")),
        ("qwen3_moe", 2, (*layout(expert=2), *LORA)),
        ("nemotron_nano_moe", 2, layout(tensor=2)),
    ],
)
def test_state_and_checkpoint_are_as_predicted(
    pool, models, new_workspace, family, ranks, overrides
):
    work = new_workspace(models(family, **SHAPES[family]))
    plan = plan_for(work, ranks, *overrides)
    measured = last_step(pool, work, ranks, *overrides)
    parts = plan["roles"]["trainer"]["phases"]["update"]
    state = sum(parts.get(name, 0) for name in STATE)
    assert state == pytest.approx(measured["memory/model_state_bytes"], rel=0.02)
    sampling = plan["roles"].get("sampler", plan["roles"]["trainer"])["phases"]["sampling"]
    sampled = sampling.get("sampler_weights") or sampling["weights"]
    assert sampled <= measured["memory/sampler_weight_bytes"] < 1.1 * sampled
    saved = sum(path.stat().st_size for path in work.checkpoints.rglob("*.safetensors"))
    assert plan["checkpoint"]["bytes"] == pytest.approx(saved, rel=0.01)


def test_bytes_across_domains_are_as_predicted(pool, models, new_workspace):
    work = new_workspace(models("qwen3_moe", **SPARSE))
    overrides = (
        *layout(expert=4),
        *TWO_NODES,
        *domains_of(2),
        *("policy.generation.ignore_eos=true", "policy.generation.max_new_tokens=32"),
    )
    measured = last_step(pool, work, 4, *overrides)
    tokens = round(measured["train/mean_prompt_length"])
    plan = plan_for(
        work, 4, *overrides, shortest_prompt_tokens=tokens, longest_prompt_tokens=tokens
    )
    crossing = plan["cross_domain_bytes_per_step"]["experts"]
    assert crossing == pytest.approx(measured["moe/cross_domain_bytes"], rel=0.15)


def test_the_peak_is_as_predicted_where_activations_are_most_of_it(models, new_workspace, launch):
    work = new_workspace(models("llama", num_hidden_layers=8, intermediate_size=4096))
    rows = [{"input": f"{i:02} " + "?!" * 80} for i in range(36)]
    (work.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = (
        *("grpo.max_num_steps=1", "grpo.num_prompts_per_step=36", "cluster.device=cpu"),
        *("policy.max_total_sequence_length=512", "policy.sequence_packing.train_mb_tokens=8192"),
        *("policy.generation.ignore_eos=true", "env.python.reward=rewards.py:id_sum"),
    )
    # The plan counts the interpreter and its libraries, so neither process may be a fork.
    planning = [sys.executable, "-m", "samestep", "plan", work.recipe, *overrides, "--json"]
    plan = json.loads(subprocess.check_output(planning, cwd=work.folder))
    job = launch(command(work, *overrides), work, kind=Job)
    assert job.wait() == 0, job.said
    parts = plan["roles"]["trainer"]["phases"]["training"]
    assert parts["activations"] > plan["peak_bytes_per_rank"] / 2
    measured = work.log()[-1]["memory/peak_bytes"]
    assert plan["peak_bytes_per_rank"] == pytest.approx(measured, rel=0.15)


def test_thousands_of_ranks_are_planned_from_the_config_alone(plan_30b):
    plans = [plan_30b(80, f"cluster.num_nodes={nodes}") for nodes in (4, 512)]
    assert plans[0]["parameters"] == 30_532_122_624  # As published.
    few, many = (plan["roles"]["trainer"]["phases"]["update"] for plan in plans)
    assert few["masters"] * 32 == pytest.approx(4 * plans[0]["parameters"], rel=1e-3)
    assert many["masters"] * 4096 == pytest.approx(4 * plans[0]["parameters"], rel=0.05)
    assert few["weights"] == many["weights"]


def test_hybridep_needs_no_more_under_any_routing(plan_30b):
    fit = plan_30b(79)["fit"]
    assert (fit["verdict"], fit["skewed_bytes"]) == ("fits", fit["needed_bytes"])


@needs_nemo
@pytest.mark.parametrize(
    ("name", "model"),
    [("qwen3-30ba3b-4n8g", "Qwen3-30B-A3B"), ("nemotron3-super-120BA12B-32n8g", "Super-120B")],
)
def test_nemos_headline_recipes_fit_unchanged(tmp_path, name, model):
    config = MODELS[model][1] | {"max_position_embeddings": 40960}
    (tmp_path / "config.json").write_text(json.dumps(config))
    recipe = load(next(NEMO.rglob(f"grpo-{name}.yaml")), ["cluster.memory_per_rank_gib=79"])
    plan = predict(recipe, find_shape(str(tmp_path), recipe.locate), "cuda", 8, None)
    assert plan["fit"]["needed_bytes"] < 79 * 2**30
    assert not any("only to rounding" in notice for notice in plan["notices"])
    once = 4 * plan["parameters"] * (recipe.cluster["num_nodes"] - 1)
    assert 0 < plan["cross_domain_bytes_per_step"]["gradients"] <= 1.001 * once


def test_the_predicted_time_follows_the_work_and_the_hardware(plan_30b):
    def phases(*overrides):
        return plan_30b(79, *overrides)["predicted_step_time"]["phases"]

    usual, slow_network = phases(), phases("cluster.hardware.network_gb_s=4")
    assert slow_network["training"]["network"] == pytest.approx(10 * usual["training"]["network"])
    assert slow_network["training"]["compute"] == usual["training"]["compute"]
    # 3.04 billion parameters are in a token's products, and attention adds half as much again.
    flops = 32 * 500e12 * usual["training"]["compute"]
    assert 1.2 < flops / (6 * 3.04e9 * 2048 * 4096) < 1.8


@pytest.mark.parametrize(
    ("trainer", "sampler", "cause"),
    [(2, 6, "into uneven shards"), (3, 6, "not a power of two"), (1, 6, None)],
)
def test_the_plan_says_when_tensor_sizes_cannot_agree(
    models, new_workspace, trainer, sampler, cause
):
    work = new_workspace(models("llama", **ODD_HEADS))
    plan = plan_for(work, 6, *layout(tensor=trainer), *layout("policy.generation", tensor=sampler))
    said = [notice for notice in plan["notices"] if "agree only to rounding" in notice]
    assert [cause in notice for notice in said] == ([True] if cause else [])


@needs_nemo
def test_the_sweep_gives_each_recipe_a_verdict_and_its_reason(tmp_path):
    folder = tmp_path / "Qwen/Qwen3-30B-A3B"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(QWEN3_30B | {"max_position_embeddings": 40960}))
    verdict, reason = recipe_sweep.judge(next(NEMO.rglob("grpo-qwen3-30ba3b-4n8g.yaml")), tmp_path)
    assert verdict.startswith("fits") and "GiB of 79.00 GiB" in reason
    assert recipe_sweep.judge(next(NEMO.rglob("*super*.yaml")), tmp_path)[0] == "model not found"
    (tmp_path / "grpo.yaml").write_text("policy: {modle_name: x}")
    assert recipe_sweep.judge(tmp_path / "grpo.yaml", tmp_path)[0] == "refused"


def test_fault_a_run_that_uneven_routing_would_end_is_known_before_it_starts(plan_30b):
    all_to_all = "policy.moe_dispatcher=alltoall", "policy.offload=false"
    roomy = plan_30b(1000, *all_to_all)["fit"]
    assert roomy["verdict"] == "fits"
    assert roomy["remedies"] == []
    least, needed, skewed = (
        roomy[f"{name}_bytes"] / 2**30 for name in ("least", "needed", "skewed")
    )
    for gib, verdict in {
        (needed + skewed) / 2: "not_if_skewed",
        (least + needed) / 2: "not_at_longest",
        least - 1: "no",
    }.items():
        fit = plan_30b(gib, *all_to_all)["fit"]
        assert fit["verdict"] == verdict
        assert fit["remedies"]


def test_hybridep_takes_over_only_where_alltoall_could_run_out_of_memory(plan_30b):
    unnamed = "policy.moe_dispatcher=null"
    tight, roomy = plan_30b(79, unnamed), plan_30b(1000, unnamed)
    assert tight["falls_back_to_hybridep"] and tight["fit"]["verdict"] == "fits"
    assert "HybridEP will dispatch" in tight["notices"][-1]
    assert not roomy["falls_back_to_hybridep"]
    assert plan_30b(79, "policy.moe_dispatcher=alltoall")["fit"]["verdict"] == "not_if_skewed"


def test_a_run_takes_the_dispatcher_that_the_plan_fell_back_to(work, monkeypatch):
    def falling_back(*arguments):
        return predict(*arguments) | {"falls_back_to_hybridep": True}

    def stop(config, *_):
        raise samestep.RunError(json.loads(config)["parallel"]["dispatcher"])

    monkeypatch.setattr("samestep._run.prediction.predict", falling_back)
    monkeypatch.setattr(engine, "Run", stop)
    with pytest.raises(samestep.RunError, match="hybridep"):
        work.train()


@pytest.mark.parametrize(
    ("gib", "overrides"),
    [
        (60, ("policy.train_micro_batch_size=4",)),
        (60, ("policy.train_micro_batch_size=4", *UNPACKED)),
        (24, ()),
        (40, ("policy.moe_dispatcher=null",)),
        (24, ("policy.context_parallel_size=32",)),
        (16, ("cluster.num_nodes=1", "policy.expert_parallel_size=1")),
    ],
)
def test_each_remedy_fits_when_it_is_given_to_the_recipe(plan_30b, gib, overrides):
    fit = plan_30b(gib, *overrides)["fit"]
    assert fit["verdict"] != "fits"
    assert fit["remedies"]
    for remedy in fit["remedies"]:
        mended = plan_30b(gib, *overrides, *remedy["overrides"])["fit"]
        warned = "routing may still" in remedy["note"]
        assert mended["verdict"] == ("not_if_skewed" if warned else "fits"), remedy
        assert mended["needed_bytes"] == pytest.approx(remedy["needed_bytes"], rel=0.01), remedy


def test_the_ranks_of_a_host_share_its_memory(work):
    alone = plan_for(work, 1, runtime_bytes=2**29, memory_bytes_per_rank=2**30)["fit"]
    four = plan_for(work, 4, runtime_bytes=2**29, memory_bytes_per_rank=2**28)["fit"]
    assert (alone["verdict"], four["verdict"]) == ("fits", "no")
    assert four["memory_bytes"] == 2**30
    assert four["needed_bytes"] == pytest.approx(4 * alone["needed_bytes"], rel=0.01)
    from_a_notebook = plan_for(work, 4, runtime_bytes=2**33, memory_bytes_per_rank=2**32)["fit"]
    assert from_a_notebook["verdict"] == "fits"


def test_disk_is_for_the_checkpoints_kept_and_the_one_being_written(work):
    every_step = "grpo.max_num_steps=100", "checkpointing.save_period=1"
    by_age = *every_step, "checkpointing.metric_name=null", "checkpointing.keep_top_k=2"
    checkpoint = plan_for(work, 1, *by_age)["checkpoint"]
    assert checkpoint["disk_bytes"] == 3 * checkpoint["bytes"]
    unbounded = plan_for(work, 1, *every_step, "checkpointing.keep_top_k=null")["checkpoint"]
    assert unbounded["disk_bytes"] is None
    assert plan_for(work, 1, "checkpointing.enabled=false")["checkpoint"] is None
