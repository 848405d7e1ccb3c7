"""The samestep command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from samestep._core.garbage import collect_less_often
from samestep._core.terminal import escape_diagnostics, print_notice, printable
from samestep._errors import InputError, RunError

_FAILED, _BAD_INPUT = 1, 2

# Each has a module of its name, with add_flags(parser) and run(flags), which may give an exit
# status. Only the chosen command's module is imported.
_COMMANDS = {
    "train": "train from a recipe, or resume",
    "plan": "check a recipe and predict its memory, without loading weights",
    "eval": "measure the reward, pass@k, and the share of groups that would teach",
    "export": "write a checkpoint or an adapter as a plain Hugging Face model",
    "report": "write an HTML page about runs",
    "check": "judge gates on a run's metrics",
    "serve": "answer OpenAI's API with a model",
    "tune": "tune the experts' kernel for this machine",
}


def main(argv: Sequence[str] | None = None) -> int:
    escape_diagnostics()
    collect_less_often()
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except (InputError, ImportError) as error:
        return _fail(error, _BAD_INPUT)
    except (RunError, OSError) as error:
        return _fail(error, _FAILED)
    except MemoryError:
        remedy = (
            "lower policy.train_micro_batch_size or policy.generation.cache_tokens, "
            "or set policy.activation_checkpointing"
        )
        return _fail(f"out of memory: {remedy}.", _FAILED)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(words: list[str]) -> int:
    name = _parser().parse_args(words[:1]).command
    meaning = _COMMANDS[name]
    command = import_module(f"samestep._commands.{name}")
    parser = argparse.ArgumentParser(prog=f"samestep {name}", description=meaning)
    command.add_flags(parser)
    # Flags may come between overrides, but argparse's intermixed parsing mishandles a "--".
    parse = parser.parse_known_args if "--" in words else parser.parse_known_intermixed_args
    flags, unknown = parse(words[1:])
    if unknown:
        parser.error(printable(f"unrecognised arguments: {' '.join(unknown)}"))
    return command.run(flags) or 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="samestep", description="GRPO post-training.")
    parser.add_argument("--version", action="version", version=f"samestep {version('samestep')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, meaning in _COMMANDS.items():
        commands.add_parser(name, help=meaning)
    return parser


def _fail(error: object, status: int) -> int:
    print_notice(f"samestep: error: {error}")
    return status
