"""Writes a checkpoint or an adapter as a plain Hugging Face folder."""

import json
import tempfile
from pathlib import Path

from samestep._core.paths import find_path
from samestep._errors import InputError
from samestep._models.hub import ModelSource, find_model, is_checkpoint
from samestep._text import Text, has_tokenizer


def export(name: str, target: Path, precision: str) -> tuple[ModelSource, float | None]:
    """Returns what was read and, for an adapter, the share of its effect that survived rounding."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new or an empty folder.")
    path = find_path(name)
    if path and path.resolve().name == "model" and is_checkpoint(path.resolve().parent):
        name = str(path.resolve().parent)  # model/ may be rounded. The FP32 weights are beside it.
    source = find_model(name, find_path)
    text = Text(source.tokenizer) if has_tokenizer(source.tokenizer) else None

    from samestep._native import engine  # Last, so that a refusal need not wait for torch.

    # The model is staged in a temporary folder, so that a failure leaves no partial one.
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
    return source, kept
