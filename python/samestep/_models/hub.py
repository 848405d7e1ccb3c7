"""Finds the files of a named model: a Hugging Face folder, a PEFT adapter or a checkpoint.

A name that is not a folder is downloaded from the hub. A model is only data: its Python files and
pickled weights are never downloaded or opened.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep._core.paths import Locate, find_path
from samestep._errors import InputError, NotFound
from samestep._files import read_text
from samestep._models.download import WEIGHT_FILES, download, without_config
from samestep._text import has_tokenizer

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CONFIG_FILES = ["config.json", _ADAPTER_CONFIG, "base_config.json"]
_TOKENIZER_FILES = [
    *_CONFIG_FILES,  # config.json chooses the tokenizer's class.
    "generation_config.json",
    "*processor_config.json",  # A multimodal model's, which go to its export.
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
]
_MAX_CONFIG_CHARS = 1 << 24


@dataclass(frozen=True)
class ModelSource:
    folder: Path  # A plain Hugging Face folder. For an adapter, that of its base model.
    tokenizer: Path
    # As the engine's ModelAdditions: files that lie outside `folder`, and what to call it.
    files: dict[str, Path] = field(default_factory=dict)
    base_name: str | None = None
    base_revision: str | None = None

    def for_engine(self) -> dict[str, Any]:
        return {"model_folder": str(self.folder), "model_additions": self.additions}

    @property
    def additions(self) -> dict[str, str | None]:
        files = {role: str(path) for role, path in self.files.items()}
        return {**files, "base_name": self.base_name, "base_revision": self.base_revision}


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


def is_checkpoint(folder: Path) -> bool:
    return (folder / "training_info.json").is_file() and not (folder / "config.json").exists()


def find_model(name: str, locate: Locate) -> ModelSource:
    """Finds a model with its config, tokenizer and weights."""
    source = _find(name, locate, _TOKENIZER_FILES + WEIGHT_FILES)
    if not any(source.folder.glob("*.safetensors")):
        raise InputError(
            f"{name} has no .safetensors weights in {source.folder}. If it has another format, "
            "load it with transformers and write it out with save_pretrained."
        )
    if adapter := source.files.get("adapter"):
        _refuse_other_base(adapter.resolve().parent, source)
    return source


def _refuse_other_base(checkpoint: Path, source: ModelSource) -> None:
    """An adapter names its base model, and that name may now hold other weights."""
    if not is_checkpoint(checkpoint):
        return
    from samestep._native import engine

    match read_json(checkpoint / "training_info.json"):
        case {"model_fingerprint": {"weights": saved}}:
            if saved != engine.digest_weights(source.folder):
                raise InputError(
                    f"{source.base_name} no longer has the weights that {checkpoint} was trained "
                    f"on. Copy its adapter/ elsewhere, and set base_model_name_or_path in the "
                    f"copy's {_ADAPTER_CONFIG} to the model that you mean."
                )


def find_shape(name: str, locate: Locate) -> ModelSource:
    """Finds only a model's config and any adapter, which decide its shape."""
    return _find(name, locate, [*_CONFIG_FILES, _ADAPTER_WEIGHTS])


def fetch_tokenizer(name: str, locate: Locate) -> Path:
    """The folder with a model's tokenizer. No weights are downloaded."""
    folder = _model_within(_fetch(name, locate, None, _TOKENIZER_FILES))
    if not _is_adapter(folder):
        return folder
    if has_tokenizer(own := _companions_of(folder)):
        return own
    return _find_base(name, folder, locate, _TOKENIZER_FILES).tokenizer


def _find(name: str, locate: Locate, patterns: list[str]) -> ModelSource:
    named = _fetch(name, locate, None, patterns)
    folder = _model_within(named)
    if not _is_adapter(folder):
        has_masters = folder != named and any(named.glob("state/master*.safetensors"))
        files = {"masters": named / "state"} if has_masters else {}
        return _plain(name, folder, locate, None, files)
    if not (folder / _ADAPTER_WEIGHTS).exists():
        raise InputError(
            f"{name} has no {_ADAPTER_WEIGHTS} in {folder}. If the adapter has another format, "
            "load it with PEFT and write it out with save_pretrained."
        )
    base = _find_base(name, folder, locate, patterns)
    own = _companions_of(folder)
    # Only a checkpoint of format 1 has a config.json there, beside its merged weights.
    config = own / "config.json" if own != folder else None
    files = {
        "adapter": folder,
        "config": config if config and config.exists() else own / "base_config.json",
        "generation_config": own / "generation_config.json",
    }
    return ModelSource(
        base.folder,
        own if has_tokenizer(own) else base.tokenizer,
        {role: path for role, path in files.items() if path.exists()},
        base.base_name,
        base.base_revision,
    )


def _plain(
    name: str, folder: Path, locate: Locate, revision: str | None, files: dict[str, Path]
) -> ModelSource:
    if not (folder / "config.json").is_file():
        raise without_config(name)
    if locate(name):
        return ModelSource(folder, folder, files, str(folder.resolve()))
    return ModelSource(folder, folder, files, name, revision)


def _find_base(name: str, adapter: Path, locate: Locate, patterns: list[str]) -> ModelSource:
    if locate(name) and _has_weights(adapter):  # As in transformers, they are then its base.
        return _plain(name, adapter, locate, None, {})
    base, revision = _read_base(adapter / _ADAPTER_CONFIG)
    near = _locate_near(adapter, locate)
    try:
        folder = _model_within(_fetch(base, near, revision, patterns))
        if _is_adapter(folder) and not _has_weights(folder):
            raise InputError(f"{base} is an adapter too. Merge that one with `samestep export`.")
        return _plain(base, folder, near, revision, {})
    except InputError as error:
        raise type(error)(
            f"{name} is an adapter for {base}. {error} If that model has moved, set "
            f"base_model_name_or_path in {adapter / _ADAPTER_CONFIG}."
        ) from error


def read_json(path: Path) -> Any:
    text = read_text(path, _MAX_CONFIG_CHARS)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error


def _read_base(path: Path) -> tuple[str, str | None]:
    match settings := read_json(path):
        case {"base_model_name_or_path": str(base)} if base:
            return base, str(settings.get("revision") or "") or None
    raise InputError(f"{path} has no base_model_name_or_path. Set it to the model that it adapts.")


def _locate_near(adapter: Path, locate: Locate) -> Locate:
    """A relative path was written from where the adapter was trained, often a folder above it."""
    adapter = adapter.resolve()
    # A checkpoint's own model/ is never the base: in format 1 it has the adapter merged in.
    own = adapter.parent if is_checkpoint(adapter.parent) else adapter

    def near(name: str) -> Path | None:
        found = [locate(name), *(find_path(name, [above]) for above in own.parents)]
        return next((path for path in found if path and _may_be_base(path, own)), None)

    return near


def _may_be_base(path: Path, own: Path) -> bool:
    is_model = (_model_within(path) / "config.json").is_file() or _is_adapter(_model_within(path))
    return is_model and not path.resolve().is_relative_to(own)


def _model_within(folder: Path) -> Path:
    """A checkpoint's adapter, or else its model. Any other folder stands for itself."""
    if not is_checkpoint(folder):
        return folder
    return next(filter(_is_adapter, (folder / "model", folder / "adapter")), folder / "model")


def _companions_of(adapter: Path) -> Path:
    """The folder with the tokenizer and the settings that an adapter was trained with."""
    is_saved = adapter.name == "adapter" and is_checkpoint(adapter.parent)
    return adapter.parent / "model" if is_saved and (adapter.parent / "model").is_dir() else adapter


def _is_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER_CONFIG).exists()


def _has_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def _fetch(name: str, locate: Locate, revision: str | None, patterns: list[str]) -> Path:
    path = locate(name)
    if path is not None and path.is_dir():
        _refuse_run_folder(path)
        return path
    if path is not None:
        raise InputError(f"{path} is a file. Name the folder that holds the model.")
    if not is_hub_name(name):
        raise NotFound(f"There is no model folder {name}. Check the path.")
    return download(name, patterns, revision)


def _refuse_run_folder(folder: Path) -> None:
    steps = [step for step in folder.glob("step_*") if is_checkpoint(step)]
    if steps and not any((folder / name).exists() for name in _CONFIG_FILES):
        newest = max(steps, key=lambda step: (len(step.name), step))
        raise InputError(f"{folder} holds a run's checkpoints. Name one, such as {newest}.")
