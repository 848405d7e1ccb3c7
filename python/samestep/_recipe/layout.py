"""How ranks share the trainer's model and the sampler's. The engine checks that the model fits."""

from dataclasses import dataclass
from math import prod

from samestep._recipe import backends
from samestep._recipe.backends import MCORE, VLLM_CFG
from samestep._recipe.placement import Placement, Ranks
from samestep._recipe.settings import Settings

_STAGE_LAYERS = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
_SAMPLER_EXPERT_TENSOR = f"{MCORE}.expert_tensor_parallel_size"
# The sampler splits neither layers nor sequences over ranks.
_SAMPLER_REPLICAS = (
    f"{MCORE}.pipeline_model_parallel_size",
    f"{MCORE}.context_parallel_size",
    f"{VLLM_CFG}.pipeline_parallel_size",
)


@dataclass(frozen=True)
class Layout:
    tensor: int
    pipeline: int
    expert: int
    expert_tensor: int
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    context: int = 1
    sequence_parallel: bool = False
    shard_weights: bool = False

    def describe(self, ranks: int) -> str:
        sizes = {
            "data": ranks // (self.tensor * self.context * self.pipeline),
            "tensor": self.tensor,
            "context": self.context,
            "pipeline": self.pipeline,
            "expert": self.expert,
            "expert-tensor": self.expert_tensor,
        }
        return ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "whole"


def of_trainer(s: Settings, ranks: Ranks) -> Layout:
    names = [f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "context", "expert")]
    tensor, pipeline, context, expert = (backends.read(s, name) or 1 for name in names)
    tensor_key, pipeline_key, context_key, expert_key = (f"policy.{name}" for name in names)
    _check_ranks(s, ranks, {tensor_key: tensor, pipeline_key: pipeline, context_key: context})
    if pipeline == 1:
        s.switch_off("there is one pipeline stage", *backends.spellings(*_STAGE_LAYERS))
    stated = backends.read(s, "expert_tensor_parallel_size")
    first, last = (backends.read(s, name) for name in _STAGE_LAYERS)
    expert_tensor = stated or _default_expert_tensor(tensor, expert)
    memory = _splits_residual(s, tensor), _shards_weights(s, ranks)
    layout = Layout(tensor, pipeline, expert, expert_tensor, first, last, context, *memory)
    _check_experts(s, ranks, layout, expert_key, "policy.expert_tensor_parallel_size")
    return layout


def of_sampler(s: Settings, placement: Placement, trainer: Layout) -> Layout:
    ranks = placement.sampler

    def follow(size: int, beside: int) -> int:
        """An unset size is the trainer's, unless the sampler's own ranks cannot hold that."""
        return size if placement.colocated or ranks.size % (size * beside) == 0 else 1

    replicas = {key: s[key] or 1 for key in _SAMPLER_REPLICAS}
    tensor = backends.read(s, "generation.tensor_parallel_size")
    tensor = tensor or follow(trainer.tensor, prod(replicas.values()))
    _check_ranks(s, ranks, {"policy.generation.tensor_parallel_size": tensor} | replicas)
    stated = s[_SAMPLER_EXPERT_TENSOR]
    expert = backends.read(s, "generation.expert_parallel_size")
    expert = expert or follow(trainer.expert, stated or 1)
    default = _default_expert_tensor(tensor, expert)
    if (tensor, expert) == (trainer.tensor, trainer.expert):  # So that the two can share one model.
        default = follow(trainer.expert_tensor, expert)
    layout = Layout(tensor, 1, expert, stated or default)
    expert_key = "policy.generation.expert_parallel_size"
    _check_experts(s, ranks, layout, expert_key, _SAMPLER_EXPERT_TENSOR)
    return layout


def of_teacher(s: Settings, ranks: Ranks) -> Layout:
    def stated(kind: str) -> str:
        megatron = kind if kind == "context" else f"{kind}_model"
        names = kind, f"dtensor_cfg.{kind}", f"megatron_cfg.{megatron}"
        candidates = [f"teacher.{name}_parallel_size" for name in names]
        return next((key for key in candidates if s[key]), candidates[0])

    names = [*map(stated, ("tensor", "context", "expert"))]
    tensor, context, expert = (s[key] or 1 for key in names)
    _check_ranks(s, ranks, {names[0]: tensor, names[1]: context})
    layout = Layout(tensor, 1, expert, _default_expert_tensor(tensor, expert), context=context)
    _check_experts(s, ranks, layout, names[2], names[0])
    return layout


def replica_keys(s: Settings) -> list[str]:
    """The sizes above 1 that split nothing here, but must still divide the ranks."""
    return [key for key in _SAMPLER_REPLICAS if (s[key] or 1) > 1]


def notices(s: Settings, placement: Placement, trainer: Layout, sampler: Layout) -> list[str]:
    shares = trainer.describe(placement.trainer.size), sampler.describe(placement.sampler.size)
    roles = [f"{who}: {how}." for who, how in zip(placement.names(), shares, strict=True)]
    layouts = roles[0] if s.why_off("policy.generation") else " ".join(roles)
    replicas = [
        f"{s.spelling(key)} is {s[key]}: those ranks act as data-parallel ones."
        for key in replica_keys(s)
    ]
    return [f"{placement.total} ranks, {s['cluster.gpus_per_node']} a node. {layouts}", *replicas]


def _splits_residual(s: Settings, tensor: int) -> bool:
    if tensor == 1:
        s.switch_off("there is one tensor rank", *backends.spellings("sequence_parallel"))
        return False
    return backends.read(s, "sequence_parallel") is not False


def _shards_weights(s: Settings, ranks: Ranks) -> bool:
    """NeMo RL's DTensor and Automodel trainers always use FSDP, and Megatron if it is asked."""
    if ranks.size == 1:
        s.switch_off("one rank trains", *backends.spellings("shard_weights"))
        return False
    stated = backends.read(s, "shard_weights")
    asks = any(s[f"policy.{name}_cfg.enabled"] for name in ("dtensor", "automodel"))
    return bool(asks if stated is None else stated)


def _default_expert_tensor(tensor: int, expert: int) -> int:
    """Experts that are not spread over ranks are split by width, as the other weights are."""
    return tensor if expert == 1 else 1


def _check_ranks(s: Settings, ranks: Ranks, sizes: dict[str, int]) -> None:
    """Blames the first size at which the product stops dividing the ranks."""
    left = ranks.size
    factors: list[str] = []
    for key, size in sizes.items():
        if left % size:
            problem = f"{' x '.join([str(size), *factors])} must divide {ranks.description}"
            remedy = f"set it to a divisor of {left}" if left > 1 else "set it to 1"
            raise s.error(key, f"{problem}; {remedy}, or add ranks")
        left //= size
        if size > 1:
            factors.append(f"{s.spelling(key)} {size}")


def _check_experts(
    s: Settings, ranks: Ranks, layout: Layout, expert_key: str, expert_tensor_key: str
) -> None:
    if layout.tensor % layout.expert_tensor:
        problem = f"{layout.expert_tensor} must divide the tensor-parallel size, {layout.tensor}"
        raise s.error(expert_tensor_key, f"{problem}; lower it, or raise that size")
    inner = {expert_tensor_key: layout.expert_tensor, expert_key: layout.expert}
    _check_ranks(s, ranks, {"policy.pipeline_parallel_size": layout.pipeline} | inner)
