"""The model card of an export. It may be published, so it holds no path, prompt or data."""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from samestep._core.paths import find_path
from samestep._core.values import dig
from samestep._models.hub import ModelSource, is_checkpoint, is_hub_name, read_json

_METHODS = {"grpo": "GRPO", "sft": "SFT", "dpo": "DPO", "distillation": "distillation"}
_FIGURES = {
    "train/reward": "Mean reward of the last step",
    "validation/accuracy": "Mean reward in validation",
    "validation/val_loss": "Loss in validation",
    "validation/loss": "Loss in validation",
    "validation-default/accuracy": "Validation pairs ranked right",
}
_USE = """\
```python
from transformers import pipeline

generate = pipeline("text-generation", {name}, dtype="{precision}")
print(generate({prompt}))
```"""


def write_card(
    folder: Path, named: Path | None, source: ModelSource, repo: str | None, precision: str
) -> None:
    """`named` is the folder that was exported, and `repo` the model's name on the hub, if any."""
    from huggingface_hub import ModelCardData

    info = _training_info(named)
    recipe = {key: json.loads(text) for key, text in info.get("recipe", {}).items()}
    objective = recipe.get("the objective", "grpo") if info else None
    is_whole_run = bool(info) and "adapter" not in source.files
    base = _if_public(recipe.get("policy.model_name") if is_whole_run else source.base_name)
    data = ModelCardData(
        base_model=base,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["samestep", *filter(None, [objective])],
    )
    has_chat = any(folder.glob("chat_template.j*"))
    prompt = '[{"role": "user", "content": "Hello!"}]' if has_chat else '"Hello"'
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# {repo or 'A post-trained model'}",
        _describe(base, objective, info.get("total_steps"), "adapter" in source.files, precision),
        _table(info),
        _USE.format(name=json.dumps(repo or "."), precision=precision, prompt=prompt),
    ]
    (folder / "README.md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")


def _training_info(named: Path | None) -> dict[str, Any]:
    """Empty for a model or an adapter that another tool wrote."""
    folders = (named.resolve(), named.resolve().parent) if named else ()
    checkpoint = next(filter(is_checkpoint, folders), None)
    return dict(read_json(checkpoint / "training_info.json")) if checkpoint else {}


def _if_public(name: str | None) -> str | None:
    """A relative path looks like a hub name, so only one that has been downloaded counts."""
    from huggingface_hub import try_to_load_from_cache

    if not name or not is_hub_name(name) or find_path(name):
        return None
    with suppress(ValueError):  # The hub has rules of its own for names.
        return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else None
    return None


def _describe(
    base: str | None, objective: str | None, step: int | None, is_merged: bool, precision: str
) -> str:
    origin = f"[{base}](https://huggingface.co/{base})" if base else "a base model"
    training = f" after {step:,} steps of {_METHODS[objective]}" if objective else ""
    merged = ", with a LoRA adapter merged in" if is_merged else ""
    return (
        f"This is {origin}{training}{merged}. Samestep {version('samestep')} wrote it in "
        f"{precision}. The base model's licence applies."
    )


def _table(info: dict[str, Any]) -> str:
    figures = ((label, dig(info, "metrics", name)) for name, label in _FIGURES.items())
    rows = [f"| {label} | {value:.4g} |" for label, value in figures if value is not None]
    return "\n".join(["| Figure | Value |", "|---|---|", *rows]) if rows else ""
