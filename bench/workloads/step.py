"""One whole GRPO step against TRL, on SmolLM2 in three ways and on generated models."""

from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any

from harness import environments, figures, files, machine, tiles
from harness.contest import Contest
from harness.side import Result, Settings, Side, expect
from tasks import step

SPARSE_MODEL = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 64,
    "moe_intermediate_size": 384,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.0,  # Neither side has a balance loss.
    "vocab_size": 49152,
}
# The layers of Qwen3.5-0.8B, cut to about SmolLM2's size.
QWEN3_5_MODEL = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
}
# One round of Gemma 3 1B's layers: five with a window, and one without.
GEMMA3_MODEL = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "vocab_size": 49152,
}
_PHASES = "sampling_seconds", "training_seconds"


@dataclass(frozen=True)
class _Work:
    model: str = step.MODEL
    size: step.Size = step.SIZE
    lora_rank: int = 0
    kl: float = 0

    @property
    def batch(self) -> int:
        return self.size.prompts * self.size.samples

    def side(self, name: str, module: str, task: Settings, **fields: Any) -> Side:
        check = expect(
            steps=step.STEPS,
            tokens=self.batch * (self.size.prompt_tokens + self.size.sample_tokens),
            trained_tokens=self.batch * self.size.sample_tokens,
        )
        task |= {"model": self.model, "size": self.size}
        return Side(name, module, task=task, check=check, **fields)

    def samestep(self, name: str = "Samestep", *more: str) -> Side:
        tokens = self.size.prompt_tokens + self.size.sample_tokens
        overrides = [f"loss_fn.reference_policy_kl_penalty={self.kl}", *more]
        if self.size != step.SIZE:
            overrides.append(f"policy.max_total_sequence_length={tokens}")
        if self.lora_rank:
            overrides.append(
                f"policy.dtensor_cfg.lora_cfg={{enabled: true, dim: {self.lora_rank}}}"
            )
        return self.side(name, "step_samestep", {"overrides": overrides})

    def packed(self, tokens: int) -> Side:
        setting = f"policy.sequence_packing.train_mb_tokens={tokens}"
        return self.samestep(f"Samestep, micro-batches of {tokens} tokens", setting)

    def best_trl(self, contest: Contest, start: Settings, changes: list[Settings]) -> list[Side]:
        dtype = machine.torch_dtypes()[0]
        start = {"dtype": dtype, "autocast": False, "micro_batch": 16, "keep_memory": True} | start
        changes = [{"micro_batch": 4}, {"keep_memory": False}, *changes]
        if dtype != "float32":
            changes += [{"dtype": "float32", "autocast": autocast} for autocast in (True, False)]
        task = {"lora_rank": self.lora_rank, "beta": self.kl}
        trl = self.side("TRL", "step_trl", task, environment=environments.TRANSFORMERS)
        return contest.search(trl.having(start), changes)


def dense(contest: Contest) -> Result:
    work = _Work()
    trl = work.best_trl(contest, {}, [])
    # In pure BF16, TRL keeps less than half the state, and most of an update is lost to rounding.
    with_masters = [
        replace(side.having({"dtype": "float32", "autocast": True}), name="TRL, FP32 masters")
        for side in trl
        if side.settings["dtype"] != "float32"
    ]
    return _compare(contest, work, [work.samestep(), *trl, work.packed(1024), *with_masters])


def long(contest: Contest) -> Result:
    work = _Work(size=step.Size(1, 1024, 8, 512), kl=0.01)
    trl = work.best_trl(contest, {"micro_batch": 1}, [])
    return _compare(contest, work, [work.samestep(), *trl])


def lora(contest: Contest) -> Result:
    work = _Work(lora_rank=16)
    trl = work.best_trl(contest, {}, [])
    return _compare(contest, work, [work.samestep(), *trl, work.packed(1024)])


def python_loss(contest: Contest) -> Result:
    """The built-in loss against the same in Python, on one rank and on four."""
    work, found = _Work(), {}
    for ranks in (1, 4):
        cluster = f"cluster.gpus_per_node={ranks}"
        built_in = work.samestep(f"Samestep on {ranks}", cluster)
        in_python = work.samestep(
            f"Samestep on {ranks}, loss in Python", cluster, "loss_fn.function=tasks.loss:clipped"
        )
        runs = contest.alternate([built_in, in_python])
        columns = {"seconds": "seconds", "training_seconds": "of which training"}
        found[f"{ranks} ranks"] = figures.compare(runs, columns)
    return found


def of_shape(shape: Settings, contest: Contest) -> Result:
    work = _Work(str(files.generated("model", **shape)))
    return _compare(contest, work, [work.samestep(), *work.best_trl(contest, {}, [])])


def sparse(contest: Contest) -> Result:
    model = files.generated("model", **SPARSE_MODEL)
    work = _Work(str(model))
    ours = work.samestep()
    # The third path, batched_mm, would copy 38 GB of weights for the prompts.
    grouped, eager = ({"experts_implementation": name} for name in ("grouped_mm", "eager"))
    trl = work.best_trl(contest, grouped, [eager])
    tuned = tiles.sides(contest, ours, model, (16, 128, 1024))
    result = _compare(contest, work, [ours, *trl, *tuned])
    if {tiles.DEFAULT, tiles.TUNED} <= set(sides := result["sides"]):
        default, tuned = (sides[name]["seconds"]["median"] for name in (tiles.DEFAULT, tiles.TUNED))
        result["tuning_speedup"] = default / tuned
        print(f"Tuned tiles are {default / tuned:.2f}x as fast as the default ones.")
    return result


def _compare(contest: Contest, work: _Work, entrants: list[Side]) -> Result:
    runs = contest.alternate(entrants)
    sides = figures.compare(runs, {"seconds": "seconds", "sampling_seconds": "of which sampling"})
    against = figures.against_fastest(sides, ["TRL"])
    return {"sides": sides, "roofline": _roofline(work, runs["Samestep"])} | against


def _roofline(work: _Work, results: list[Result]) -> Result:
    least = Side("Roofline", "step_roofline", task=asdict(work)).run()
    shares = {phase: least[phase] / median(each[phase] for each in results) for phase in _PHASES}
    print("Of the roofline, sampling reaches {:.0%} and training {:.0%}.".format(*shares.values()))
    return least | {"shares": shares}
