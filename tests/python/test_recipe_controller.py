"""The keys of the single controller and of the data plane."""

import pytest
import test_recipe
from test_recipe import CORRECTED, assert_loads_again
from test_recipe_agents import GAME, GYM
from test_recipe_deployments import ASYNC, WITHOUT_EFFECT, split
from test_recipe_layouts import refused

PLANE = "data_plane.enabled=true"
MOONCAKE = f"{PLANE} data_plane.backend=mooncake_cpu"
ON = f"{PLANE} async_rl={{}} grpo.num_prompts_per_step=8"
APART = f"{ON} {split(1, 1)}"
S, FAILURE = "async_rl.sampler", "async_rl.rollout_failure"
STREAM = "async_rl.min_groups_for_streaming_train"
RECOMPUTE = "async_rl.recompute_kv_cache_after_weight_updates=true"
DEFAULTS = {
    "max_trajectory_age_steps": 1,
    "in_flight_weight_updates": False,
    "recompute_kv_cache_after_weight_updates": False,
    "sampler": "in_order",
    "sample_freshest_first": False,
    "min_groups_for_streaming_train": 8,
    "max_inflight_prompts": 8,
    "max_buffered_rollouts": 64,
}
LAG, IN_FLIGHT, RECOMPUTES = list(DEFAULTS)[:3]

recipe = test_recipe.recipe  # The fixture.


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        (ON, {}),
        (f"{APART} {RECOMPUTE}", {IN_FLIGHT: True, RECOMPUTES: True}),
        (f"{APART} {RECOMPUTE} {S}.max_lookahead_versions=0", {LAG: 0}),
        (f"{ON} {S}.max_lookahead_versions=9", {LAG: 9, "max_buffered_rollouts": 80}),
        (
            f"{ON} {S}={{name:weight_fifo,max_staleness_versions:3,max_lookahead_versions:2}}",
            {LAG: 3, "sampler": "weight_fifo"},
        ),
        (
            f"{APART} {S}={{name:windowed,max_staleness_versions:0,sample_freshest_first:true}}",
            {LAG: 0, IN_FLIGHT: True, "sampler": "windowed", "sample_freshest_first": True},
        ),
        (
            f"{ON} {STREAM}=2 async_rl={{max_inflight_prompts:3,max_buffered_rollouts:8}}",
            {
                "min_groups_for_streaming_train": 2,
                "max_inflight_prompts": 3,
                "max_buffered_rollouts": 8,
            },
        ),
    ],
)
def test_the_controllers_keys_reach_the_engine(recipe, tmp_path, overrides, changes):
    loaded = recipe(overrides)
    assert loaded.engine["grpo"]["async_grpo"] == DEFAULTS | changes
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    "overrides", [PLANE, f"{PLANE} async_rl=null", f"{S}=anything", f"{MOONCAKE} {ASYNC}"]
)
def test_half_a_controller_trains_as_none(recipe, tmp_path, overrides):
    loaded, plain = recipe(overrides), recipe(ASYNC if ASYNC in overrides else "")
    assert (loaded.engine, loaded.identity) == (plain.engine, plain.identity)
    assert_loads_again(loaded, tmp_path)


def test_the_stores_settings(recipe):
    assert recipe("data_plane={enabled:false,backend:other}").data_plane is None
    assert recipe(PLANE).data_plane["backend"] == "simple"
    assert recipe(
        f"{MOONCAKE} data_plane={{global_segment_size:1e8,local_buffer_size:5e7}} "
        "data_plane.mooncake_cpu.local_buffer_size=7e7 data_plane.master_address=localhost:50051"
    ).data_plane == {
        "backend": "mooncake_cpu",
        "global_segment_size": 10**8,
        "local_buffer_size": 7 * 10**7,
        "master_address": "localhost:50051",
        "metadata_server": None,
    }


@pytest.mark.parametrize(
    ("base", "name", "seconds"),
    [
        ("", "math", 5),
        (GAME, "agent", 5),
        (GYM, "nemo_gym", 7),
        ("env.math.timeout_s=9", "math", 9),
    ],
)
def test_the_controllers_deadlines_go_to_the_environments(recipe, tmp_path, base, name, seconds):
    deadlines = f"{FAILURE}.native.env_timeout_s=5 {FAILURE}.nemo_gym.rollout_timeout_s=7"
    loaded = recipe(f"{ON} {base} {deadlines}")
    assert loaded.env[name]["timeout_s"] == seconds
    assert loaded.identity == recipe(f"{ON} {base}").identity
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        *WITHOUT_EFFECT,
        (f"{S}.name=windowed", "needs data_plane.enabled"),
        (f"{ON} {S}.max_staleness_versions=2", "in_order sampler has no use"),
        (f"{ON} {S}.name=ready_first {S}.sample_freshest_first=true", "ready_first sampler has no"),
        (f"{ON} {RECOMPUTE}", "never change in flight"),
        (f"{ON} grpo.use_dynamic_sampling=true {STREAM}=1", "wait for the whole step"),
        (f"{ON} {FAILURE}.max_skipped_prompts=4", "unscored"),
        (f"{ON} {FAILURE}.nemo_gym.rollout_timeout_s=4", "no dataset"),
        (f"{ON} async_rl.generation_fleet_health.enabled=true", "ends the run"),
        ("data_plane.backend=mooncake_cpu", "switched off"),
        (f"{PLANE} data_plane.simple.num_storage_units=4", "NeMo RL's transport"),
        (f"{PLANE} data_plane.global_segment_size=4", "not Mooncake"),
        (f"{MOONCAKE} data_plane.metadata_server=P2PHANDSHAKE", "starts its own master"),
    ],
)
def test_a_key_without_effect_has_its_reason(recipe, overrides, reason):
    key = overrides.split()[-1].partition("=")[0]
    ignored = recipe(overrides).ignored
    assert list(ignored) == [key] and reason in ignored[key]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{ON} {ASYNC}", "async_grpo.enabled: excludes the single controller"),
        (f"{ON} policy.train_global_batch_size=64", "one update a step; set it to 128"),
        (f"{ON} {STREAM}=9", "at most grpo.num_prompts_per_step, 8"),
        (f"{ON} async_rl.max_buffered_rollouts=7", "at least grpo.num_prompts_per_step, 8"),
        (f"{ON} {S}.max_lookahead_versions=-1", "must be a whole number from 0"),
        (f"{ON} {S}.name=fifo", "must be in_order or weight_fifo"),
        (f"{ON} {S}={{name:custom,target:mine.Sampler,depth:2}}", "needs a custom sampler class"),
        (f"{ON} {S}={{name:ready_first,evict_stale_samples:true}}", "needs eviction"),
        (f"{ON} async_rl.max_inflight_prompt=1", "did you mean async_rl.max_inflight_prompts"),
        ("data_plane.enable=true", "did you mean data_plane.enabled"),
        (f"{MOONCAKE} data_plane.master_address=localhost", "must be host:port"),
        (f"{MOONCAKE} data_plane.local_buffer_size=0", "must be a whole number from 1"),
    ],
)
def test_what_cannot_run_is_refused_at_its_key(recipe, overrides, message):
    with refused(message):
        recipe(overrides)


def test_stale_samples_without_correction_get_a_notice(recipe):
    uncorrected = recipe(f"{ON} loss_fn.use_importance_sampling_correction=false")
    assert ["older weights" in notice for notice in uncorrected.notices] == [True]
    assert recipe(f"{ON} {CORRECTED}").notices == []
    assert recipe(f"{ON} {S}.max_lookahead_versions=0").notices == []


def test_a_resumed_run_may_change_the_limits_and_the_store_but_not_the_samples(recipe):
    limits = "async_rl={max_inflight_prompts:1,max_buffered_rollouts:9}"
    streaming = f"{APART} {STREAM}=2"
    assert recipe(streaming).identity == recipe(f"{ON} {STREAM}=3 {limits} {MOONCAKE}").identity
    assert recipe(streaming).identity == recipe(APART).identity
    variants = [
        *("grpo.num_prompts_per_step=8", APART, f"{APART} {RECOMPUTE}"),
        *(f"{APART} {S}.max_lookahead_versions=2", f"{APART} {S}.name=windowed"),
        f"{APART} {S}={{name:windowed,sample_freshest_first:true}}",
        f"{APART} {S}={{name:windowed,max_staleness_versions:2}}",
    ]
    identities = [recipe(variant).identity for variant in variants]
    assert all(identities.count(identity) == 1 for identity in identities)
