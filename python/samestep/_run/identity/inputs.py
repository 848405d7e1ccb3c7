"""Digests of what a recipe only names: the code that scores, and the files that word prompts."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep._core.secrets import is_secret_variable
from samestep._core.values import as_list, name_of
from samestep._environments.rewards.loaders import folder_of_module
from samestep._files import read_text
from samestep._recipe import FUNCTION_KEYS, Recipe
from samestep._run.identity.code import digest_bytes, digest_file, digest_module, digest_source
from samestep._run.identity.objects import digest_object
from samestep._text import MAX_TEMPLATE_CHARS

_MOST_BYTES = 1 << 26  # Only the start and size of a larger file, such as weights, are digested.
_CODE_KEYS = {"python": ["reward"], "agent": ["reward", "tools", "environment"]}
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json"),
    *("chat_template.j*", "additional_chat_templates/*"),
)


def digest_inputs(recipe: Recipe, files_read: set[str], tokenizer: Path) -> dict[str, str]:
    """Keyed by each input's name in messages. `files_read` are the files that the user's code
    opened while it was loaded."""
    code = dict(_code(recipe))
    others = {label: x for label, x in _data_files(files_read) if x not in code.values()}
    return code | others | dict([*_prompt_files(recipe), *_tokenizer(recipe, tokenizer)])


def passed_objects(recipe: Recipe) -> list[Any]:
    return [code for codes in _code_by_key(recipe).values() for code in codes if callable(code)]


def _code_by_key(recipe: Recipe) -> dict[str, list[Any]]:
    by_key = {FUNCTION_KEYS[kind]: code for kind, code in recipe.functions.items()}
    for env_name in sorted(recipe.env_names & {*_CODE_KEYS}):
        by_key |= {f"env.{env_name}.{x}": recipe.env[env_name][x] for x in _CODE_KEYS[env_name]}
    return {key: as_list(value) for key, value in by_key.items()}


def _code(recipe: Recipe) -> Iterator[tuple[str, str]]:
    for key, codes in _code_by_key(recipe).items():
        for number, code in enumerate(codes, 1):
            if any(map(callable, codes)):  # The recipe's identity then lacks their names.
                label = f"{key}, function {number} of those passed to train, or what it refers to"
                seen_by_model = f" {name_of(code)}" if key.endswith(".tools") else ""
                yield label, digest_object(code) + seen_by_model
            if isinstance(code, str):
                yield from _named_code(key, code, recipe)


def _named_code(label: str, code: str, recipe: Recipe) -> Iterator[tuple[str, str]]:
    """`code` is "file.py:name" or "module:name", which a worker has loaded already."""
    place = code.rpartition(":")[0]
    if place.endswith(".py"):
        digests = digest_file(_locate(recipe, place).absolute())
    else:
        digests = digest_module(place, folder_of_module(place, recipe.locate))
    return ((f"{label} ({name})", digest) for name, digest in digests.items())


def _data_files(paths: set[str]) -> Iterator[tuple[str, str]]:
    """Digests files such as a rubric. They are keyed by name and not by path, since a run's
    folder may be moved."""
    digests = defaultdict(list)
    for path in map(Path, paths):
        if path.suffix == ".py":
            digests[path.name].append(digest_source(path))
        elif _is_the_users(path):
            with suppress(OSError), path.open("rb") as file:
                start = file.read(_MOST_BYTES)
                digests[path.name].append(digest_bytes(start + b"%d" % path.stat().st_size))
    for name in sorted(digests):
        yield f"{name}, which the reward reads", " ".join(sorted(digests[name]))


def _is_the_users(path: Path) -> bool:
    """Excludes system files, libraries' settings, caches, and keys, which may be rotated."""
    hidden = (part for part in path.parts if part.startswith("."))
    near = path.is_relative_to(Path.cwd()) and not path.name.startswith(".")
    is_system = path.parts[1] in ("etc", "usr", "lib", "run", "var") or any(hidden)
    last_word = re.split(r"[^A-Za-z]+", path.stem.replace("answer_key", "answers"))[-1]
    is_key = is_secret_variable(last_word) or path.suffix == ".env"
    is_cache = "cache" in path.name.lower() or path.parent.name.lower().endswith("cache")
    return not (is_key or is_cache) and (not is_system or (near and ".cache" not in path.parts))


def _prompt_files(recipe: Recipe) -> Iterator[tuple[str, str]]:
    for dataset in recipe.data["train"]:
        for key in ("prompt_file", "system_prompt_file"):
            if name := dataset[key]:
                yield f"data.train's {key} ({name})", _digest_text(_locate(recipe, name))


def _tokenizer(recipe: Recipe, folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)):
        yield f"the tokenizer's {path.relative_to(folder)}", digest_bytes(path.read_bytes())
    template = recipe.tokenizer["chat_template"]
    if template not in (None, "default") and (path_of_template := recipe.locate(template)):
        yield "the file of policy.tokenizer.chat_template", _digest_text(path_of_template)


def _locate(recipe: Recipe, name: str) -> Path:
    return recipe.locate(name) or Path(name)


def _digest_text(path: Path) -> str:
    return digest_bytes(read_text(path, MAX_TEMPLATE_CHARS).encode())
