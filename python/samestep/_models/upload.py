"""Publishes an exported model on the Hugging Face hub."""

import shlex
from pathlib import Path

from samestep._errors import InputError, RunError

# Left from an earlier upload, these would be loaded in place of the new weights, or over them.
_REPLACED = ["model*.safetensors", "model.safetensors.index.json", "adapter_config.json"]


def open_repo(name: str) -> str:
    """Makes a private one if there is none, and returns its full name."""
    from huggingface_hub import HfApi

    try:
        return str(HfApi().create_repo(name, private=True, exist_ok=True).repo_id)
    except Exception as error:  # Its HTTP library's errors share no base with its own.
        raise InputError(
            f"{name} cannot be opened on the hub ({_cause_of(error)}). Check the name, and run "
            "`hf auth login` with a token that may write."
        ) from error


def upload(folder: Path, repo: str) -> str:
    """Returns the commit's address."""
    from huggingface_hub import HfApi

    try:
        commit = HfApi().upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message="Upload the model that Samestep exported",
            delete_patterns=_REPLACED,
        )
    except Exception as error:
        again = shlex.join(["hf", "upload", repo, str(folder)])
        raise RunError(
            f"The model is in {folder}, but could not be pushed ({_cause_of(error)}). "
            f"To try again, run `{again}`."
        ) from error
    return str(commit.commit_url)


def _cause_of(error: Exception) -> str:
    return str(getattr(error, "server_message", None) or error).strip().partition("\n")[0]
