"""`samestep plan`, and the same check in training. test_memory_plan.py tests the arithmetic."""

import json
import shlex
import shutil
from pathlib import Path

import hub_mirror
import pytest
import transformers
import yaml
from published_shapes import MODELS
from safetensors.torch import load_file
from test_commands import FAULTS
from test_gym_training import row as gym_row
from test_gym_training import use_gym
from tiny_models import write_model
from workspace import Workspace

import samestep
from samestep import _recipe
from samestep._commands.main import main
from samestep._models.hub import find_model
from samestep._run import prediction

RECIPES = Path(__file__).parents[2] / "recipes"
GIB = 2**30


@pytest.fixture
def plan(capsys):
    def run(recipe, *overrides):
        status = main(["plan", str(recipe), *overrides, "--json"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def weightless(tmp_path, models):
    no_weights = shutil.ignore_patterns("*.safetensors")
    model = shutil.copytree(models("qwen3_moe"), tmp_path / "model", ignore=no_weights)
    return Workspace(tmp_path, model)


def test_a_plan_without_weights_tells_what_training_then_does(weightless, models, plan):
    work, ignored = weightless, "policy.generation.vllm_cfg.gpu_memory_utilization"
    overrides = f"{ignored}=0.5", "grpo.max_num_steps=1", "data.shuffle=false"
    found = plan(work.recipe, *overrides)
    assert {path.name for path in work.folder.iterdir()}.isdisjoint({"results", "logs"})

    shutil.copy(models("qwen3_moe") / "model.safetensors", work.model)
    run = work.train(*overrides)
    assert found["recipe"] == yaml.safe_load((run.log_dir / "recipe.yaml").read_text())
    assert [*found["ignored_keys"]] == [ignored] and found["not_found"] == {}
    first = work.log("rollouts.jsonl")[0]
    assert found["data"] == {"train_prompts": 64, "validation_prompts": 0} | {
        key: first[key] for key in ("prompt", "prompt_ids")
    }
    tensors = load_file(work.model / "model.safetensors").values()
    assert found["parameters"] == sum(tensor.numel() for tensor in tensors)
    assert found["fit"]["verdict"] == "fits"


def test_the_text_has_every_part_and_shows_a_prompt_as_it_is(weightless, capsys):
    (weightless.folder / "rows.jsonl").write_text('{"input": "[red]a\\n\\n{b}"}\n' * 4)
    overrides = (
        "cluster.gpus_per_node=2",
        "policy.expert_parallel_size=2",
        "policy.refit_buffer_size_gb=1",
    )
    assert main(["plan", str(weightless.recipe), *overrides]) == 0
    out = capsys.readouterr().out
    titles = [line for line in out.splitlines() if line and line[0] != " "]
    assert titles == [
        *("Recipe", "Ignored keys", "Data", "Layout", "Memory of a trainer rank"),
        *("Disk and network", "Predicted step time", "Will it fit?"),
    ]
    assert "  | <|bos|><|user|>[red]a\n  | \n  | {b}<|endoftext|><|assistant|>\n" in out
    assert "2 ranks on cpu" in out and "It fits in" in out


def test_it_says_what_it_could_not_look_up_and_goes_on(weightless, plan, capsys):
    work = weightless
    found = plan(work.recipe, "data.train.data_path=absent.jsonl")
    assert "absent.jsonl" in found["not_found"].pop("dataset") and not found["not_found"]
    assert found["data"] is None and found["peak_bytes_per_rank"] > 0

    found = plan(work.recipe, "policy.model_name=./absent", f"policy.tokenizer.name={work.model}")
    assert [*found["not_found"]] == ["model"] and found["data"]["train_prompts"] == 64
    assert found["peak_bytes_per_rank"] is None

    assert main(["plan", str(work.recipe), "policy.model_name=./absent"]) == 0
    missing = capsys.readouterr().out.partition("Could not look up")[2]
    assert "./absent" in missing and "rows.jsonl" in missing


def test_it_reads_gyms_rows_and_starts_no_gym(weightless, plan):
    gym = use_gym(weightless, [gym_row("one"), gym_row("two")])
    assert plan(weightless.recipe)["data"]["train_prompts"] == 2
    assert not Path(gym["record"]).exists()


def test_of_a_hub_model_it_fetches_no_weights(work, plan, hub):
    hub.publish(work.model)
    from_hub = f"policy.model_name={hub_mirror.NAME}"
    assert plan(work.recipe, from_hub)["not_found"] == {}
    assert main(["train", str(work.recipe), from_hub, "cluster.memory_per_rank_gib=0.01"]) == 2
    assert set(hub.files) - set(hub.downloaded) == {"model.safetensors"}


@pytest.mark.parametrize(
    "fault",
    [
        "misspelt key",
        "bad row",
        "too few rows",
        "broken reward",
        "too long",
        "architecture",
        "small vocabulary",
    ],
)
def test_it_refuses_what_training_would(fault, weightless, capsys):
    spoil, parts = FAULTS[fault]
    overrides = [spoil] if isinstance(spoil, str) else []
    if callable(spoil):
        spoil(weightless)
    assert main(["plan", str(weightless.recipe), *overrides]) == 2
    out, err = capsys.readouterr()
    assert out == "" and [part for part in parts if part not in err] == [], err


def test_training_refuses_what_cannot_fit_unless_told_to_go_on(work, capsys):
    command = ["train", str(work.recipe), "cluster.memory_per_rank_gib=0.01"]
    assert main(command) == 2
    assert "cluster.check_memory=false" in capsys.readouterr().err
    assert not work.checkpoints.exists() and not (work.folder / "logs").exists()
    assert main([*command, "cluster.check_memory=false"]) == 0
    assert "will not fit" in capsys.readouterr().err and work.saved_steps() == [3]


@pytest.fixture
def roomy(new_workspace, models):
    """Its samples end at once, though they could take far more memory than the process has."""
    work = new_workspace(models("llama", max_position_embeddings=2**16))
    recipe = yaml.safe_load(work.recipe.read_text())
    recipe["policy"] |= {
        "max_total_sequence_length": 2**16,
        "train_micro_batch_size": 64,
        "generation": {"stop_token_ids": [*range(128)]},
    }
    recipe["grpo"] |= {"num_generations_per_prompt": 16, "max_num_steps": 1}
    work.recipe.write_text(yaml.safe_dump(recipe))
    return work


def test_training_refuses_by_the_longest_lengths_and_its_remedy_trains(roomy, plan, capsys):
    fit = plan(roomy.recipe)["fit"]
    assert fit["needed_bytes"] > 3 * fit["least_bytes"]
    command = [
        "train",
        str(roomy.recipe),
        f"cluster.memory_per_rank_gib={fit['needed_bytes'] / 2 / GIB}",
    ]
    assert main(command) == 2
    remedy = capsys.readouterr().err.partition("would fit:\n")[2].partition("\n")[0]
    assert main([*command, *shlex.split(remedy)]) == 0
    # Now that it has trained, the prediction does not stand in the way of resuming it.
    capsys.readouterr()
    assert main([*command, "grpo.max_num_steps=2"]) == 0
    assert "will not fit" in capsys.readouterr().err and roomy.saved_steps() == [1, 2]


def test_a_limit_that_samples_may_never_reach_only_warns(roomy, plan, capsys, monkeypatch):
    memory = plan(roomy.recipe)["fit"]["needed_bytes"] // 2
    monkeypatch.setattr(prediction, "_memory_bytes", lambda *_: memory)
    assert main(["train", str(roomy.recipe), "policy.generation.ignore_eos=true"]) == 2
    capsys.readouterr()
    assert main(["train", str(roomy.recipe)]) == 0
    assert "Each of these would fit" in capsys.readouterr().err


def test_a_download_that_was_cut_short_is_planned_and_then_finished(tmp_path, plan, hub):
    hub.publish(write_model(tmp_path / "whole", "qwen3_moe", shard_size="40KB"))
    work = Workspace(tmp_path, find_model(hub_mirror.NAME, lambda name: None).folder)
    last = max(work.model.glob("model-*.safetensors"))
    last.resolve().unlink()
    last.unlink()
    assert plan(work.recipe)["peak_bytes_per_rank"]
    with pytest.raises(samestep.InputError, match=f"{last.name} is missing"):
        work.train()
    assert work.train(f"policy.model_name={hub_mirror.NAME}").finished


# Prints what is resident after each of two runs, and the most that the second ever had.
TWO_RUNS = """
import json, os, sys, samestep
recipe, *overrides = sys.argv[1:]
resident = []
for tokens in (1, 200):
    run = samestep.train(recipe, [*overrides, f"policy.generation.max_new_tokens={tokens}"])
    resident.append(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE"))
print(json.dumps([*resident, run.metrics[0]["memory/peak_bytes"]]))
"""


def test_a_finished_run_leaves_its_memory_to_the_next(new_workspace, models, run_script):
    work = new_workspace(models("llama", intermediate_size=2048))
    overrides = (
        *("grpo.max_num_steps=1", "grpo.num_generations_per_prompt=16"),
        *("policy.max_total_sequence_length=256", "policy.sequence_packing.train_mb_tokens=16384"),
        *("policy.generation.ignore_eos=true", "checkpointing.enabled=false"),
        "env.python.reward=rewards.py:even_ids",
    )
    before, after, peak = run_script(TWO_RUNS, work.recipe, *overrides)
    assert peak - before > GIB / 4
    assert after - before < (peak - before) / 4


def test_a_prediction_within_its_error_of_fitting_only_warns(roomy, plan, capsys):
    fixed = "policy.generation.cache_tokens=65536"  # Else it follows the memory.
    needed = plan(roomy.recipe, fixed)["fit"]["needed_bytes"]
    nearly = f"cluster.memory_per_rank_gib={needed / 1.08 / GIB}"
    assert main(["train", str(roomy.recipe), fixed, nearly]) == 0
    assert "will not fit" in capsys.readouterr().err


CARD_GIB = {"h100": 79, "b200": 178, "gb200": 184}
FULL_SIZE = sorted([*RECIPES.glob("matrix/full/*.yaml"), *RECIPES.glob("performance/*.yaml")])


def stand_in_for(recipe, folder):
    """Writes its model's config.json. Gives the billions, and the overrides to plan with it."""
    name = _recipe.load(recipe).model_name
    [(billions, shape)] = [model for part, model in MODELS.items() if part in name]
    transformers.AutoConfig.for_model(**shape, max_position_embeddings=8192).save_pretrained(folder)
    return billions, [f"policy.model_name={folder}", "cluster.device=cuda"]


@pytest.mark.parametrize("recipe", FULL_SIZE, ids=lambda path: path.stem)
def test_a_full_size_recipe_fits_its_cards(recipe, plan, tmp_path):
    billions, overrides = stand_in_for(recipe, tmp_path)
    card = CARD_GIB[recipe.stem.rpartition("-")[2]]
    found = plan(recipe, *overrides, f"cluster.memory_per_rank_gib={card}")
    assert found["parameters"] == pytest.approx(billions * 1e9, rel=0.06)
    # Masters, moments and gradients alone take 16 bytes a parameter, between the ranks.
    assert 16 * found["parameters"] / found["ranks"] < found["peak_bytes_per_rank"] < card * GIB


@pytest.mark.parametrize("card", [40, 16])
def test_the_settings_that_it_names_do_fit(card, plan, tmp_path):
    recipe = RECIPES / "performance/qwen3-30b-a3b-h100.yaml"
    overrides = [*stand_in_for(recipe, tmp_path)[1], f"cluster.memory_per_rank_gib={card}"]
    fit = plan(recipe, *overrides)["fit"]
    assert fit["needed_bytes"] > card * GIB and fit["remedies"]
    for remedy in fit["remedies"]:
        needed = plan(recipe, *overrides, *remedy["overrides"])["fit"]["needed_bytes"]
        assert remedy["needed_bytes"] == needed <= card * GIB, remedy


def test_several_nodes_are_taken_to_have_gpus(plan, tmp_path):
    recipe = RECIPES / "performance/qwen3-30b-a3b-h100.yaml"
    found = plan(recipe, stand_in_for(recipe, tmp_path)[1][0])
    assert (found["device"], found["ranks"], found["fit"]["verdict"]) == ("cuda", 32, "unknown")


def test_it_passes_on_the_engines_notices(weightless, plan):
    lora = "policy.dtensor_cfg.lora_cfg={enabled: true, dim: %d}"
    slow, fast = (plan(weightless.recipe, "cluster.device=cuda", lora % dim) for dim in (4, 8))
    assert "not a multiple of 8" in slow["notices"][0] and fast["notices"] == []
