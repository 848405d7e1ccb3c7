"""`samestep tune`: finds the fastest tile sizes of the experts' kernel on this machine."""

import argparse
import sys
from pathlib import Path

from samestep._commands.flags import whole_number
from samestep._core.paths import expand_home
from samestep._core.terminal import print_result
from samestep._errors import InputError
from samestep._models.hub import fetch_config
from samestep._ranks.devices import DEVICES, choose_device


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that vLLM's benchmark_moe.py also has keep its names."""
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", help="a hub name or a folder; only its config is read")
    subject.add_argument(
        "--inspect", nargs="+", type=Path, metavar="FILE", help="describe tuned config files"
    )
    parser.add_argument(
        *("--tp-size", "-tp", "--tensor-parallel-size"),
        type=whole_number,
        default=1,
        help="the ranks that share a layer (default: 1)",
    )
    parser.add_argument(
        *("--enable-expert-parallel", "-enable-ep"),
        action="store_true",
        help="give each rank whole experts, not a slice of every one",
    )
    parser.add_argument(
        "--dtype",
        choices=["auto", "bfloat16", "float32", "fp8_w8a8", "mxfp8"],
        default="auto",
        help="of the weights (default: the model's)",
    )
    parser.add_argument(
        "--batch-size",
        nargs="+",
        type=whole_number,
        default=[],
        metavar="TOKENS",
        help="(default: 18 sizes from 1 to 4096)",
    )
    parser.add_argument(
        "--save-dir", type=expand_home, help="(default: the first folder that runs read)"
    )
    parser.add_argument(
        "--time-budget", type=float, default=300, metavar="SECONDS", help="(default: 300)"
    )
    parser.add_argument("--device", choices=DEVICES, default="auto", help="(default: auto)")
    parser.add_argument("--seed", type=whole_number, default=0, help="of the trial inputs")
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
    folder = fetch_config(flags.model)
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
            flags.enable_expert_parallel,
            engine.WeightFormat.__members__.get(flags.dtype),
            flags.batch_size,
            flags.save_dir,
            flags.time_budget,
            flags.seed,
            device,
            print_result,
            lambda done, total: bar.update(task, completed=done, total=total),
        )
