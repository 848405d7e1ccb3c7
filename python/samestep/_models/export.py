"""Writes a checkpoint or an adapter as a plain Hugging Face folder, with a model card."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from samestep._core.paths import find_path
from samestep._errors import InputError
from samestep._models.card import write_card
from samestep._models.hub import ModelSource, find_model, is_checkpoint
from samestep._models.upload import open_repo
from samestep._text import Text, has_tokenizer


class Exported(NamedTuple):
    source: ModelSource
    kept: float | None  # For an adapter, the share of its effect that survived rounding.
    repo: str | None  # The full name of the hub's repository, which is ready for it.


def export(name: str, target: Path, precision: str, repo: str | None = None) -> Exported:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new or an empty folder.")
    path = find_path(name)
    if path and path.resolve().name == "model" and is_checkpoint(path.resolve().parent):
        name = str(path.resolve().parent)  # model/ may be rounded. The FP32 weights are beside it.
    source = find_model(name, find_path)
    text = Text(source.tokenizer) if has_tokenizer(source.tokenizer) else None

    repo = repo and open_repo(repo)  # Before the export, which may take long.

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
        write_card(staged, path, source, repo, precision)
        if exists:
            for file in [*staged.iterdir()]:
                file.rename(target / file.name)
        else:
            staged.rename(target)
    return Exported(source, kept, repo)
