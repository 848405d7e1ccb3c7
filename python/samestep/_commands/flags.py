"""Flags that several commands have."""

import argparse
from typing import Any

from samestep._errors import InputError


def add_flag(
    parser: argparse.ArgumentParser, names: str, default: object, meaning: str, **options: Any
) -> None:
    """Spaces separate a flag's names. Its help ends with its default, if it has one."""
    shown = "" if default is None else f" (default: {default})"
    parser.add_argument(*names.split(), default=default, help=meaning + shown, **options)


def add_recipe_flags(parser: argparse.ArgumentParser, *, with_json: bool = False) -> None:
    parser.usage = "%(prog)s [--config] RECIPE [OVERRIDE ...]" + " [--json]" * with_json
    parser.add_argument("--config", metavar="RECIPE", help="a YAML file; --config may be left out")
    parser.add_argument("words", nargs="*", metavar="OVERRIDE", help="sets a key: grpo.seed=1")
    if with_json:
        parser.add_argument("--json", action="store_true", help="print one JSON object")


def recipe_and_overrides(flags: argparse.Namespace) -> tuple[str, list[str]]:
    if flags.config is None and not flags.words:
        raise InputError("name a recipe, and then any overrides: RECIPE [OVERRIDE ...]")
    recipe, *overrides = flags.words if flags.config is None else [flags.config, *flags.words]
    return recipe, overrides


def whole_number(text: str, least: int = 0, bits: int = 63) -> int:
    if not text.isdecimal() or not least <= int(text) < 2**bits:
        span = f"from {least} to 2^{bits} - 1"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {span}")
    return int(text)
