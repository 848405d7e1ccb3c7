"""Whole runs on a second device, against the same runs on the CPU, both on the portable kernels.

The device, in tests/device, refuses operands from the CPU, and faults if the host reads its memory.
"""

import json
import runpy
from pathlib import Path

import pytest
from rank_pool import RankPool
from test_deployments import apart
from test_layouts import (
    COMMON,
    FP32,
    HYBRID,
    assert_close_state,
    assert_same_metrics,
    assert_same_rollouts,
    layout,
)
from tiny_models import load_oracle

RANK = Path(__file__).parents[1] / "device/rank.py"
SMALL = "grpo.num_prompts_per_step=2", "policy.generation.max_new_tokens=4"
TWO_STEPS = "grpo.max_num_steps=2"
ROUTERS = (
    "policy.moe_router_load_balancing_type=aux_loss",
    "policy.moe_aux_loss_coeff=0.7",
    "policy.moe_router_bias_update_rate=0.01",
    "policy.router_replay.enabled=true",
)
FP8 = "policy.generation.vllm_cfg.precision=fp8", "loss_fn.use_importance_sampling_correction=true"
MXFP8 = *FP8, "policy.generation.vllm_cfg.is_mx=true"


@pytest.fixture(scope="module")
def attempt():
    assert runpy.run_path(str(RANK))["LIBRARY"].exists(), "`make test` builds the test device"
    pool = RankPool(RANK)

    def attempt(work, ranks, *overrides, on_device=True, mib=256):
        env = {"SAMESTEP_KERNELS": "portable", "ON_TEST_DEVICE": "1" if on_device else ""}
        on_each = dict.fromkeys(range(ranks), env | {"TEST_DEVICE_MIB": mib})
        return pool.train(work, ranks, *COMMON, *SMALL, *overrides, env=on_each)

    yield attempt
    pool.stop()


@pytest.fixture
def train(attempt):
    def train(work, ranks, *overrides, on_device=True, **limit):
        for answer in attempt(work, ranks, *overrides, on_device=on_device, **limit):
            assert isinstance(answer, list), answer
            assert (answer[-1]["launches"] > 0) == on_device

    return train


@pytest.fixture
def compare(train, new_workspace):
    def compare(model, ranks, *overrides):
        work, expected = new_workspace(model), new_workspace(model)
        train(expected, ranks, *overrides, on_device=False)
        train(work, ranks, *overrides)
        assert_same_rollouts(work, expected, exact=False)
        assert_same_metrics(work.log(), expected.log())
        assert_close_state(work, expected, "exp_avg", 1e-4)
        return work

    return compare


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", ("policy.activation_checkpointing=true",)),
        ("qwen3_moe", ("policy.moe_router_load_balancing_type=seq_aux_loss", ROUTERS[1])),
        ("nemotron_nano_moe", ROUTERS),
    ],
)
def test_a_run_agrees_with_the_cpus_and_resumes(
    compare, train, new_workspace, models, family, settings
):
    whole = compare(models(family), 1, FP32, TWO_STEPS, *settings)
    resumed = new_workspace(models(family))
    train(resumed, 1, FP32, *settings)
    train(resumed, 1, FP32, TWO_STEPS, *settings)
    assert resumed.saved_steps() == [1, 2]
    assert resumed.state_bytes() == whole.state_bytes()
    exported = load_oracle(whole.checkpoints / "step_2/model").lm_head.weight
    assert exported.equal(whole.state()["lm_head.weight"])


@pytest.mark.parametrize("settings", [(), FP8, MXFP8], ids=["bfloat16", "fp8", "mxfp8"])
def test_rounded_rollouts_agree(compare, models, settings):
    compare(models("qwen3_moe"), 1, *settings)


def test_adapters_agree(compare, models):
    lora = "policy.dtensor_cfg.lora_cfg.enabled=true", "policy.lr=0.1", "policy.adam_eps=1.0"
    compare(models("qwen3_moe"), 2, *lora, *apart(1), FP32, TWO_STEPS)


LAYOUTS = {
    "alltoall": ("qwen3_moe", layout(expert=2)),
    "hybridep": ("qwen3_moe", (*layout(expert=2), *HYBRID)),
    "tensor": ("nemotron_nano_moe", (*layout(tensor=2), FP32)),
    "entropy": ("qwen3", (*layout(tensor=2), FP32, "loss_fn.entropy_bonus=0.5")),
    "pipeline": ("llama", layout(pipeline=2)),
    "apart": ("qwen3_moe", (*apart(1), FP32, TWO_STEPS)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_agree(compare, models, name):
    family, placement = LAYOUTS[name]
    compare(models(family), 2, *placement)


def test_a_sequence_that_overflows_one_device_trains_on_four_context_ranks(
    attempt, train, new_workspace, models
):
    model = models("qwen3", intermediate_size=1024, max_position_embeddings=1024)
    settings = (
        *("policy.max_total_sequence_length=1024", "policy.logprob_chunk_size=64"),
        *("grpo.num_prompts_per_step=1", "grpo.num_generations_per_prompt=2"),
        *("policy.generation.max_batch_tokens=64", "policy.generation.cache_tokens=1024"),
        "env.python.reward=rewards.py:id_sum",
    )
    alone, split = new_workspace(model), new_workspace(model)
    for work in (alone, split):
        (work.folder / "rows.jsonl").write_text(json.dumps({"input": "abc" * 250, "output": "a"}))
    [refusal] = attempt(alone, 1, *settings, mib=40)
    assert "out of memory" in refusal
    train(split, 4, *settings, *layout(context=4), mib=40)
    assert split.log()[0]["train/grad_norm"] > 0
