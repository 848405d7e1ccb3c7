"""Which of the GPUs that a process sees is its own."""

import os
import re
from collections.abc import Mapping

from samestep._ranks.world import World

Environment = Mapping[str, str]


def find_gpu(world: World | None, visible: int) -> int | None:
    """Returns torch's index of this rank's GPU, or None if the host has too few for its ranks."""
    env = os.environ
    gpus = _allocated_gpus(env, visible)
    tasks, per_task = _count(env, "SLURM_STEP_NUM_TASKS"), _gpus_per_task(env)
    # A script around srun's tasks may have set torchrun's variables.
    if world and world.launcher and (world.launcher == "srun" or tasks == world.size):
        if len(gpus) < world.on_host and not _has_bound_tasks(env, world.on_host):
            return None
        place = _count(env, "SLURM_LOCALID", world.rank % world.on_host)
        return _share(gpus, place, per_task or 1)[0]
    if tasks > 1 and per_task:
        gpus = _share(gpus, _count(env, "SLURM_LOCALID"), per_task)
    if world is None:
        return gpus[0]
    place = world.rank % world.on_host
    place = _count(env, "LOCAL_RANK", place) if world.launcher else place
    return gpus[place] if len(gpus) >= max(world.on_host, place + 1) else None


def _share(gpus: list[int], place: int, size: int) -> list[int]:
    """A task may be shown its own GPUs alone, its socket's, or all (--gpu-bind=none)."""
    first = place % max(len(gpus) // size, 1) * size
    return gpus[first : first + size]


def _allocated_gpus(env: Environment, visible: int) -> list[int]:
    """With neither a cgroup nor CUDA_VISIBLE_DEVICES, a process sees other jobs' GPUs too."""
    listed = (env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS", "")).split(",")
    ids = [int(each) for each in listed if each.isdecimal()]  # Numbered across the whole node.
    sees_others = visible > max(_count(env, "SLURM_GPUS_ON_NODE"), len(ids))
    if ids and sees_others and max(ids) < visible and "CUDA_VISIBLE_DEVICES" not in env:
        return ids
    return list(range(visible))


def _has_bound_tasks(env: Environment, tasks_on_host: int) -> bool:
    """Whether the step has a GPU for each task here, though it shows each of them only some."""
    if _gpus_per_task(env):
        return True
    if on_node := _count(env, "SLURM_GPUS_ON_NODE"):
        return on_node >= tasks_on_host
    binding = env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND", "")
    return bool(re.search(r"closest|map|mask|per_task|single:1\b", binding))


def _gpus_per_task(env: Environment) -> int:
    """Slurm writes 2, a100:2 or a100:1,v100:1, and among other resources gres/gpu:a100=2."""
    resources = env.get("SLURM_TRES_PER_TASK", "").split(",")
    per_task = [each for each in resources if re.match(r"(gres[/:])?gpu[:=]", each)]
    entries = per_task or env.get("SLURM_GPUS_PER_TASK", "").split(",")
    counts = (re.split("[:=]", entry)[-1] for entry in entries)
    return sum(int(count) for count in counts if count.isdecimal())


def _count(env: Environment, name: str, default: int = 0) -> int:
    return int(env[name]) if env.get(name, "").isdecimal() else default
