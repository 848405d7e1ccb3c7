"""Which rank this process is, from what torchrun or Slurm put in its environment."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from samestep._errors import InputError
from samestep._ranks.sockets import LOOPBACK


@dataclass(frozen=True)
class World:
    """The ranks of a run, as one of them sees them."""

    rank: int
    size: int
    on_host: int  # The ranks that share this host.
    host: str  # Where rank 0, or torchrun, serves the store through which ranks meet.
    port: int
    launcher: str | None = None  # None: rank 0 starts the others itself.
    attempt: str = "0"  # torchrun may start the ranks again, on the same store.
    store_is_launchers: bool = False
    mismatch: str | None = None  # Why the recipe does not fit what the launcher started.


def find_world(per_node: int, nodes: int, env: Mapping[str, str] = os.environ) -> World | None:
    """Returns None for a recipe of one rank, which each of a launcher's processes runs alone."""
    size = per_node * nodes
    if size == 1:
        return None
    world = _from_torchrun(env, per_node) or _from_slurm(env, per_node)
    if world is None and nodes > 1:
        raise InputError(
            f"cluster.num_nodes is {nodes}, so torchrun or srun must start the {size} ranks. "
            "To run on this host alone, set cluster.num_nodes=1."
        )
    if world is None:
        return World(0, size, size, LOOPBACK, 0)
    if world.size != size:
        mismatch = (
            f"{world.launcher} started {world.size} ranks, but cluster.gpus_per_node x "
            f"cluster.num_nodes is {per_node} x {nodes}. Make them equal, on every host."
        )
        return replace(world, mismatch=mismatch)
    return world


def describe_unused_launcher(env: Mapping[str, str] = os.environ) -> list[str]:
    """Warns if torchrun started several processes for a recipe of one rank."""
    if "TORCHELASTIC_RUN_ID" not in env or env.get("WORLD_SIZE") == "1":
        return []
    return ["Each of torchrun's processes trains by itself, as cluster.gpus_per_node is 1."]


def _from_torchrun(env: Mapping[str, str], per_node: int) -> World | None:
    if "RANK" not in env or _number(env, "WORLD_SIZE", 1) == 1:
        return None
    if not env.get("MASTER_ADDR"):
        raise InputError("RANK and WORLD_SIZE are set, so MASTER_ADDR must name rank 0's host.")
    size = _number(env, "WORLD_SIZE")
    return World(
        _number(env, "RANK", below=size),
        size,
        _number(env, "LOCAL_WORLD_SIZE", per_node),
        env["MASTER_ADDR"],
        _number(env, "MASTER_PORT", below=2**16),
        "torchrun",
        env.get("TORCHELASTIC_RESTART_COUNT", "0"),
        env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _from_slurm(env: Mapping[str, str], per_node: int) -> World | None:
    # A batch script has SLURM_NTASKS too, but only srun's tasks belong to a step.
    size = _number(env, "SLURM_STEP_NUM_TASKS", 1)
    if size == 1:
        return None
    # Below the ephemeral ports, and different for the jobs and steps that share a host.
    port = 20000 + (_number(env, "SLURM_JOB_ID") * 16 + _number(env, "SLURM_STEP_ID", 0)) % 12000
    hosts = _number(env, "SLURM_STEP_NUM_NODES", 0)
    first = env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST", ""))
    if hosts != 1 and not first:
        raise InputError("SLURM_STEP_NODELIST is not set, so MASTER_ADDR must name rank 0's host.")
    return World(
        _number(env, "SLURM_PROCID", below=size),
        size,
        math.ceil(size / hosts) if hosts else per_node,
        LOOPBACK if hosts == 1 else first,
        _number(env, "MASTER_PORT", port, below=2**16),
        "srun",
    )


def first_host(hosts: str) -> str:
    """Of a list in Slurm's notation: `gpu[03-05,9],login` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _number(
    env: Mapping[str, str], name: str, default: int | None = None, below: int = 2**63
) -> int:
    text = env.get(name, "")
    if not text and default is not None:
        return default
    if not text.isdecimal() or int(text) >= below:
        limit = f" below {below}" if below < 2**63 else ""
        raise InputError(f"The variable {name} must be a whole number{limit}, not {text!r}.")
    return int(text)
