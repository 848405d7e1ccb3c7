"""Which ranks train and which sample: all do both, or the first train and the last sample."""

from dataclasses import dataclass
from typing import NamedTuple

from samestep._recipe.settings import Settings

_COLOCATED = "policy.generation.colocated"
_GPUS, _NODES = f"{_COLOCATED}.resources.gpus_per_node", f"{_COLOCATED}.resources.num_nodes"


class Ranks(NamedTuple):
    size: int
    per_node: int
    description: str  # What an error calls them.


@dataclass(frozen=True)
class Placement:
    trainer: Ranks
    sampler: Ranks
    colocated: bool

    @property
    def total(self) -> int:
        return self.trainer.size + (0 if self.colocated else self.sampler.size)

    def names(self) -> tuple[str, str]:
        """The trainer and the sampler, with their ranks if those differ."""
        if self.colocated:
            return "Trainer", "Sampler"
        split = self.trainer.size
        return f"Trainer on {_span(0, split)}", f"Sampler on {_span(split, self.total)}"


def is_colocated(s: Settings) -> bool:
    return s[f"{_COLOCATED}.enabled"] is not False


def read(s: Settings) -> Placement:
    per_node, nodes = s["cluster.gpus_per_node"], s["cluster.num_nodes"]
    total = per_node * nodes
    if is_colocated(s):
        description = f"the ranks, cluster.gpus_per_node x cluster.num_nodes = {total}"
        everyone = Ranks(total, per_node, description)
        return Placement(everyone, everyone, colocated=True)
    if total == 1:
        problem = "false needs a rank to train and another to sample"
        raise s.error(f"{_COLOCATED}.enabled", f"{problem}; raise cluster.gpus_per_node to 2")
    if nodes == 1:
        sampling = _share(s, _GPUS, "cluster.gpus_per_node", "ranks")
    else:
        sampling = _share(s, _NODES, "cluster.num_nodes", "nodes") * per_node
    trainer, sampler = (
        Ranks(count, min(count, per_node), f"the {count} of {total} ranks that {job}")
        for job, count in (("train", total - sampling), ("sample", sampling))
    )
    return Placement(trainer, sampler, colocated=False)


def _share(s: Settings, key: str, whole_key: str, units: str) -> int:
    share, whole = s[key], s[whole_key]
    if share is None:
        problem = f"is required when {_COLOCATED}.enabled is false"
        raise s.error(key, f"{problem}; set it to how many of the {whole} {units} sample")
    if share >= whole:
        problem = f"{share} leaves none of the {whole} {units} to train"
        raise s.error(key, f"{problem}; lower it, or raise {whole_key}")
    return int(share)


def _span(begin: int, end: int) -> str:
    return f"rank {begin}" if end - begin == 1 else f"ranks {begin} to {end - 1}"
