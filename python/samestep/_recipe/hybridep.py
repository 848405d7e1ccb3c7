"""HybridEP's topology, from keys, environment variables and presets."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from samestep._errors import InputError
from samestep._recipe import backends, keys
from samestep._recipe.kinds import convert
from samestep._recipe.layout import Layout
from samestep._recipe.settings import Settings

_MAX_CHUNK_TOKENS = 65536
_LARGEST_DOMAIN = 72  # An NVL72 rack.

_SECTION = "policy.hybridep"
_ENV_VARS = f"{backends.MEGATRON}.env_vars"
# Key under policy.hybridep -> NeMo RL's variable for it, and the variable's kind.
_VARIABLES = {
    "ranks_per_domain": ("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "count"),
    "domain_size": ("NVLINK_DOMAIN_SIZE", "count"),
    "mnnvl": ("USE_MNNVL", "switch"),
}
_EIGHT_A_NODE = {"ranks_per_domain": 8, "domain_size": 8, "mnnvl": False}
_PRESETS: dict[str, dict[str, Any]] = {
    "h100": _EIGHT_A_NODE,
    "b200": _EIGHT_A_NODE,
    "gb200": {"domain_size": 72, "mnnvl": True},
}


@dataclass(frozen=True)
class Topology:
    max_ranks_per_domain: int
    domain_size: int
    mnnvl: bool  # Whether a domain may span nodes.
    node_size: int
    nodes: int
    chunk_tokens: int | None

    def ranks_per_domain(self, layout: Layout) -> int:
        """The most of an expert group's ranks that can share a domain."""
        candidates = range(1, self.max_ranks_per_domain + 1)
        return max(ranks for ranks in candidates if not any(self.obstacles(ranks, layout)))

    def obstacles(self, ranks: int, layout: Layout) -> Iterator[str]:
        """Why `ranks` of an expert group cannot share a domain. One rank always can."""
        if ranks == 1:
            return
        span = ranks * layout.expert_tensor  # An expert group's ranks lie expert_tensor apart.
        spanning = f"x expert-tensor size {layout.expert_tensor} " if span > ranks else ""
        if ranks > _LARGEST_DOMAIN:
            yield f"must be at most {_LARGEST_DOMAIN}"
        if layout.expert % ranks:
            yield f"must divide the expert-parallel size, {layout.expert}"
        straddles_nodes = self.nodes > 1 and self.node_size % span
        if straddles_nodes and not self.mnnvl:
            yield f"{spanning}must divide cluster.gpus_per_node, {self.node_size}, without MNNVL"
        if span > self.domain_size:
            yield f"{spanning}must fit the domain size, {self.domain_size}"

    def describe(self, trainer: Layout, sampler: Layout) -> str:
        ours, samplers = self.ranks_per_domain(trainer), self.ranks_per_domain(sampler)
        ranks = str(ours) if ours == samplers else f"{ours} (sampler {samplers})"
        mnnvl = "on" if self.mnnvl else "off"
        return f"HybridEP: ranks per domain {ranks}, domain size {self.domain_size}, MNNVL {mnnvl}."


class _Stated(NamedTuple):
    value: Any
    place: str  # What an error about the value begins with.


def switch_off(s: Settings, reason: str) -> None:
    names = (f"hybridep.{name}" for name in keys.names_in(_SECTION))
    s.switch_off(reason, *backends.spellings(*names), *_itemise_variables(s))


def read(s: Settings, trainer: Layout, sampler: Layout) -> Topology:
    _itemise_variables(s)
    stated = {name: found for name in _VARIABLES if (found := _find(s, name))}
    values = _PRESETS.get(s[f"{_SECTION}.preset"], {}) | {n: x.value for n, x in stated.items()}
    layout = trainer if trainer.expert > 1 else sampler
    node_size = s["cluster.gpus_per_node"]
    mnnvl = values.get("mnnvl", layout.expert > 4)  # This and the 64 are NeMo RL's fallbacks.
    topology = Topology(
        max_ranks_per_domain=min(values.get("ranks_per_domain", 64), _LARGEST_DOMAIN),
        domain_size=values.get("domain_size", _LARGEST_DOMAIN if mnnvl else node_size),
        mnnvl=mnnvl,
        node_size=node_size,
        nodes=s["cluster.num_nodes"],
        chunk_tokens=_chunk_tokens(s),
    )
    _check_stated(stated, topology, layout)
    return topology


def _itemise_variables(s: Settings) -> list[str]:
    """The keys of HybridEP's variables in `env_vars`, whose entries variables.py exports."""
    ours = [f"{_ENV_VARS}.{variable}" for variable, _ in _VARIABLES.values()]
    written = s.given.get(_ENV_VARS)
    if isinstance(written, dict) and any(f"{_ENV_VARS}.{name}" in ours for name in written):
        s.itemise(_ENV_VARS)
    return ours


def _find(s: Settings, name: str) -> _Stated | None:
    """A setting from its keys, else from `env_vars`, else from the process's environment."""
    key, (variable, kind) = f"{_SECTION}.{name}", _VARIABLES[name]
    entry = f"{_ENV_VARS}.{variable}"
    if (value := backends.read(s, f"hybridep.{name}")) is not None:
        s.switch_off(f"{s.spelling(key)} is set, and wins", entry)
        return _Stated(value, s.place(key))
    if s.given.get(entry) not in (None, "") and not s.why_off(entry):
        return _Stated(s.convert(entry, kind, s.given[entry]), s.place(entry))
    if text := os.environ.get(variable):
        place = f"environment variable {variable}"
        try:
            value = convert(kind, text)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        s.record(key, value)
        return _Stated(value, place)
    return None


def _check_stated(stated: dict[str, _Stated], topology: Topology, layout: Layout) -> None:
    """A preset's number of ranks is lowered to fit, but the user's is refused."""
    ranks = stated.get("ranks_per_domain")
    if ranks and (obstacle := next(topology.obstacles(ranks.value, layout), None)):
        remedy = f"set it to {topology.ranks_per_domain(layout)}, or leave it unset"
        raise InputError(f"{ranks.place}: {ranks.value} {obstacle}; {remedy}")


def _chunk_tokens(s: Settings) -> int | None:
    tokens: int | None = s[key := f"{_SECTION}.chunk_tokens"]
    if tokens and tokens > _MAX_CHUNK_TOKENS:
        raise s.error(key, f"must be at most {_MAX_CHUNK_TOKENS}, not {tokens}")
    return tokens
