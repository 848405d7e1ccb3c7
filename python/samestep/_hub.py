"""Turns a model's name into a folder, downloading from the Hugging Face hub when it is not one."""

import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from fnmatch import fnmatchcase
from pathlib import Path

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
        raise _without_config(name)
    return folder


def _without_config(name: str) -> NotFound:
    return NotFound(f"{name} has no config.json. Name a model in Hugging Face's format.")


def _fetch(name: str, locate: Callable[[str], Path | None], patterns: list[str]) -> Path:
    path = locate(name)
    if path is not None and path.is_dir():
        return path
    if path is not None:
        raise InputError(f"{path} is a file. Name the folder that holds the model.")
    if not is_hub_name(name):
        raise NotFound(f"There is no model folder {name}. Check the path.")

    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if _worth_a_bar(name, patterns) else disable_progress_bars():
            return _download(name, patterns)
    except NotFound:
        raise
    except Exception as error:  # Its HTTP library's errors share no base with its own.
        raise NotFound(_explain(name, error)) from error


def _download(name: str, patterns: list[str]) -> Path:
    """File by file: snapshot_download needs a listing that some mirrors lack, and then passes off
    whatever is in the cache as the whole model."""
    from huggingface_hub import HfApi, hf_hub_download

    try:
        listed = [file.rfilename for file in HfApi().model_info(name).siblings or []]
    except Exception:
        if folder := _find_in_cache(name, patterns):
            return folder
        raise
    files = [
        file for file in listed if _matches(file, patterns) and not _matches(file, _DUPLICATES)
    ]
    if not files:
        raise _without_config(name)
    # Weights come last, so that a download cut short never leaves them without their template.
    files.sort(key=lambda file: file.endswith(".safetensors"))
    folder = Path(hf_hub_download(name, files[0])).parent
    for file in files[1:]:
        hf_hub_download(name, file, revision=folder.name)  # The folder is named after its commit.
    return folder


def _matches(file: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)


def _find_in_cache(name: str, patterns: list[str]) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        found = snapshot_download(
            name, allow_patterns=patterns, ignore_patterns=_DUPLICATES, local_files_only=True
        )
    except OSError:
        return None
    lacks_weights = _WEIGHT_FILES[0] in patterns and not any(Path(found).glob(_WEIGHT_FILES[0]))
    return None if lacks_weights else Path(found)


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
