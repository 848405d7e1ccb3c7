"""Every layout against one rank, in real processes. test_gradients.py checks that rank."""

import functools
import shutil
from unittest import mock

import pytest
import torch
from autocast import autocast_error, distance, rounds_gradients
from rank_pool import with_logprobs
from tiny_models import FAMILIES, load_oracle
from workspace import Workspace, series

from samestep._run.reporter import Reporter

# Samples of all lengths, in many micro-batches. Adam's first moment is then the raw gradient.
COMMON = (
    "grpo.max_num_steps=1",
    "grpo.num_prompts_per_step=3",
    "policy.max_grad_norm=null",
    f"policy.generation.stop_token_ids={list(range(0, 261, 7))}",
    "policy.generation.top_p=0.9",
    "policy.sequence_packing.train_mb_tokens=48",
    "policy.logprob_chunk_size=5",
)
FP32 = "policy.precision=float32"
# For a test that holds two splits of a batch to the rounding of FP32.
UNROUNDED = (FP32,) if rounds_gradients() else ()
HYBRID = "policy.moe_dispatcher=hybridep", "policy.hybridep.chunk_tokens=16"
EIGHT_EXPERTS = {"num_local_experts": 8}
SHARDED = "policy.shard_weights=true"
TWO_NODES = "cluster.gpus_per_node=2", "cluster.num_nodes=2"
MANY_EXPERTS = {"num_local_experts": 24, "num_experts_per_tok": 8}


def layout(section="policy", **sizes):
    return tuple(f"{section}.{name}_parallel_size={size}" for name, size in sizes.items())


def domains_of(ranks):
    return (*HYBRID, f"policy.hybridep.ranks_per_domain={ranks}")


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    @functools.cache
    def train(model, *overrides):
        work = Workspace(tmp_path_factory.mktemp("alone"), model)
        with mock.patch.object(
            Reporter, "_describe_sample", with_logprobs(Reporter._describe_sample)
        ):
            work.train(*COMMON, *overrides)
        return work

    return train


@pytest.fixture
def compare(pool, one_rank, new_workspace):
    """Trains in a layout and on one rank, and returns the first's metrics."""

    def train(model, ranks, placement, settings, exact):
        expected, work = one_rank(model, *settings), new_workspace(model)
        on_one_host = {rank: {"LOCAL_WORLD_SIZE": ranks} for rank in range(ranks)}
        answers = pool.train(work, ranks, *COMMON, *settings, *placement, env=on_one_host)
        assert isinstance(answers[0], list), answers[0]
        assert all(answer == answers[0] for answer in answers)
        assert_same_rollouts(work, expected, exact)
        if exact or "policy.train_global_batch_size=6" not in settings:
            assert answers[0][0]["train/max_logprob_gap"] == 0
        return work, expected, answers[0]

    def compare(model, ranks, placement, settings=(), exact=True):
        if UNROUNDED and FP32 not in settings:
            work, expected, _ = train(model, ranks, placement, settings, exact)
            error = distance(work.state("exp_avg"), expected.state("exp_avg"))
            assert error <= autocast_error(model)
            settings = *settings, FP32
        work, expected, metrics = train(model, ranks, placement, settings, exact)
        assert_same_metrics(metrics, expected.log())
        assert_close_state(work, expected, "exp_avg", 1e-5 if exact else 1e-4)
        return metrics

    return compare


def assert_same_rollouts(work, expected, exact):
    groups = zip(work.log("rollouts.jsonl"), expected.log("rollouts.jsonl"), strict=True)
    for ours, theirs in groups:
        for sample, wanted in zip(ours["samples"], theirs["samples"], strict=True):
            assert sample["token_ids"] == wanted["token_ids"]
            tolerance = 0 if exact and ours["step"] == 1 else 1e-4
            assert sample["logprobs"] == pytest.approx(wanted["logprobs"], rel=0, abs=tolerance)


def assert_same_metrics(rows, expected_rows):
    for row, expected in zip(rows, expected_rows, strict=True):
        for name, value in expected.items():
            if name.startswith(("train/", "moe/", "validation/")):
                assert row[name] == pytest.approx(value, rel=1e-4, abs=1e-4), name


def assert_close_state(work, expected, stem, tolerance):
    ours, theirs = work.state(stem), expected.state(stem)
    assert ours.keys() == theirs.keys()
    assert any(tensor.any() for tensor in theirs.values())
    for name, wanted in theirs.items():
        assert (ours[name] - wanted).norm() <= tolerance * wanted.norm() + 1e-8, name


@pytest.mark.parametrize("family", FAMILIES)
def test_data_and_pipeline_ranks_give_one_ranks_bits(compare, models, family):
    compare(models(family), 4, layout(pipeline=2))


@pytest.mark.parametrize("family", FAMILIES)
def test_tensor_ranks_give_its_gradient(compare, models, family):
    metrics = compare(models(family), 2, layout(tensor=2), (FP32,), exact=False)
    assert series(metrics, "train/max_logprob_gap") == [0]


@pytest.mark.parametrize("family", [name for name in FAMILIES if "moe" in name])
@pytest.mark.parametrize("dispatcher", [(), HYBRID], ids=["alltoall", "hybridep"])
def test_expert_ranks_give_its_bits(compare, models, family, dispatcher):
    compare(models(family), 3, (*layout(expert=3), *dispatcher))


EXPERT_LAYOUTS = {
    "alltoall": (4, layout(expert=4)),
    "one domain": (4, (*layout(expert=4), *domains_of(4))),
    "two domains": (4, (*layout(expert=4), *domains_of(2))),
    "four domains": (4, (*layout(expert=4), *domains_of(1))),
    "one chunk": (4, (*layout(expert=4), *domains_of(2), "policy.hybridep.chunk_tokens=null")),
    "context ranks": (4, (*layout(expert=4, context=2), *domains_of(2))),
    "sharded, on two nodes": (4, (*layout(expert=2), *HYBRID, SHARDED, *TWO_NODES)),
    "three ranks": (3, (*layout(expert=3), *domains_of(3))),
    "three domains": (3, (*layout(expert=3), *domains_of(1))),
    "replicated experts": (4, (*layout(expert=2), *HYBRID)),
    "deferred": (4, (*layout(expert=2), "policy.defer_grad_sync=true")),
    "pipelined": (4, (*layout(expert=2, pipeline=2), *HYBRID)),
    "checkpointed": (
        4,
        (*layout(expert=4), *domains_of(2), "policy.activation_checkpointing=true"),
    ),
    "resharded": (4, (*layout(expert=2), *layout("policy.generation", expert=4), *HYBRID)),
}


@pytest.mark.parametrize("name", EXPERT_LAYOUTS)
def test_24_experts_in_any_domains_give_its_bits(compare, models, name):
    compare(models("qwen3_moe", **MANY_EXPERTS), *EXPERT_LAYOUTS[name])


MIXED_LAYOUTS = {
    "tensor and data": ("llama", {}, 4, layout(tensor=2)),
    "copied key-value heads": ("qwen3", {}, 4, layout(tensor=4)),
    "uneven heads": (
        "llama_biases",
        {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3},
        2,
        layout(tensor=2),
    ),
    "tied across tensor stages": ("qwen2", {}, 4, layout(tensor=2, pipeline=2)),
    "whole experts under tensor ranks": ("qwen3_moe", {}, 2, layout(tensor=2, expert_tensor=1)),
    "experts within tensor ranks": (
        "qwen3_moe",
        EIGHT_EXPERTS,
        4,
        (*layout(tensor=2, expert=4), *domains_of(2)),
    ),
    "split experts": (
        "granite_moe",
        {},
        4,
        (*layout(tensor=2, expert=2, expert_tensor=2), *HYBRID),
    ),
    "split experts and tokens": ("qwen3_moe", {}, 4, layout(tensor=4, expert=2, expert_tensor=2)),
    "all three": ("nemotron_super_moe_stacked", {}, 4, layout(tensor=2, pipeline=2, expert=2)),
    "sampled without tensor ranks": (
        "llama",
        {},
        2,
        (*layout(tensor=2), *layout("policy.generation", tensor=1)),
    ),
    "trained without them": ("nemotron_nano_moe", {}, 2, layout("policy.generation", tensor=2)),
    "whole rows between layers": (
        "nemotron_super_moe_stacked",
        {},
        4,
        (*layout(tensor=2, expert=2), "policy.sequence_parallel=false"),
    ),
    "tensor and context": ("nemotron_nano_moe", {}, 4, layout(tensor=2, context=2)),
    "delta rule": ("qwen3_5_moe_stacked", {}, 4, layout(tensor=2, context=2, expert=2)),
    "a norm of copied heads": ("olmo3", {}, 4, layout(tensor=4)),
    "windows": ("gemma3", {}, 4, layout(tensor=2, context=2)),
    "sinks and experts' biases": (
        "gpt_oss_moe_stacked",
        {},
        4,
        layout(tensor=2, context=2, expert=2, expert_tensor=2),
    ),
    "latent attention": ("deepseek_moe", {}, 4, layout(tensor=2, context=2, expert=2)),
    "carried across tensor stages": ("gemma4", {}, 4, layout(tensor=2, pipeline=2)),
    "carried on context ranks": (
        "gemma4",
        {},
        4,
        (*layout(context=2, pipeline=2), SHARDED, "policy.activation_checkpointing=true"),
    ),
    "copied heads on two nodes": ("qwen3", {}, 4, (*layout(tensor=2), SHARDED, *TWO_NODES)),
}


@pytest.mark.parametrize("name", MIXED_LAYOUTS)
def test_layouts_combine(compare, models, name):
    family, changes, ranks, placement = MIXED_LAYOUTS[name]
    compare(models(family, **changes), ranks, placement, (FP32,), exact=False)


KINDS = "llama_biases", "qwen3_moe", "nemotron_super_moe_stacked"
DATA_LAYOUTS = {
    "context": layout(context=4),
    "context and pipeline": (*layout(context=2, pipeline=2), SHARDED),
    "sharded": (SHARDED, "policy.activation_checkpointing=true"),
    "two nodes": TWO_NODES,
    "deferred on two nodes": (*TWO_NODES, "policy.defer_grad_sync=true", "policy.offload=true"),
}


@pytest.mark.parametrize("name", DATA_LAYOUTS)
@pytest.mark.parametrize("family", KINDS)
def test_split_sequences_and_sharded_weights_give_one_ranks_bits(compare, models, family, name):
    compare(models(family), 4, DATA_LAYOUTS[name])


def test_context_ranks_beyond_the_heads_wait(compare, models):
    compare(models("qwen2", num_attention_heads=2, num_key_value_heads=1), 3, layout(context=3))


ODD_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
LORA = "policy.dtensor_cfg.lora_cfg.enabled=true"


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "trainer", "sampler", "more"),
    [
        ("llama_biases", ODD_HEADS, 2, 2, 1, ()),
        ("llama_biases", ODD_HEADS, 3, 1, 3, (SHARDED,)),
        ("qwen3", {}, 4, 1, 4, (LORA,)),
        ("qwen2", {}, 4, 4, 2, ()),
        ("granite_moe", {}, 2, 2, 1, ()),
        ("olmo3", {}, 4, 4, 2, ()),
        ("gemma4", {}, 2, 2, 1, ()),
        ("gemma4_moe_stacked", {}, 2, 1, 2, (SHARDED,)),
        ("deepseek_moe", {}, 2, 1, 2, (LORA,)),
        ("qwen3_5_moe_stacked", {}, 4, 1, 2, (*layout(context=4), SHARDED, LORA)),
        ("qwen3_moe", EIGHT_EXPERTS, 4, 2, 4, ()),
        ("qwen3_moe", EIGHT_EXPERTS, 4, 1, 2, (*layout(expert=4), *domains_of(2), LORA)),
        ("nemotron_super_moe_stacked", {}, 4, 2, 1, layout(context=2)),
        ("nemotron_nano_moe", {}, 4, 1, 2, layout(pipeline=2)),
    ],
)
def test_a_sampler_of_another_tensor_size_has_no_gap(
    pool, new_workspace, models, family, changes, ranks, trainer, sampler, more
):
    """In BF16, and after a refit, when adapters are no longer zero."""
    sizes = *layout(tensor=trainer), *layout("policy.generation", tensor=sampler)
    work = new_workspace(models(family, **changes))
    metrics = pool.train(work, ranks, *COMMON, *sizes, *more, "grpo.max_num_steps=2")[0]
    assert isinstance(metrics, list), metrics
    assert series(metrics, "train/max_logprob_gap") == [0, 0]
    assert all(series(metrics, "train/grad_norm"))


@pytest.mark.parametrize(
    ("family", "changes", "trainer", "sampler"),
    [("llama_biases", ODD_HEADS, 2, 1), ("qwen3_moe", EIGHT_EXPERTS, 2, 4)],
)
def test_a_trainer_that_adds_the_samplers_segments_gives_one_ranks_gradient(
    compare, models, family, changes, trainer, sampler
):
    sizes = *layout(tensor=trainer), *layout("policy.generation", tensor=sampler)
    compare(models(family, **changes), max(trainer, sampler), sizes, (FP32,), exact=False)


def test_in_bf16_tensor_ranks_agree_with_themselves(pool, work):
    metrics = pool.train(work, 4, *COMMON, *layout(tensor=4), "grpo.max_num_steps=3")[0]
    assert series(metrics, "train/max_logprob_gap") == [0, 0, 0]


@pytest.mark.parametrize(
    "stages",
    [
        (4, layout(pipeline=4)),
        (2, (*layout(pipeline=2), "policy.num_layers_in_first_pipeline_stage=4")),
        (3, (*layout(pipeline=3), "policy.num_layers_in_last_pipeline_stage=3")),
    ],
)
def test_uneven_stages(compare, models, stages):
    compare(
        models("nemotron_nano_moe"),
        *stages,
        ("policy.sequence_packing.train_mb_tokens=1", "grpo.num_prompts_per_step=6"),
    )


@pytest.mark.parametrize("balance", ["aux_loss", "seq_aux_loss"])
@pytest.mark.parametrize(
    "placement",
    [
        layout(expert=2, pipeline=2),
        (*layout(tensor=2, expert=2), *HYBRID),
        (*layout(context=2, expert=2), SHARDED, *HYBRID),
    ],
)
def test_two_rollouts_of_two_updates_with_all_that_steers_routers(
    compare, models, balance, placement
):
    settings = (
        *(FP32, "grpo.max_num_steps=2", "policy.train_global_batch_size=6"),
        *("policy.lr=0.3", "policy.adam_eps=1.0", "policy.max_grad_norm=0.5"),
        *(f"policy.moe_router_load_balancing_type={balance}", "policy.moe_aux_loss_coeff=0.7"),
        *("policy.moe_router_bias_update_rate=0.01", "policy.router_replay.enabled=true"),
    )
    compare(models("nemotron_nano_moe"), 4, placement, settings, exact=False)


@pytest.mark.parametrize(
    "placement",
    [
        layout(expert=4),
        (*layout(expert=4), *domains_of(2)),
        layout(pipeline=2),
        (*layout(context=2), SHARDED),
    ],
)
def test_fault_ranks_with_no_sample_and_experts_with_no_token_join_every_exchange(
    compare, models, placement
):
    model = models("qwen3_moe", num_local_experts=64, num_experts_per_tok=1)
    settings = (
        "grpo.num_prompts_per_step=1",
        "grpo.num_generations_per_prompt=2",
        "env.python.reward=rewards.py:id_sum",
    )
    metrics = compare(model, 4, placement, settings)
    assert metrics[0]["moe/idle_expert_fraction"] > 0.5


def test_samples_without_advantage_validation_and_stop_strings(compare, models):
    settings = (
        *("env.python.reward=rewards.py:first_is_low", "loss_fn.reference_policy_kl_penalty=0"),
        *("data.train.split_validation_size=5", "grpo.val_period=1"),
        "policy.generation.stop_strings=[a,b,c,d,e,f,g,h]",
    )
    metrics = compare(models("qwen3_moe"), 3, layout(expert=3), settings)
    assert "validation/accuracy" in metrics[0]


def test_ranks_agree_on_one_kernel_set(pool, new_workspace, models):
    model = models("nemotron_nano_moe")
    work, expected = new_workspace(model), new_workspace(model)
    settings = (
        *COMMON,
        FP32,
        "grpo.num_prompts_per_step=1",
        "grpo.num_generations_per_prompt=2",
        "env.python.reward=rewards.py:id_sum",
    )
    metrics = pool.train(
        work, 3, *settings, *layout(expert=3), *HYBRID, env={2: {"SAMESTEP_KERNELS": "portable"}}
    )[0]
    assert 0 < metrics[0]["train/max_logprob_gap"] < 1e-4  # Only the portable ops leave a gap.
    expected.train(*settings)
    assert_close_state(work, expected, "exp_avg", 1e-4)


def test_a_checkpoint_resumes_under_any_layout(pool, one_rank, new_workspace, models):
    model = models("nemotron_nano_moe")
    settings = FP32, "policy.lr=0.03", "policy.adam_eps=1.0"
    work = new_workspace(model)
    journey = [
        (4, layout(tensor=2, pipeline=2)),
        (3, layout(expert=3)),
        (1, ()),
        (4, (*layout(context=2), *layout("policy.generation", tensor=2), SHARDED)),
    ]
    for step, (ranks, placement) in enumerate(journey, 1):
        overrides = *COMMON, *settings, f"grpo.max_num_steps={step}", *placement
        pool.train(work, ranks, *overrides) if ranks > 1 else work.train(*overrides)
        files = list(work.checkpoints.glob(f"step_{step}/state/master*.safetensors"))
        assert len(files) == ranks
    expected = one_rank(model, *settings, "grpo.max_num_steps=4")
    assert_same_metrics(work.log(), expected.log())
    for stem in ("master", "exp_avg", "exp_avg_sq"):
        assert_close_state(work, expected, stem, 1e-4)
    ours, theirs = (load_oracle(each.checkpoints / "step_4/model") for each in (work, expected))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(pool, new_workspace, models):
    unbroken, resumed = (new_workspace(models("qwen3_moe")) for _ in range(2))
    placement = *layout(tensor=2, expert=2), *HYBRID
    pool.train(unbroken, 4, *placement)
    pool.train(resumed, 4, *placement, "grpo.max_num_steps=1")
    pool.train(resumed, 4, *placement)
    assert resumed.saved_steps() == [1, 3]
    assert resumed.state_bytes() == unbroken.state_bytes()


@pytest.mark.parametrize(
    ("placement", "most"),
    [((), 0.38), (layout(tensor=4), 0.26), (layout(expert=4), 0.27), (layout(pipeline=4), 0.38)],
    ids=["data", "tensor", "expert", "pipeline"],
)
def test_model_state_falls_with_the_ranks(pool, one_rank, new_workspace, models, placement, most):
    """Data ranks each keep the weights, 2 of 18 bytes, and a pipeline's sampler keeps them too."""
    # A quarter of this width fills whole panels under every instruction set, so none pads it.
    model = models(
        "qwen3_moe", num_local_experts=32, num_hidden_layers=8, moe_intermediate_size=128
    )
    no_reference = "loss_fn.reference_policy_kl_penalty=0"
    whole = one_rank(model, no_reference).log()[0]["memory/model_state_bytes"]
    parameters = load_oracle(model).num_parameters()
    assert whole == pytest.approx(16 * parameters, rel=0.02)  # Alone, a rank splits its masters.
    metrics = pool.train(new_workspace(model), 4, *COMMON, no_reference, *placement)[0]
    assert whole / 4 <= metrics[0]["memory/model_state_bytes"] <= most * 18 * parameters


def test_hybridep_sends_fewer_rows_through_buffers_that_no_routing_grows(
    pool, new_workspace, models
):
    model = models(
        "qwen3_moe", num_local_experts=128, num_experts_per_tok=8, moe_intermediate_size=8
    )
    settings = *layout(expert=4), *TWO_NODES
    alltoall, hybrid = (
        pool.train(
            new_workspace(model),
            4,
            *settings,
            *dispatcher,
            env={r: {"LOCAL_WORLD_SIZE": 4} for r in range(4)},
        )[0]
        for dispatcher in ((), domains_of(2))
    )
    assert alltoall[0]["moe/cross_domain_rows"] > 3.5 * hybrid[0]["moe/cross_domain_rows"] > 0
    assert alltoall[0]["moe/cross_domain_bytes"] > 2 * hybrid[0]["moe/cross_domain_bytes"]
    # FP32 sums that leave and arrive, for a chunk of 16 tokens from each of 4 ranks.
    most = 2 * 4 * 16 * load_oracle(model).config.hidden_size * 4
    assert max(series(hybrid, "moe/dispatch_buffer_bytes")) <= most
    assert max(series(alltoall, "moe/dispatch_buffer_bytes")) > most


@pytest.mark.parametrize(
    ("family", "ranks", "placement", "cause"),
    [
        ("llama", 3, layout(tensor=3), "policy.tensor_parallel_size is 3, but above the model's 2"),
        ("llama", 3, layout(pipeline=3), "the model has 2 layers, and a stage needs one"),
        ("llama", 2, layout(expert=2), "the model has no experts"),
        (
            "llama",
            2,
            (*layout(pipeline=2), "policy.num_layers_in_last_pipeline_stage=2"),
            "leave 0",
        ),
        ("qwen3_moe", 4, layout(expert=4), "must divide the model's 6 experts"),
        ("nemotron_dense", 4, layout("policy.generation", tensor=4), "only 2 groups"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_weights_load(
    pool, new_workspace, models, tmp_path, family, ranks, placement, cause
):
    model = shutil.copytree(models(family), tmp_path / "model")
    weights = model / "model.safetensors"
    header = 8 + int.from_bytes(weights.read_bytes()[:8], "little")
    weights.write_bytes(weights.read_bytes()[:header].ljust(weights.stat().st_size, b"\xff"))  # NaN
    work = new_workspace(model)
    for answer in pool.train(work, ranks, *placement):
        assert answer.startswith("InputError") and cause in answer
    assert not work.checkpoints.exists()
    assert "holds NaN" in pool.train(work, ranks)[-1]


@pytest.mark.parametrize("family", ["nemotron_nano_moe", "nemotron_super_moe_stacked"])
def test_a_shared_expert_keeps_no_gap_where_tensor_ranks_split_the_tokens(
    pool, new_workspace, models, family
):
    long = "policy.max_total_sequence_length=192", "policy.generation.max_new_tokens=150"
    settings = *long, "policy.generation.ignore_eos=true", "grpo.max_num_steps=1"
    [row] = pool.train(new_workspace(models(family)), 2, *settings, *layout(tensor=2, expert=2))[0]
    assert row["train/max_logprob_gap"] == 0
