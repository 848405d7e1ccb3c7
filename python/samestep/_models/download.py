"""Downloads a model's files from the Hugging Face hub, or finds them in its cache."""

import sys
from contextlib import nullcontext
from fnmatch import fnmatchcase
from pathlib import Path

from samestep._errors import NotFound

WEIGHT_FILES = ["*.safetensors", "model.safetensors.index.json"]
# Subfolders and consolidated.safetensors hold the same weights again, for other runtimes.
_DUPLICATES = ["*/*.safetensors", "*/*.json", "consolidated*"]


def download(name: str, patterns: list[str], revision: str | None) -> Path:
    """The cache's folder for this revision, which then holds the files that match."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if _worth_a_bar(name, patterns, revision) else disable_progress_bars():
            return _download(name, patterns, revision)
    except NotFound:
        raise
    except Exception as error:  # Its HTTP library's errors share no base with its own.
        raise NotFound(_explain(name, revision, error)) from error


def without_config(name: str) -> NotFound:
    return NotFound(
        f"{name} has no config.json. Name a model in Hugging Face's format, a PEFT adapter, "
        "or a checkpoint's step_N folder."
    )


def _download(name: str, patterns: list[str], revision: str | None) -> Path:
    """File by file: snapshot_download needs a listing that some mirrors lack, and then passes off
    whatever is in the cache as the whole model."""
    from huggingface_hub import HfApi, hf_hub_download

    try:
        info = HfApi().model_info(name, revision=revision)
    except Exception:
        if folder := _find_in_cache(name, patterns, revision):
            return folder
        raise
    listed = [file.rfilename for file in info.siblings or []]
    files = [
        file for file in listed if _matches(file, patterns) and not _matches(file, _DUPLICATES)
    ]
    if not files:
        raise without_config(name)
    # Weights come last, so that a download cut short never leaves them without their template.
    files.sort(key=lambda file: file.endswith(".safetensors"))
    first = Path(hf_hub_download(name, files[0], revision=revision))
    folder = first.parents[files[0].count("/")]
    for file in files[1:]:
        hf_hub_download(name, file, revision=folder.name)  # The folder is named after its commit.
    return folder


def _matches(file: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)


def _find_in_cache(name: str, patterns: list[str], revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        found = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=_DUPLICATES,
            local_files_only=True,
        )
    except OSError:
        return None
    lacks_weights = WEIGHT_FILES[0] in patterns and not any(Path(found).glob(WEIGHT_FILES[0]))
    return None if lacks_weights else Path(found)


def _worth_a_bar(name: str, patterns: list[str], revision: str | None) -> bool:
    """Only weights that are not in the cache take long enough, and only a terminal can show one."""
    from huggingface_hub import try_to_load_from_cache

    if not sys.stderr.isatty() or WEIGHT_FILES[0] not in patterns:
        return False
    firsts = "model.safetensors", "model.safetensors.index.json"
    return not any(
        isinstance(try_to_load_from_cache(name, file, revision=revision), str) for file in firsts
    )


def _explain(name: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its hub page, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Give one of its branches, tags or commits."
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
