"""`samestep plan`: prints what a recipe would do, and whether it would fit."""

import argparse
import json
from collections.abc import Callable, Iterator
from textwrap import indent
from typing import Any

import yaml

from samestep._commands.flags import add_recipe_flags, recipe_and_overrides
from samestep._core.terminal import printable
from samestep._recipe.opening import open_recipe
from samestep._run.plan import make_plan
from samestep._run.prediction import describe_fit, in_units

Plan = dict[str, Any]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_recipe_flags(parser, with_json=True)


def run(flags: argparse.Namespace) -> None:
    with open_recipe(*recipe_and_overrides(flags)) as recipe:
        plan = make_plan(recipe)
    print(json.dumps(plan, indent=2) if flags.json else printable(_describe(plan)), flush=True)


def _describe(plan: Plan) -> str:
    """The long sections come first, so that the verdict stays on the screen."""
    sections = {
        "Recipe": [yaml.safe_dump(plan["recipe"], sort_keys=False, allow_unicode=True).rstrip()],
        "Ignored keys": [f"{key}: {why}" for key, why in plan["ignored_keys"].items()],
        "Data": _data(plan["data"]) if plan["data"] else [],
        "Layout": [_ranks(plan), *plan["notices"]],
    }
    if "fit" in plan:
        for name, role in plan["roles"].items():
            sections[f"Memory of a {name} rank"] = [*_memory(role)]
        sections["Disk and network"] = [_disk(plan["checkpoint"]), _traffic(plan)]
        sections["Predicted step time"] = [*_step_time(plan["predicted_step_time"])]
    sections["Could not look up"] = [f"The {x}: {why}" for x, why in plan["not_found"].items()]
    sections["Will it fit?"] = [*_verdict(plan)]
    return "\n\n".join(
        f"{title}\n" + indent("\n".join(lines), "  ") for title, lines in sections.items() if lines
    )


def _data(data: dict[str, Any]) -> list[str]:
    counts = f"{data['train_prompts']:,} training and {data['validation_prompts']:,} validation"
    if "first_row" in data:
        texts = [*map(_bracketed, data["first_row"])]
        heading = f"{counts} rows. The first is trained on what stands ⟦in brackets⟧:"
    else:
        texts = [data["prompt"]]
        heading = f"{counts} prompts. The first has {len(data['prompt_ids']):,} tokens:"
    return [heading, "\n\n".join(indent(text, "| ", lambda _: True) for text in texts)]


def _bracketed(parts: list[dict[str, Any]]) -> str:
    return "".join(f"⟦{part['text']}⟧" if part["trained"] else part["text"] for part in parts)


def _ranks(plan: Plan) -> str:
    ranks = "One rank" if plan["ranks"] == 1 else f"{plan['ranks']:,} ranks"
    guessed = plan["recipe"]["cluster"]["device"] == "auto"
    hint = " To plan for another device, set cluster.device." if guessed else ""
    return f"{ranks} on {plan['device']}.{hint}"


def _memory(role: dict[str, Any]) -> Iterator[str]:
    yield from _table(role["phases"], in_units)
    if offloaded := role["offloaded_bytes"]:
        yield f"Idle state is offloaded, to {in_units(offloaded)} of the host's memory."


def _step_time(time: dict[str, Any] | None) -> Iterator[str]:
    if not time:
        yield "Set cluster.hardware.tflops and memory_gb_s to what one rank sustains."
        return
    yield from _table(time["phases"], "{:,.2f} s".format)
    figures = ", ".join(f"{name} {value:g}" for name, value in time["hardware"].items())
    yield (
        f"{time['seconds']:,.1f} s a step, with {time['collective_calls']:,} collective calls. "
        "This is a prediction for samples at their longest, and leaves out rewards."
    )
    yield f"It assumes cluster.hardware: {figures}."


def _table(phases: dict[str, dict[str, float]], show: Callable[[float], str]) -> Iterator[str]:
    parts = dict.fromkeys(part for phase in phases.values() for part in phase)
    rows = {
        part.replace("_", " "): [show(x[part]) if x.get(part) else "-" for x in phases.values()]
        for part in parts
    }
    totals = [show(sum(phase.values())) for phase in phases.values()]
    width = max(map(len, rows))
    for name, cells in ({"": [*phases]} | rows | {"total": totals}).items():
        yield name.ljust(width) + "".join(f" {cell:>11}" for cell in cells)


def _disk(checkpoint: dict[str, Any] | None) -> str:
    if not checkpoint:
        return "No checkpoint is saved."
    each = f"A checkpoint takes {in_units(checkpoint['bytes'])}"
    if checkpoint["disk_bytes"] is None:
        return f"{each}, and all are kept."
    most = f"{checkpoint['most_on_disk']} on disk at once: {in_units(checkpoint['disk_bytes'])}"
    return f"{each}, with at most {most}."


def _traffic(plan: Plan) -> str:
    kinds = plan["cross_domain_bytes_per_step"].items()
    sizes = ", ".join(f"{kind} {in_units(count)}" for kind, count in kinds if count)
    return f"Across domains in a step: {sizes or 'nothing'}."


def _verdict(plan: Plan) -> Iterator[str]:
    if "fit" not in plan:
        yield "That cannot be said without the model's config.json."
        return
    peak = in_units(plan["peak_bytes_per_rank"])
    yield (
        f"{plan['parameters']:,} parameters. A rank peaks at {peak}, "
        f"with sequences of {plan['lengths']['sequence_tokens']:,} tokens."
    )
    yield describe_fit(plan["fit"])
    if not plan["recipe"]["cluster"]["memory_per_rank_gib"]:
        yield "To plan for another machine, set cluster.memory_per_rank_gib."
