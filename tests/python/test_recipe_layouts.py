"""How a recipe spreads a run over ranks: layouts, dispatchers and HybridEP's topology."""

import re
from pathlib import Path

import pytest
from test_recipe import MEGATRON, MINIMAL, NEMO, G, M, assert_loads_again, needs_nemo

from samestep._errors import InputError
from samestep._recipe import load

PERFORMANCE = Path(__file__).parents[2] / "recipes/performance"

D, H, VLLM = "policy.dtensor_cfg", "policy.hybridep", f"{G}.vllm_cfg"
MCORE = f"{G}.mcore_generation_config"
ON_MCORE = f"{MEGATRON} {G}.backend=megatron"
TP, PP, EP, ETP, CP = (
    f"policy.{kind}_parallel_size"
    for kind in ("tensor", "pipeline", "expert", "expert_tensor", "context")
)
HYBRID = "policy.moe_dispatcher=hybridep"
FLEX = f"{MEGATRON} {M}.moe_token_dispatcher_type=flex"
RANKS = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
CHUNK = "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API"
VARIABLES = RANKS, "NVLINK_DOMAIN_SIZE", "USE_MNNVL"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def recipe(tmp_path):
    """Loads the minimal recipe on 4 nodes of 8, unless the overrides say otherwise."""
    path = tmp_path / "sums.yaml"
    path.write_text(MINIMAL + "cluster: {gpus_per_node: 8, num_nodes: 4}")
    return lambda overrides="": load(path, overrides.split())


def cluster(nodes, gpus):
    return f"cluster.num_nodes={nodes} cluster.gpus_per_node={gpus}"


def layouts(loaded):
    """The trainer's and the sampler's tensor, pipeline, expert and expert-tensor sizes."""
    parallel, names = loaded.engine["parallel"], ("tensor", "pipeline", "expert", "expert_tensor")
    return [tuple(parallel[role][name] for name in names) for role in ("trainer", "sampler")]


def domains(loaded):
    return [loaded.engine["parallel"][role]["ranks_per_domain"] for role in ("trainer", "sampler")]


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


def test_the_engine_gets_the_whole_layout(recipe, tmp_path):
    loaded = recipe(
        f"{TP}=2 {PP}=2 {EP}=8 {ETP}=2 policy.num_layers_in_last_pipeline_stage=3 {HYBRID} "
        f"{H}={{preset:h100,chunk_tokens:64}} {G}.tensor_parallel_size=1 "
        "policy.defer_grad_sync=true cluster.timeout_s=5"
    )
    trainer = {"tensor": 2, "pipeline": 2, "expert": 8, "expert_tensor": 2, "ranks_per_domain": 4}
    sampler = {"tensor": 1, "pipeline": 1, "expert": 8, "expert_tensor": 1, "ranks_per_domain": 8}
    both = {"first_stage_layers": None, "context": 1, "shard_weights": False, "domain_ranks": 8}
    assert loaded.engine["parallel"] == {
        "trainer": trainer | both | {"last_stage_layers": 3, "sequence_parallel": True},
        "sampler": sampler | both | {"last_stage_layers": None, "sequence_parallel": False},
        "sampler_ranks": 0,
        "dispatcher": "hybridep",
        "dispatcher_is_open": False,
        "chunk_tokens": 64,
        "offload": None,
        "defer_grad_sync": True,
    }
    assert loaded.cluster == {
        "device": "auto",
        "gpus_per_node": 8,
        "num_nodes": 4,
        "timeout_s": 5,
        "check_memory": True,
        "memory_per_rank_gib": None,
    }
    assert loaded.notices == [
        "32 ranks, 8 a node. Trainer: data 8, tensor 2, pipeline 2, expert 8, expert-tensor 2. "
        "Sampler: data 32, expert 8.",
        "HybridEP: ranks per domain 4 (sampler 8), domain size 8, MNNVL off.",
    ]
    assert loaded.ignored == {}
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "trainer", "sampler"),
    [
        ("", (1, 1, 1, 1), (1, 1, 1, 1)),
        (f"{TP}=2 {PP}=4", (2, 4, 1, 2), (2, 1, 1, 2)),
        (f"{TP}=2 {EP}=4", (2, 1, 4, 1), (2, 1, 4, 1)),
        (f"{TP}=4 {EP}=4 {ETP}=2", (4, 1, 4, 2), (4, 1, 4, 2)),
        (f"{TP}=4 {EP}=4 {ETP}=2 {G}.expert_parallel_size=8", (4, 1, 4, 2), (4, 1, 8, 1)),
        (f"{TP}=4 {EP}=4 {G}.expert_parallel_size=1", (4, 1, 4, 1), (4, 1, 1, 4)),
        (f"{D}={{tensor_parallel_size:2,expert_parallel_size:4}}", (2, 1, 4, 1), (2, 1, 4, 1)),
        ("policy.automodel_cfg={enabled:true,expert_parallel_size:4}", (1, 1, 4, 1), (1, 1, 4, 1)),
        (f"{D}.tensor_parallel_size=4 {TP}=1", (1, 1, 1, 1), (1, 1, 1, 1)),
        (
            f"{EP}=8 {VLLM}={{tensor_parallel_size:2,expert_parallel_size:1}}",
            (1, 1, 8, 1),
            (2, 1, 1, 2),
        ),
        (
            f"{ON_MCORE} {M}={{tensor_model_parallel_size:2,pipeline_model_parallel_size:2,"
            "expert_model_parallel_size:4,expert_tensor_parallel_size:2}",
            (2, 2, 4, 2),
            (2, 1, 4, 2),
        ),
        (
            f"{ON_MCORE} {MCORE}={{tensor_model_parallel_size:4,expert_model_parallel_size:2,"
            "expert_tensor_parallel_size:2}",
            (1, 1, 1, 1),
            (4, 1, 2, 2),
        ),
    ],
)
def test_layouts(recipe, tmp_path, overrides, trainer, sampler):
    loaded = recipe(overrides)
    assert layouts(loaded) == [trainer, sampler]
    assert_loads_again(loaded, tmp_path)


def test_backends_spell_stages_and_deferral(recipe):
    stages = f"{MEGATRON} {PP}=2 {M}.num_layers_in_first_pipeline_stage=5"
    assert recipe(stages).engine["parallel"]["trainer"]["first_stage_layers"] == 5
    assert recipe(f"{D}.defer_fsdp_grad_sync=true").engine["parallel"]["defer_grad_sync"] is True


@pytest.mark.parametrize("section", ["policy", D, M])
def test_context_ranks_are_the_trainers_alone(recipe, section):
    loaded = recipe(f"{MEGATRON * (section == M)} {section}.context_parallel_size=2")
    assert loaded.notices == ["32 ranks, 8 a node. Trainer: data 16, context 2. Sampler: data 32."]


@pytest.mark.parametrize(
    "overrides",
    [
        f"{VLLM}.pipeline_parallel_size=2",
        f"{ON_MCORE} {MCORE}.pipeline_model_parallel_size=2",
        f"{ON_MCORE} {MCORE}.context_parallel_size=2",
    ],
)
def test_some_ranks_act_as_data_parallel_ones_and_the_run_says_so(recipe, overrides):
    key = overrides.split()[-1].partition("=")[0]
    assert recipe(overrides).notices == [
        "32 ranks, 8 a node. Trainer: data 32. Sampler: data 32.",
        f"{key} is 2: those ranks act as data-parallel ones.",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            f"{TP}=3",
            f"{TP}: 3 must divide the ranks, cluster.gpus_per_node x cluster.num_nodes = 32; "
            "set it to a divisor of 32, or add ranks",
        ),
        (f"{cluster(1, 1)} {D}.tensor_parallel_size=2", "= 1; set it to 1, or add ranks"),
        (f"{TP}=8 {PP}=8", f"{PP}: 8 x {TP} 8 must divide"),
        (f"{TP}=4 {PP}=4 {CP}=4", f"{CP}: 4 x {TP} 4 x {PP} 4 must divide"),
        (f"{PP}=4 {EP}=16", f"{EP}: 16 x {PP} 4 must divide"),
        (f"{TP}=2 {ETP}=2 {EP}=32", f"{EP}: 32 x {ETP} 2 must divide"),
        (f"{TP}=2 {ETP}=4", f"{ETP}: 4 must divide the tensor-parallel size, 2"),
        (f"{MEGATRON} {M}.expert_model_parallel_size=5", ": policy.megatron_cfg.expert_model_"),
        (f"{G}.tensor_parallel_size=64", f"{G}.tensor_parallel_size: 64 must divide"),
        (f"{VLLM}.expert_parallel_size=3", f"{VLLM}.expert_parallel_size: 3 must divide"),
        (f"{VLLM}.pipeline_parallel_size=3", f"{VLLM}.pipeline_parallel_size: 3 must divide"),
        (f"{ON_MCORE} {MCORE}.expert_tensor_parallel_size=2", "the tensor-parallel size, 1"),
        (f"{TP}=0", f"{TP}: must be a whole number from 1"),
        (f"{PP}=2 policy.num_layers_in_first_pipeline_stage=0", "stage: must be a whole number"),
        ("cluster.timeout_s=0", "cluster.timeout_s: must be a number above 0"),
        (f"{EP}=2 policy.moe_dispatcher=deepep", "must be alltoall or hybridep"),
        (f"{EP}=2 {FLEX} {M}.moe_flex_dispatcher_backend=x", "must be deepep or hybridep"),
    ],
)
def test_an_impossible_layout_is_refused_at_its_key(recipe, overrides, message):
    with refused(message):
        recipe(overrides)


@pytest.mark.parametrize(
    ("overrides", "dispatcher", "notice"),
    [
        (f"{FLEX} {M}.moe_flex_dispatcher_backend=hybridep", "hybridep", "HybridEP: "),
        (f"{FLEX} {M}.moe_flex_dispatcher_backend=deepep", "alltoall", "DeepEP dispatcher runs as"),
        (FLEX, "alltoall", "DeepEP dispatcher runs as alltoall"),
        (f"{MEGATRON} {M}.moe_token_dispatcher_type=allgather", "alltoall", "allgather dispatcher"),
        (f"{MEGATRON} {M}.moe_flex_dispatcher_backend=hybridep", "alltoall", "32 ranks"),
        (f"{MEGATRON} {M}.moe_token_dispatcher_type=alltoall {HYBRID}", "hybridep", "HybridEP: "),
    ],
)
def test_megatrons_dispatchers(recipe, tmp_path, overrides, dispatcher, notice):
    loaded = recipe(f"{EP}=8 {overrides}")
    assert loaded.engine["parallel"]["dispatcher"] == dispatcher
    assert notice in loaded.notices[-1]
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"{EP}=32", [8, 8]),
        (f"{EP}=4 {G}.expert_parallel_size=1", [4, 1]),
        (f"{EP}=16 {TP}=2 {ETP}=2", [4, 4]),
        (f"{EP}=4 {cluster(2, 6)}", [2, 2]),
        (f"{EP}=2 {TP}=16 {ETP}=16", [1, 1]),
    ],
)
def test_alltoall_counts_a_node_as_a_domain(recipe, overrides, expected):
    assert domains(recipe(overrides)) == expected


@pytest.mark.parametrize(
    ("overrides", "expected", "topology"),
    [
        (f"{EP}=32", [32, 32], "domain size 72, MNNVL on"),
        (f"{EP}=128 {cluster(16, 8)}", [64, 64], "domain size 72, MNNVL on"),
        (f"{EP}=4 {cluster(2, 2)}", [2, 2], "domain size 2, MNNVL off"),
        (f"{EP}=32 {H}.preset=h100", [8, 8], "domain size 8, MNNVL off"),
        (f"{EP}=32 {H}.preset=b200", [8, 8], "domain size 8, MNNVL off"),
        (f"{EP}=32 {H}.preset=gb200 {cluster(8, 4)}", [32, 32], "domain size 72, MNNVL on"),
        (f"{EP}=12 {H}.preset=h100 {cluster(3, 8)}", [4, 4], "domain size 8"),
        (f"{EP}=16 {TP}=2 {ETP}=2 {H}.preset=h100", [4, 4], "domain size 8"),
        (f"{EP}=32 {H}={{preset:gb200,domain_size:18}}", [16, 16], "domain size 18"),
        (f"{EP}=72 {H}.ranks_per_domain=72 {cluster(18, 4)}", [72, 72], "MNNVL on"),
        (f"{EP}=8 {H}.ranks_per_domain=4 {G}.expert_parallel_size=32", [4, 4], "per domain 4,"),
        (f"{EP}=8 {H}.ranks_per_domain=8 {G}.expert_parallel_size=2", [8, 2], "8 (sampler 2)"),
        (f"{H}.ranks_per_domain=4 {G}.expert_parallel_size=8", [1, 4], "1 (sampler 4)"),
        (f"{EP}=2 {TP}=16 {ETP}=16", [1, 1], "MNNVL off"),
    ],
)
def test_the_effective_topology(recipe, tmp_path, overrides, expected, topology):
    loaded = recipe(f"{HYBRID} {overrides}")
    assert domains(loaded) == expected
    assert topology in loaded.notices[1]
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", (True, False, None)),
        (f"{D}={{enabled:true,sequence_parallel:false,cpu_offload:false}}", (False, True, None)),
        (f"{D}={{enabled:true,cpu_offload:true}} policy.shard_weights=false", (True, False, True)),
        (f"{MEGATRON} {M}.optimizer.optimizer_cpu_offload=true", (True, False, True)),
        (
            f"{MEGATRON} {M}.distributed_data_parallel_config.use_custom_fsdp=true",
            (True, True, None),
        ),
        ("policy.offload_optimizer_for_logprob=true", (True, False, True)),
        ("policy.offload_optimizer_for_logprob=true policy.offload=false", (True, False, False)),
    ],
)
def test_nemos_keys_for_saving_memory_are_honoured(recipe, tmp_path, overrides, expected):
    loaded = recipe(f"{TP}=2 {overrides}")
    parallel = loaded.engine["parallel"]
    trainer = parallel["trainer"]
    assert (trainer["sequence_parallel"], trainer["shard_weights"], parallel["offload"]) == expected
    assert loaded.ignored == {}
    assert loaded.identity == recipe(f"{MEGATRON * (M in overrides)}").identity
    assert_loads_again(loaded, tmp_path)


def test_each_source_of_the_topology_beats_the_next(recipe, monkeypatch):
    base = f"{MEGATRON} {HYBRID} {EP}=32 {H}={{preset:h100,mnnvl:true,domain_size:32}}"
    assert domains(recipe(base)) == [8, 8]
    monkeypatch.setenv(RANKS, "16")
    assert domains(recipe(base)) == [16, 16]
    beaten = set()
    for key, ranks in {
        f"{M}.env_vars.{RANKS}": 4,
        f"{M}.hybridep_num_ranks_per_nvlink_domain": 2,
        f"{H}.ranks_per_domain": 1,
    }.items():
        base += f" {key}={ranks}"
        loaded = recipe(base)
        assert domains(loaded) == [ranks, ranks]
        assert set(loaded.ignored) == beaten
        beaten.add(key)


def test_env_vars_give_the_topology_and_the_rest_are_exported(recipe, tmp_path):
    variables = f"{{NVLINK_DOMAIN_SIZE:'4',USE_MNNVL:'0',{CHUNK}:32,{RANKS}:null,NCCL_DEBUG:INFO}}"
    loaded = recipe(f"{MEGATRON} {HYBRID} {EP}=8 {M}.env_vars={variables}")
    assert "per domain 4, domain size 4, MNNVL off" in loaded.notices[1]
    assert loaded.engine["parallel"]["chunk_tokens"] is None  # That variable tunes DeepEP's kernel.
    assert not loaded.ignored
    assert {each.name: each.value for each in loaded.variables}["NCCL_DEBUG"] == "INFO"
    assert_loads_again(loaded, tmp_path)


def test_a_disabled_backend_gives_no_topology(recipe):
    loaded = recipe(f"{HYBRID} {EP}=8 {M}={{hybridep_use_mnnvl:false,env_vars:{{{RANKS}:2}}}}")
    assert "per domain 8, domain size 72, MNNVL on" in loaded.notices[1]


def test_the_resolved_recipe_keeps_what_the_environment_gave(recipe, tmp_path, monkeypatch):
    with monkeypatch.context() as environment:
        for variable, value in zip(VARIABLES, ["2", "4", "True"], strict=True):
            environment.setenv(variable, value)
        loaded = recipe(f"{HYBRID} {EP}=4 {H}.domain_size=null")
    assert "per domain 2, domain size 4, MNNVL on" in loaded.notices[1]
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{H}.preset=a100", "must be h100 or b200 or gb200"),
        (f"{H}.ranks_per_domain=0", f"{H}.ranks_per_domain: must be a whole number"),
        (f"{H}.domain_size=-8", f"{H}.domain_size: must be a whole number"),
        (f"{H}.chunk_tokens=65537", f"{H}.chunk_tokens: must be at most 65536, not 65537"),
        (f"{H}.ranks_per_domain=3", "3 must divide the expert-parallel size, 16; set it to 2"),
        (f"{H}.ranks_per_domain=128 {EP}=128 {cluster(16, 8)}", "at most 72; set it to 64"),
        (f"{H}={{ranks_per_domain:16,domain_size:8}}", "16 must fit the domain size, 8"),
        (f"{H}={{ranks_per_domain:16,mnnvl:false}}", "gpus_per_node, 8, without MNNVL"),
        (f"{H}={{ranks_per_domain:4,mnnvl:false}} {cluster(8, 6)}", "gpus_per_node, 6, without"),
        (f"{H}={{ranks_per_domain:8,preset:h100}} {TP}=2 {ETP}=2", "8 x expert-tensor size 2 must"),
        (f"{M}.hybridep_num_ranks_per_nvlink_domain=5", "nvlink_domain: 5 must divide"),
        (f"{M}.hybridep_use_mnnvl=2", "hybridep_use_mnnvl: must be true or false"),
        (f"{M}.env_vars.{RANKS}=5", f"{RANKS}=5': {M}.env_vars.{RANKS}: 5 must divide"),
        (f"{M}.env_vars.USE_MNNVL=maybe", "env_vars.USE_MNNVL: must be 0, 1, true or false"),
    ],
)
def test_a_bad_topology_is_refused_at_its_key(recipe, overrides, message):
    with refused(message):
        recipe(f"{MEGATRON} {HYBRID} {EP}=16 {overrides}")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        (RANKS, "3", "3 must divide the expert-parallel size, 8"),
        (RANKS, "eight", "must be a whole number"),
        ("NVLINK_DOMAIN_SIZE", "0", "must be a whole number"),
        ("USE_MNNVL", "2", "must be 0, 1, true or false, not '2'"),
    ],
)
def test_a_bad_variable_is_refused_by_name(recipe, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with refused(f"environment variable {variable}: {message}"):
        recipe(f"{HYBRID} {EP}=8")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (f"{EP}=8", "the dispatcher is not hybridep"),
        (f"{TP}=2 {HYBRID}", "experts are not spread over ranks"),
    ],
)
def test_hybridep_is_not_read_where_it_does_not_run(
    recipe, tmp_path, monkeypatch, overrides, reason
):
    clean = recipe(f"{MEGATRON} {overrides}")
    for variable in VARIABLES:
        monkeypatch.setenv(variable, "junk")
    keys = [f"{H}.{name}" for name in ("preset", "ranks_per_domain", "chunk_tokens", "prepad")]
    keys += [f"{M}.hybridep_use_mnnvl", f"{M}.env_vars.{RANKS}"]
    loaded = recipe(" ".join([MEGATRON, overrides, *(f"{key}=junk" for key in keys)]))
    assert (loaded.engine, loaded.notices) == (clean.engine, clean.notices)
    assert loaded.engine["parallel"]["dispatcher"] == "alltoall"
    assert loaded.ignored.items() >= dict.fromkeys(keys, reason).items()
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize(
    ("backend", "section", "names"),
    [
        ("", D, "defer_fsdp_grad_sync dp_replicate_size"),
        (MEGATRON, M, None),
        (ON_MCORE, MCORE, None),
    ],
)
def test_one_rank_ignores_any_value_of_the_keys_for_many(recipe, backend, section, names):
    names = names or (
        "num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage "
        "moe_token_dispatcher_type moe_flex_dispatcher_backend moe_hybridep_prepad_packed_inputs "
        "hybridep_num_ranks_per_nvlink_domain hybridep_use_mnnvl"
    )
    keys = [f"{section}.{name}" for name in names.split()]
    clean = recipe(f"{cluster(1, 1)} {backend}")
    loaded = recipe(" ".join([cluster(1, 1), backend, *(f"{key}=junk" for key in keys)]))
    assert list(loaded.ignored) == keys
    assert (loaded.engine, loaded.identity, loaded.notices) == (clean.engine, clean.identity, [])


@pytest.mark.parametrize(
    "key",
    [
        TP,
        f"{D}.tensor_parallel_size",
        f"{D}.dp_replicate_size",
        f"{M}.expert_tensor_parallel_size",
        f"{MCORE}.pipeline_model_parallel_size",
        f"{VLLM}.expert_parallel_size",
    ],
)
def test_an_unset_size_interpolates_as_one(recipe, key):
    assert recipe(f"grpo.seed=${{{key}}}").engine["grpo"]["seed"] == 1


@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        (
            "",
            f"{TP}=2 {PP}=2 {EP}=4 {ETP}=2 {CP}=2 policy.num_layers_in_first_pipeline_stage=1 "
            "policy.num_layers_in_last_pipeline_stage=1 policy.defer_grad_sync=true "
            f"{G}.tensor_parallel_size=4 {G}.expert_parallel_size=2 cluster.timeout_s=1",
        ),
        (
            "",
            f"{D}={{expert_parallel_size:8,defer_fsdp_grad_sync:true}} {HYBRID} {H}={{preset:h100,"
            "ranks_per_domain:2,domain_size:4,mnnvl:true,chunk_tokens:1,prepad:true}",
        ),
        (
            MEGATRON,
            f"{M}={{tensor_model_parallel_size:2,pipeline_model_parallel_size:2,"
            "context_parallel_size:2,expert_tensor_parallel_size:2,"
            "num_layers_in_first_pipeline_stage:1,num_layers_in_last_pipeline_stage:1}",
        ),
        (
            MEGATRON,
            f"{FLEX} {M}={{expert_model_parallel_size:8,moe_flex_dispatcher_backend:hybridep,"
            "hybridep_num_ranks_per_nvlink_domain:2,hybridep_use_mnnvl:true,"
            f"moe_hybridep_prepad_packed_inputs:true,env_vars:{{{CHUNK}:1}}}}",
        ),
    ],
)
def test_a_checkpoint_of_one_rank_resumes_under_any_layout(recipe, backend, layout):
    loaded = recipe(f"{backend} {layout}")
    assert loaded.ignored == {}
    assert loaded.identity == recipe(f"{backend} {cluster(1, 1)}").identity


def test_a_new_key_does_not_enter_the_identity_that_checkpoints_hold(recipe):
    assert recipe().identity == {
        "policy.model_name": "tiny",
        "policy.tokenizer.name": "tiny",
        "policy.train_global_batch_size": 512,
        "policy.generation.max_new_tokens": 512,
        "grpo.adv_estimator.normalize_rewards": True,
        "grpo.adv_estimator.use_leave_one_out_baseline": True,
        "data.max_input_seq_length": 512,
        "data.train.data_path": "questions.jsonl",
        "data.train.seed": 42,
    }


@pytest.mark.parametrize(
    ("name", "nodes", "gpus", "layout", "topology", "logprob_chunk"),
    [
        ("qwen3-30b-a3b-h100", 4, 8, (1, 1, 8, 1), "8, domain size 8, MNNVL off", 1024),
        ("qwen3-30b-a3b-b200", 4, 8, (1, 1, 8, 1), "8, domain size 8, MNNVL off", 1024),
        ("qwen3-30b-a3b-gb200", 4, 4, (1, 1, 16, 1), "16, domain size 72, MNNVL on", 1024),
        ("nemotron-3-super-h100", 32, 8, (4, 1, 32, 1), "8, domain size 8, MNNVL off", 2048),
    ],
)
def test_the_performance_recipes(tmp_path, name, nodes, gpus, layout, topology, logprob_chunk):
    loaded = load(PERFORMANCE / f"{name}.yaml")
    parallel = loaded.engine["parallel"]
    assert (loaded.cluster["num_nodes"], loaded.cluster["gpus_per_node"]) == (nodes, gpus)
    assert layouts(loaded)[0] == layout
    assert parallel["sampler"] == parallel["trainer"] | {"sequence_parallel": False}
    assert parallel["dispatcher"] == "hybridep"
    assert f"ranks per domain {topology}." in loaded.notices[1]
    assert loaded.engine["policy"]["logprob_chunk_size"] == logprob_chunk
    assert loaded.resolved["policy"]["megatron_cfg"]["defer_fp32_logits"] is True
    assert loaded.resolved["cluster"]["device"] == "auto"
    assert loaded.locate(loaded.data["train"][0]["prompt_file"])
    assert loaded.ignored == {}
    assert_loads_again(loaded, tmp_path)


@pytest.mark.parametrize("path", sorted(PERFORMANCE.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_performance_recipe_scales_down_by_its_sizes_alone(path):
    two = load(path, f"{cluster(1, 2)} {TP}=1 {EP}=2".split())
    assert (two.engine["parallel"]["dispatcher"], domains(two)) == ("hybridep", [2, 2])
    one = load(path, f"{cluster(1, 1)} {TP}=1 {EP}=1".split())
    assert (one.engine["parallel"]["dispatcher"], one.notices) == ("alltoall", [])
    assert one.identity == two.identity


@needs_nemo
@pytest.mark.parametrize(
    ("name", "trainer", "sampler"),
    [
        ("performance/grpo-qwen3-30ba3b-4n8g", (1, 1, 8, 1), (2, 1, 1, 2)),
        ("performance/grpo-qwen3-30ba3b-4n4g", (1, 1, 16, 1), (1, 1, 1, 1)),
        ("performance/grpo-nemotron3-super-120BA12B-32n8g", (4, 1, 32, 1), (8, 1, 1, 8)),
        ("grpo-nanov3-30BA3B-4n4g-megatron_colocated_reshard", (2, 1, 8, 1), (4, 1, 4, 1)),
    ],
)
def test_nemos_cluster_recipes_load_as_they_are(name, trainer, sampler):
    loaded = load(NEMO / f"examples/configs/recipes/llm/{name}.yaml")
    assert layouts(loaded) == [trainer, sampler]
    assert loaded.engine["parallel"]["dispatcher"] == "alltoall"
