"""`samestep eval`: how the policy does on a recipe's prompts, and whether it could learn."""

import argparse
import json
from typing import Any

from samestep._commands.flags import add_flag, add_recipe_flags, recipe_and_overrides
from samestep._core.terminal import printable
from samestep._run.evaluate import evaluate_on_this_rank

_MEANS = "length", "truncation_rate", "groups_with_gradient"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_recipe_flags(parser, with_json=True)
    parser.usage = f"{parser.usage} [--temperature T] [--success FUNCTION] [--output FILE]"
    greedy = "the sampling temperature; 0 gives one greedy reply to each prompt"
    add_flag(parser, "--temperature", None, greedy, type=float, metavar="T")
    passes = "the reward function whose score above 0 is a pass, or another as file.py:name"
    add_flag(parser, "--success", None, passes, metavar="FUNCTION")
    add_flag(parser, "-o --output", None, "a JSONL file for the samples", metavar="FILE")


def run(flags: argparse.Namespace) -> None:
    keywords = {"temperature": flags.temperature}
    found, groups = evaluate_on_this_rank(
        *recipe_and_overrides(flags), keywords, flags.success, flags.output, owns_process=True
    )
    if groups is not None:
        text = json.dumps(found, indent=2) if flags.json else printable(_describe(found))
        print(text, flush=True)


def _describe(found: dict[str, Any]) -> str:
    rows = {f"pass@{k}": value for k, value in found["pass_at_k"].items()}
    rows["score"] = found["score"]
    if len(found["functions"]) > 1:
        rows |= {f"  {name}": function["score"] for name, function in found["functions"].items()}
    rows |= {name.replace("_", " "): found[name] for name in _MEANS}
    heading = (
        "{prompts:,} of {prompts_in_split:,} {split} prompts, {samples:,} samples, "
        "{unscored_samples:,} unscored. +/- is one standard error over prompts."
    )
    lines, width = [heading.format(**found)], max(map(len, rows))
    for name, value in rows.items():
        mean, error = (
            "-" if value[key] is None else f"{value[key]:.3f}" for key in ("mean", "standard_error")
        )
        fewer = f"  ({value['prompts']:,} prompts)" if value["prompts"] < found["prompts"] else ""
        lines.append(f"{name:<{width}} {mean:>9} +/- {error}{fewer}")
    return "\n".join(lines)
