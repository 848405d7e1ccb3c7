"""`samestep export`: a checkpoint or an adapter, as a plain Hugging Face folder."""

import argparse

from samestep._commands.flags import add_flag
from samestep._core.paths import expand_home
from samestep._core.terminal import print_result
from samestep._models.export import export
from samestep._models.hub import ModelSource
from samestep._models.upload import upload


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a step_N folder, or an adapter")
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder, to write to")
    meaning = "the weights' format; bfloat16 rounds small changes away"
    add_flag(parser, "--precision", "float32", meaning, choices=["float32", "bfloat16"])
    pushes = "also uploads it to this repository on the hub, which is private if it is new"
    add_flag(parser, "--push", None, pushes, metavar="REPO")


def run(flags: argparse.Namespace) -> None:
    target = expand_home(flags.folder).resolve()
    source, kept, repo = export(flags.checkpoint, target, flags.precision, flags.push)
    lines = [f"Wrote {target} in {flags.precision}.", _describe(source, flags.precision, kept)]
    print_result("\n".join(filter(None, lines)))
    if repo:
        print_result(f"Pushed it: {upload(target, repo)}")


def _describe(source: ModelSource, precision: str, kept: float | None) -> str:
    if kept is not None:
        advice = (
            "Load it in float32: bfloat16 would round the weights again."
            if precision == "float32"
            else "--precision float32 keeps all of it."
        )
        share = min(max(kept, 0.0), 1.0)
        return f"The rounding kept {share:.0%} of the adapter's effect on the weights. {advice}"
    if "adapter" in source.files:
        return "The adapter changes no weight."
    return "The weights come from the run's FP32 masters." if "masters" in source.files else ""
