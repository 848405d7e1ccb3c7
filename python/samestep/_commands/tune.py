"""`samestep tune`: finds the fastest tile sizes of the experts' kernel on this machine."""

import argparse
import sys
from functools import partial
from pathlib import Path

from samestep._commands.flags import add_flag, whole_number
from samestep._core.paths import expand_home, find_path
from samestep._core.terminal import print_result
from samestep._errors import InputError
from samestep._models.hub import find_shape
from samestep._ranks.devices import DEVICES, choose_device


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that vLLM's benchmark_moe.py also has keep its names."""
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", help="a hub name or a folder; only its config is read")
    subject.add_argument(
        "--inspect", nargs="+", type=Path, metavar="FILE", help="describe tuned config files"
    )
    flag = partial(add_flag, parser)
    count = partial(flag, type=whole_number)
    count("--tp-size -tp --tensor-parallel-size", 1, "the ranks that share a layer")
    whole = "give each rank whole experts, not a slice of every one"
    flag("--enable-expert-parallel -enable-ep", None, whole, action="store_true")
    formats = ["auto", "bfloat16", "float32", "fp8_w8a8", "mxfp8"]
    flag("--dtype", "auto", "the weights' format; auto is the model's own", choices=formats)
    sizes = "the batch sizes to tune for (default: 18 sizes from 1 to 4096)"
    count("--batch-size", None, sizes, nargs="+", metavar="TOKENS")
    where = "the folder to write to (default: the first in which runs look for tuned configs)"
    flag("--save-dir", None, where, type=expand_home)
    flag("--time-budget", 300, "how long the search may take", type=float, metavar="SECONDS")
    flag("--device", "auto", "the device to tune for; auto prefers a GPU", choices=DEVICES)
    count("--seed", 0, "the seed of the random inputs that are timed")
    parser.add_argument("--tune", action="store_true", help=argparse.SUPPRESS)  # Always on.


def run(flags: argparse.Namespace) -> None:
    if flags.inspect:
        _inspect(flags.inspect, flags.device)
    else:
        _tune(flags)


def _inspect(paths: list[Path], wanted_device: str) -> None:
    """Describes every file that can be read, before it complains of the others."""
    from samestep._native import engine

    device = choose_device(wanted_device, "--device", "bfloat16")
    faults = []
    for path in paths:
        try:
            print_result(engine.inspect_config(path, device) + "\n")
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError("\n".join(faults))


def _tune(flags: argparse.Namespace) -> None:
    folder = find_shape(flags.model, find_path).folder
    device = choose_device(flags.device, "--device", flags.dtype)

    from rich.console import Console
    from rich.progress import Progress

    from samestep._native import engine

    on_terminal = sys.stdout.isatty() and sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, disable=not on_terminal) as bar:
        task = bar.add_task("Time budget")
        engine.tune(
            folder,
            flags.tp_size,
            bool(flags.enable_expert_parallel),
            engine.WeightFormat.__members__.get(flags.dtype),
            flags.batch_size or [],
            flags.save_dir,
            flags.time_budget,
            flags.seed,
            device,
            print_result,
            lambda done, total: bar.update(task, completed=done, total=total),
        )
