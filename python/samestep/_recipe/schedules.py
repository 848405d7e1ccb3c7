"""Turns learning-rate and weight-decay settings into the engine's lists of phases.

At rollout n, counted from 0, the engine takes the last phase with start <= n, and t = n - start:

    constant      from
    linear        from + (to - from) * min(t, steps) / steps
    cosine        to + (from - to) * (1 + cos(pi * min(t, steps) / steps)) / 2
    inverse_sqrt  max(to, from * sqrt(steps / (steps + t)))
    exponential   from * (to / from) ** (t / steps)
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from samestep._recipe.keys import HONOURED
from samestep._recipe.settings import Settings

Phase = dict[str, Any]

_NEVER = 2**31  # A step that no run reaches.
_MAX_COSINE_SWINGS = 1001  # Odd, so that the last one ends at the bottom.
_MAX_TABULATED_STEPS = 100_000

# Class -> argument -> (kind, torch's default).
_TORCH_SCHEDULERS: dict[str, dict[str, tuple[str, Any]]] = {
    "ConstantLR": {"factor": ("fraction", 1 / 3), "total_iters": ("natural", 5)},
    "LinearLR": {
        "start_factor": ("probability", 1 / 3),
        "end_factor": ("fraction", 1.0),
        "total_iters": ("count", 5),
    },
    "CosineAnnealingLR": {"T_max": ("count", None), "eta_min": ("nonnegative", 0.0)},
    "ExponentialLR": {"gamma": ("probability", None)},
}
_TORCH_MODULE = "torch.optim.lr_scheduler."

# Megatron's cool-downs that are none of the engine's shapes: the share left at progress x.
_TABULATED: dict[str, Callable[[float], float]] = {
    "exponential": lambda x: 2 * 0.5**x - 1,
    "minus_sqrt": lambda x: 1 - x**0.5,
}


def _phase(start: int, shape: str, first: float, last: float, steps: int) -> Phase:
    return {"start": start, "shape": shape, "from": first, "to": last, "steps": steps}


def _constant(start: int, value: float) -> Phase:
    return _phase(start, "constant", value, value, 1)


def learning_rate(s: Settings) -> list[Phase]:
    return _warm_up_and_decay(s) if s["policy.lr_schedule"] else _torch_schedule(s)


def weight_decay(s: Settings) -> list[Phase]:
    first, last = s["policy.weight_decay"], s["policy.final_weight_decay"]
    shape = s["policy.weight_decay_schedule"] or "constant"
    if shape != "constant":
        s.convert("policy.final_weight_decay", "nonnegative", last)
        return [_phase(0, shape, first, last, _run_length(s, "policy.weight_decay_schedule"))]
    if last not in (None, first):
        problem = f"differs from {s.spelling('policy.weight_decay')}, but the schedule is constant"
        raise s.error("policy.final_weight_decay", problem)
    return [_constant(0, first)]


def notices(s: Settings) -> list[str]:
    """A warm-up does not shrink with the run, so that a short run is the start of a long one."""
    steps, phases = stated_run_length(s), learning_rate(s)
    first = phases[0]
    if not steps or first["shape"] != "linear" or first["from"] >= first["to"]:
        return []
    length = min([first["steps"], *(phase["start"] for phase in phases[1:])])
    if steps >= length:
        return []
    reached = first["from"] + (first["to"] - first["from"]) * (steps - 1) / first["steps"]
    return [
        f"The warm-up takes {length:,} steps and the run {steps:,}, so the learning rate reaches "
        f"only {reached:.2g} of {first['to']:.2g}. For none, set policy.lr_schedule: constant and "
        "no warmup_steps."
    ]


def stated_run_length(s: Settings) -> int | None:
    """NeMo RL's recipes write the default to mean that there is no limit."""
    steps: int | None = s["grpo.max_num_steps"]
    return None if steps == HONOURED["grpo.max_num_steps"].default else steps


def _run_length(s: Settings, needed_by: str) -> int:
    if (steps := stated_run_length(s)) is None:
        raise s.error(needed_by, "needs to know the length of the run; set grpo.max_num_steps")
    return max(steps, 1)


def _warm_up_and_decay(s: Settings) -> list[Phase]:
    lr, warmup = s["policy.lr"], s["policy.warmup_steps"] or 0
    first = lr / 10 if s["policy.warmup_lr"] is None else s["policy.warmup_lr"]
    if warmup and first > lr:
        raise s.error("policy.warmup_lr", f"{first} is above the learning rate, {lr}")
    opening = _phase(0, "linear", first, lr, warmup) if warmup else _constant(0, lr)
    decay = [] if s["policy.lr_schedule"] == "constant" else _decay(s, lr, warmup)
    return decay if decay and decay[0]["start"] == 0 else [opening, *decay]


def _decay(s: Settings, lr: float, warmup: int) -> list[Phase]:
    shape, floor = s["policy.lr_schedule"], s["policy.min_lr"] or 0.0
    end = s["policy.decay_steps"] or _run_length(s, "policy.lr_schedule")
    if s["policy.decay_steps"] is None and "policy.warmup_steps" in s.sources:
        end = max(end, warmup + 1)  # A short run may end within Megatron's default warm-up.
    if floor > lr:
        raise s.error("policy.min_lr", f"{floor} is above the learning rate, {lr}")
    if warmup >= end:
        raise s.error("policy.warmup_steps", f"must be below {end}, the step at which decay ends")
    if shape in ("linear", "cosine"):
        return [_phase(warmup, shape, lr, floor, end - warmup)]
    if shape in ("inverse_sqrt", "inverse-square-root"):
        start = max(warmup, 1)
        return [_phase(start, "inverse_sqrt", lr, floor, start), _constant(end + 1, floor)]

    steps = s.convert("policy.cooldown_steps", "count", s["policy.cooldown_steps"])
    shape = s["policy.cooldown_shape"] or "linear"
    longest = min(end - warmup, _MAX_TABULATED_STEPS if shape in _TABULATED else _NEVER)
    if steps > longest:
        raise s.error("policy.cooldown_steps", f"must be at most {longest} in this schedule")
    if shape not in _TABULATED:
        return [_phase(end - steps, shape, lr, floor, steps)]
    shares = (_TABULATED[shape](t / steps) for t in range(steps + 1))
    return [_constant(n, floor + (lr - floor) * x) for n, x in enumerate(shares, end - steps)]


def _torch_schedule(s: Settings) -> list[Phase]:
    """One scheduler, or a list of them and their milestones, as for torch's SequentialLR."""
    key = "policy.scheduler"
    written = s[key]
    if not written:
        return [_constant(0, s["policy.lr"])]
    entries = {key: written}
    if isinstance(written, list):
        entries = {f"{key}.{index}": entry for index, entry in enumerate(written)}
    schedulers, bounds = [], [0, _NEVER]
    for place, entry in entries.items():
        if list(s.convert(place, "map", entry)) == ["milestones"]:
            bounds[1:-1] = s.convert(f"{place}.milestones", "ids", entry["milestones"])
        else:
            schedulers.append(place)
    if len(bounds) != len(schedulers) + 1 or any(a > b for a, b in pairwise(bounds[:-1])):
        raise s.error(key, "needs a list of rising `milestones`, one fewer than its schedulers")
    return [
        phase
        for place, (start, end) in zip(schedulers, pairwise(bounds), strict=True)
        for phase in _torch_phases(s, start, *_torch_arguments(s, place, entries[place]))
        if phase["start"] < end
    ]


def _torch_arguments(s: Settings, key: str, entry: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    for name in entry:
        if name not in ("name", "kwargs"):
            raise s.error(f"{key}.{name}", "unknown key; a scheduler has `name` and `kwargs`")
    classes = "|".join(_TORCH_MODULE + name for name in _TORCH_SCHEDULERS)
    name = s.convert(f"{key}.name", classes, entry.get("name")).removeprefix(_TORCH_MODULE)
    known = _TORCH_SCHEDULERS[name]
    given = s.convert(f"{key}.kwargs", "map|null", entry.get("kwargs")) or {}
    for argument in given:
        if argument not in known:
            raise s.error(f"{key}.kwargs.{argument}", f"{name} takes only {', '.join(known)}")
    return name, {
        argument: s.convert(f"{key}.kwargs.{argument}", kind, given.get(argument, default))
        for argument, (kind, default) in known.items()
    }


def _torch_phases(s: Settings, start: int, name: str, kwargs: dict[str, Any]) -> list[Phase]:
    lr = s["policy.lr"]
    if name == "LinearLR":
        first, last = lr * kwargs["start_factor"], lr * kwargs["end_factor"]
        return [_phase(start, "linear", first, last, kwargs["total_iters"])]
    if name == "ConstantLR":
        scaled = [_constant(start, lr * kwargs["factor"])] if kwargs["total_iters"] else []
        return [*scaled, _constant(start + kwargs["total_iters"], lr)]
    if name == "ExponentialLR":
        shape = "exponential" if lr else "constant"  # The engine would divide 0 by 0.
        return [_phase(start, shape, lr, lr * kwargs["gamma"], 1)]
    # After T_max torch's cosine climbs back up, and goes on swinging.
    steps, ends = kwargs["T_max"], (lr, kwargs["eta_min"])
    last = _NEVER if s["grpo.max_num_steps"] is None else s["grpo.max_num_steps"]
    starts = range(start, max(last, start + 1), steps)[:_MAX_COSINE_SWINGS]
    return [_phase(n, "cosine", ends[i % 2], ends[1 - i % 2], steps) for i, n in enumerate(starts)]
