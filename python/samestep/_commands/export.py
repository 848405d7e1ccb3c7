"""`samestep export`: a checkpoint or an adapter, as a plain Hugging Face folder."""

import argparse
import json
import tempfile
from pathlib import Path

from samestep._core.paths import expand_home, find_path
from samestep._core.terminal import printable
from samestep._errors import InputError
from samestep._models.hub import ModelSource, find_model, is_checkpoint
from samestep._text import Text, has_tokenizer


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a step_N folder, or an adapter")
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder, to write to")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16"],
        default="float32",
        help="of the weights; bfloat16 rounds small changes away (default: float32)",
    )


def run(flags: argparse.Namespace) -> None:
    target = expand_home(flags.folder).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new or an empty folder.")
    source = find_model(_whole_checkpoint(flags.checkpoint), find_path)
    kept = _write(source, target, flags.precision)
    lines = [f"Wrote {target} in {flags.precision}.", _describe(source, flags.precision, kept)]
    print(printable("\n".join(filter(None, lines))), flush=True)


def _whole_checkpoint(name: str) -> str:
    """Its model/ may already be rounded, so the weights come from the rest of the checkpoint."""
    path = find_path(name)
    if path and path.resolve().name == "model" and is_checkpoint(path.resolve().parent):
        return str(path.resolve().parent)
    return name


def _write(source: ModelSource, target: Path, precision: str) -> float | None:
    """Under another name first, so that a failure leaves nothing that looks like a model."""
    text = Text(source.tokenizer) if has_tokenizer(source.tokenizer) else None

    from samestep._native import engine  # Last, so that a refusal need not wait for torch.

    # An empty folder is filled and not replaced: it may be a mount point, or the working folder.
    exists = target.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", target if exists else target.parent) as room:
        staged = Path(room, "model")
        staged.mkdir()
        additions, stop_ids = json.dumps(source.additions), text.eos_ids if text else []
        kept = engine.export_model(
            source.folder, additions, staged, precision == "bfloat16", stop_ids
        )
        if text:
            text.save(staged)
        if exists:
            for path in [*staged.iterdir()]:
                path.rename(target / path.name)
        else:
            staged.rename(target)
    return kept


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
