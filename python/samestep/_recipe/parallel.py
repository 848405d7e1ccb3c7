"""The engine's `parallel` section: both layouts, and how tokens reach the experts."""

from dataclasses import asdict
from math import gcd
from typing import Any

from samestep._recipe import backends, hybridep, keys, layout, placement
from samestep._recipe.hybridep import Topology
from samestep._recipe.layout import Layout
from samestep._recipe.placement import Placement, Ranks
from samestep._recipe.settings import Settings

_DISPATCHER = "policy.moe_dispatcher"


def resolve(s: Settings) -> tuple[dict[str, Any], list[str]]:
    """The section, and notices that describe it."""
    ranks = placement.read(s)
    trainer = layout.of_trainer(s, ranks.trainer)
    sampler = layout.of_sampler(s, ranks, trainer)
    topology = _topology(s, trainer, sampler)
    if ranks.trainer.size == 1:
        reason = "there is one rank" if ranks.colocated else "one rank trains"
        s.switch_off(reason, *backends.spellings("defer_grad_sync"))
    domain = {"domain_ranks": _domain_ranks(s, trainer, topology)}
    config = {
        "trainer": _layout_config(trainer, ranks.trainer, topology) | domain,
        "sampler": _layout_config(sampler, ranks.sampler, topology) | domain,
        "sampler_ranks": 0 if ranks.colocated else ranks.sampler.size,
        "dispatcher": "hybridep" if topology else "alltoall",
        "dispatcher_is_open": _is_dispatcher_open(s, trainer, sampler) and not topology,
        "chunk_tokens": topology and topology.chunk_tokens,
        "offload": _offload(s),
        "defer_grad_sync": bool(backends.read(s, "defer_grad_sync")),
    }
    return config, [] if ranks.total == 1 else _notices(s, ranks, trainer, sampler, topology)


def _is_dispatcher_open(s: Settings, trainer: Layout, sampler: Layout) -> bool:
    """Every recipe of NeMo RL's inherits `alltoall`, so only our own key is a choice."""
    return max(trainer.expert, sampler.expert) > 1 and s.given.get(_DISPATCHER) is None


def _offload(s: Settings) -> bool | None:
    """NeMo RL offloads for sampling whatever its keys say, so only their `true` is a choice."""
    asks = any(s[key] for key in keys.feeding("policy.offload") if not s.why_off(key))
    stated: bool | None = s["policy.offload"]
    return (asks or None) if stated is None else stated


def _domain_ranks(s: Settings, trainer: Layout, topology: Topology | None) -> int:
    """A node, or what HybridEP is told if that is larger."""
    spanned = topology.ranks_per_domain(trainer) * trainer.expert_tensor if topology else 1
    return int(max(s["cluster.gpus_per_node"], spanned))


def _topology(s: Settings, trainer: Layout, sampler: Layout) -> Topology | None:
    """HybridEP's topology, or None where AllToAll dispatches or nothing does."""
    if trainer.expert == sampler.expert == 1:
        reason = "experts are not spread over ranks"
        s.switch_off(reason, *backends.spellings("moe_dispatcher"))
    elif _asks_for_hybridep(s):
        return hybridep.read(s, trainer, sampler)
    else:
        reason = "the dispatcher is not hybridep"
    hybridep.switch_off(s, reason)
    return None


def _asks_for_hybridep(s: Settings) -> bool:
    kind, flex_backend = keys.spellings_of(_DISPATCHER)
    if s[_DISPATCHER] is None and s[kind] != "flex":
        s.switch_off(f"{kind} is not flex", flex_backend)
    return backends.read(s, "moe_dispatcher") in ("hybridep", ["flex", "hybridep"])


def _layout_config(sizes: Layout, own: Ranks, topology: Topology | None) -> dict[str, Any]:
    if topology:
        ranks = topology.ranks_per_domain(sizes)
    else:  # AllToAll only counts traffic by domain, and takes a node for one.
        ranks = gcd(sizes.expert, max(1, own.per_node // sizes.expert_tensor))
    return asdict(sizes) | {"ranks_per_domain": ranks}


def _notices(
    s: Settings, ranks: Placement, trainer: Layout, sampler: Layout, topology: Topology | None
) -> list[str]:
    notices = layout.notices(s, ranks, trainer, sampler)
    if topology:
        notices.insert(1, topology.describe(trainer, sampler))
    elif s[_DISPATCHER] not in (None, "alltoall"):
        asked = "allgather" if s[_DISPATCHER] == "allgather" else "DeepEP"
        notices.append(f"The {asked} dispatcher runs as alltoall, with the same mathematics.")
    return notices
