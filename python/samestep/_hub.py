"""Turns a model's name into a folder, downloading from the Hugging Face hub when it is not one."""

import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from samestep._errors import InputError, NotFound
from samestep._paths import find_path

_TOKENIZER_FILES = [
    "config.json",  # It chooses the tokenizer's class.
    "generation_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.j*",
]
_WEIGHT_FILES = ["*.safetensors", "model.safetensors.index.json"]
# Subfolders and consolidated.safetensors hold the same weights again, for other runtimes.
_DUPLICATES = ["*/*", "consolidated*"]


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


def fetch_config(name: str) -> Path:
    """The folder with a model's config. Nothing else is downloaded."""
    return _with_config(name, _fetch(name, find_path, ["config.json"]))


def fetch_model(name: str, locate: Callable[[str], Path | None]) -> Path:
    """The folder with a model's config, tokenizer and weights."""
    folder = _with_config(name, _fetch(name, locate, _TOKENIZER_FILES + _WEIGHT_FILES))
    if not any(folder.glob("*.safetensors")):
        raise InputError(
            f"{name} has no .safetensors weights in {folder}. If it has another format, load it "
            "with transformers and write it out with save_pretrained."
        )
    return folder


def fetch_tokenizer(name: str, locate: Callable[[str], Path | None]) -> Path:
    """The folder with a model's config and tokenizer. No weights are downloaded."""
    return _fetch(name, locate, _TOKENIZER_FILES)


def _with_config(name: str, folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        raise NotFound(f"{name} has no config.json. Name a model in Hugging Face's format.")
    return folder


def _fetch(name: str, locate: Callable[[str], Path | None], patterns: list[str]) -> Path:
    path = locate(name)
    if path is not None and path.is_dir():
        return path
    if path is not None:
        raise InputError(f"{path} is a file. Name the folder that holds the model.")
    if not is_hub_name(name):
        raise NotFound(f"There is no model folder {name}. Check the path.")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    files: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": _DUPLICATES}
    failures = []
    # The client turns to its cache only if the first request fails; a later one may fail too.
    for offline in (False, True):
        try:
            with nullcontext() if _worth_a_bar(name, patterns) else disable_progress_bars():
                return Path(snapshot_download(name, **files, local_files_only=offline))
        except Exception as error:  # Its HTTP library's errors share no base with its own.
            failures.append(error)
    raise NotFound(_explain(name, failures[0])) from failures[0]


def _worth_a_bar(name: str, patterns: list[str]) -> bool:
    """Only weights that are not in the cache take long enough, and only a terminal can show one."""
    from huggingface_hub import try_to_load_from_cache

    if not sys.stderr.isatty() or _WEIGHT_FILES[0] not in patterns:
        return False
    firsts = "model.safetensors", "model.safetensors.index.json"
    return not any(isinstance(try_to_load_from_cache(name, file), str) for file in firsts)


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its hub page, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return (
        f"{name} is not a folder, is not in the local cache, and could not be downloaded from the "
        f"Hugging Face hub ({cause}). Check the name and the connection, or name a local folder."
    )
