"""Reads one entry of `data.train` or `data.validation` from a file, the hub or a generator."""

import json
import re
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep._core.paths import Locate
from samestep._data import in_memory
from samestep._data.cache import Cache, digest_of
from samestep._data.examples import Example, RowFormat, read_prompt_format
from samestep._data.files import SUFFIXES, Opened, read_rows
from samestep._data.gym import GymRowFormat
from samestep._data.row_store import RowStore
from samestep._data.row_warnings import RowWarnings
from samestep._data.rows import MAX_COLUMNS, NumberedRows, Row, is_blank, refuse_depth
from samestep._errors import InputError, NotFound
from samestep._files import read_text
from samestep._models.hub import is_hub_name
from samestep._text import MAX_TEMPLATE_CHARS

_CACHED_BYTES = 1 << 22  # A smaller dataset takes a few seconds to prepare.
_SAVED_TO_DISK = ("state.json", "dataset_info.json"), ("dataset_dict.json",)
_OTHER_SPLIT = re.compile(r"(?<![a-z])(test|val|dev|eval)", re.IGNORECASE)


class Named(NamedTuple):
    path: str | None
    question_keys: tuple[str, ...]
    answer_keys: tuple[str, ...]
    subset: str | None = None
    split: str = "train"
    answer_marker: str | None = None


_DAPO_COLUMNS = ("prompt",), ("reward_model.ground_truth",)
TRL_ROWS = "PromptDataset"
_PUZZLES = Named(None, ("input",), ())
NAMED = {
    "ResponseDataset": Named(
        None, ("input", "messages", "prompt", "question", "conversations"), ("output", "answer")
    ),
    # Dataset.map leaves the columns that a prompt was made from.
    TRL_ROWS: Named(
        None, ("prompt", "messages", "input", "question", "conversations"), ("answer", "output")
    ),
    "OpenMathInstruct-2": Named(
        "nvidia/OpenMathInstruct-2", ("problem",), ("expected_answer",), split="train_1M"
    ),
    "DeepScaler": Named("agentica-org/DeepScaleR-Preview-Dataset", ("problem",), ("answer",)),
    "DAPOMath17K": Named("BytedTsinghua-SIA/DAPO-Math-17k", *_DAPO_COLUMNS),
    "DAPOMathAIME2024": Named("BytedTsinghua-SIA/AIME-2024", *_DAPO_COLUMNS),
    "GSM8K": Named("openai/gsm8k", ("question",), ("answer",), "main", answer_marker="####"),
    "AIME2024": Named("HuggingFaceH4/aime_2024", ("problem",), ("answer",)),
    "NemoGymDataset": Named(None, GymRowFormat.question_keys, ()),
    "sliding_puzzle": _PUZZLES,
}
_BY_LOWER_NAME = {name.lower(): named for name, named in NAMED.items()}
DATASET_NAMES = tuple(NAMED)  # A recipe that names any other dataset or processor is refused.
PROCESSORS = ("math_hf_data_processor", "math_data_processor", "sft_processor")


class Source:
    """A dataset's rows, each checked as it is read.

    Generated rows differ between the sources of a run, which each have their own `stream`.
    """

    def __init__(self, entry: dict[str, Any], locate: Locate, seed: int, stream: int) -> None:
        named = _BY_LOWER_NAME[(entry.get("dataset_name") or "ResponseDataset").lower()]
        is_gym = entry.get("env_name") == GymRowFormat.env_name
        self.row_format = GymRowFormat() if is_gym else read_row_format(entry, named, locate)
        if named is _PUZZLES and entry.get("data_path") is None:
            self.name = "sliding_puzzle"
            opened = Opened("row", _puzzle_rows(entry["rows"], seed, stream))
        else:
            self.name, opened = open_rows(entry, named, self.row_format.question_keys, locate)
        self._unit = opened.unit
        self._blank_row: dict[str, None] = {}
        self._warnings: list[tuple[int, str]] = []
        self._numbers: Any = array("q")
        self.cache: Cache | None = None
        if sum(path.stat().st_size for path in opened.files) < _CACHED_BYTES:
            self._rows = self._read(opened, entry.get("output_key"))
        else:
            self._read_once(opened, entry)

    def __len__(self) -> int:
        return len(self._numbers)

    def example(self, index: int) -> Example:
        return self.row_format.example(self.filled_row(index))

    def filled_row(self, index: int) -> Row:
        return self._blank_row | self.row(index)

    def row(self, index: int) -> Row:
        """The row as it was read, without the columns that only other rows have."""
        return self._rows[index]

    def place(self, index: int) -> str:
        return f"{self.name}, {self._unit} {self._numbers[index]}"

    def notices(self) -> list[str]:
        return [self.place(index) + warning for index, warning in self._warnings]

    def remember(
        self, count: int, compute: Callable[[], tuple[NDArray[Any], ...]], *inputs: Any
    ) -> tuple[NDArray[Any], ...]:
        """So many arrays that follow from the rows and `inputs`. A large dataset's are cached."""
        return self.cache.arrays(digest_of(*inputs), count, compute) if self.cache else compute()

    def _read_once(self, opened: Opened, entry: dict[str, Any]) -> None:
        how = self.row_format if isinstance(self.row_format, RowFormat) else "gym"
        settings = how, entry.get("split"), entry.get("output_key")
        cache = self.cache = Cache(self.name, opened.files, *settings)

        def read() -> tuple[NDArray[Any], ...]:
            rows = self._read(opened, entry.get("output_key"))
            with cache.writing("rows") as file:
                rows.copy_to(file)
            about = json.dumps([[*self._blank_row], self._warnings]).encode()
            return np.array(rows.offsets), np.array(self._numbers), np.frombuffer(about, np.uint8)

        saved = cache.folder / "rows"
        offsets, numbers, about = map(np.asarray, self.remember(3, read))
        if not saved.exists() or saved.stat().st_size != offsets[-1]:
            read()
        self._rows, self._numbers = RowStore(saved, offsets), numbers
        columns, self._warnings = json.loads(about.tobytes())
        self._blank_row = dict.fromkeys(columns)

    def _read(self, opened: Opened, output_key: str | None) -> RowStore:
        rows, warnings, answered = RowStore(), RowWarnings(opened.is_table), False
        for number, row in opened.rows:
            if all(map(is_blank, row.values())):
                continue
            self._numbers.append(number)
            try:
                answered |= self._keep(row, rows, warnings).answer is not None
            except InputError as error:
                raise InputError(f"{self.place(-1)}: {error}") from None
        if not self._numbers:
            raise InputError(f"{self.name} has no rows. Check data_path.")
        if output_key and not answered:
            raise InputError(
                f"{self.name}: no row has an answer in column {output_key!r}. "
                f"Remove output_key, or set it to one of {list(self._blank_row)}."
            )
        self._warnings = warnings.found()
        return rows

    def _keep(self, row: Row, rows: RowStore, warnings: RowWarnings) -> Example:
        refuse_depth(row)
        example = self.row_format.example(row)
        rows.append(row)
        if isinstance(self.row_format, RowFormat):  # Gym treats null and absent differently.
            self._blank_row |= dict.fromkeys(row)
            if len(self._blank_row) > MAX_COLUMNS:
                raise InputError(
                    f"the rows have more than {MAX_COLUMNS:,} columns between them. "
                    "Put a row's own keys inside one column."
                )
            warnings.check(len(self) - 1, row, self.row_format, example)
        return example


def read_row_format(entry: dict[str, Any], named: Named, locate: Locate) -> RowFormat:
    def file(key: str) -> Path | None:
        path = locate(entry[key]) if entry.get(key) else None
        if entry.get(key) and path is None:
            raise NotFound(f"{key}: there is no file {entry[key]}. Check the path.")
        return path

    input_key, output_key = entry.get("input_key"), entry.get("output_key")
    answer_keys = (output_key,) if output_key else named.answer_keys
    prompt_file, system_file = file("prompt_file"), file("system_prompt_file")
    return RowFormat(
        question_keys=(input_key, "messages") if input_key else named.question_keys,
        answer_keys=answer_keys,
        answer_marker=named.answer_marker if answer_keys == named.answer_keys else None,
        prompt_format=read_prompt_format(prompt_file) if prompt_file else "{}",
        system_prompt=(
            read_text(system_file, MAX_TEMPLATE_CHARS)
            if system_file
            else entry.get("system_prompt")
        ),
        env_name=entry.get("env_name") or "math",
    )


def open_rows(
    entry: dict[str, Any], named: Named, question_keys: tuple[str, ...], locate: Locate
) -> tuple[str, Opened]:
    """The source's name for messages, and its rows."""
    if not isinstance(entry.get("data_path"), str | None):
        return in_memory.NAME, in_memory.read_rows(entry["data_path"])
    name = entry.get("data_path") or named.path
    if not name:
        raise InputError("A dataset has neither data_path nor dataset_name. Set one of them.")
    split, subset = entry.get("split") or named.split, entry.get("subset")
    path = locate(name)
    if path is None:
        if not is_hub_name(name) or name.lower().endswith((*SUFFIXES, ".gz", ".txt", ".xlsx")):
            raise NotFound(f"data_path: there is no file {name}. Check the path.")
        return name, _dataset_rows(name, subset or named.subset, split)
    if any(all((path / name).is_file() for name in names) for names in _SAVED_TO_DISK):
        return str(path), _saved_rows(path, split)
    if path.is_dir():
        files = [path / f"{split}{suffix}{gz}" for suffix in SUFFIXES for gz in ("", ".gz")]
        files += _only_table(path) if split == "train" else []
        file = None if subset else next(filter(Path.is_file, files), None)
        if file is None:
            return str(path), _dataset_rows(str(path), subset, split)
        path = file
    return str(path), read_rows(path, question_keys)._replace(files=(path,))


def _puzzle_rows(count: int, seed: int, stream: int) -> NumberedRows:
    """Each row is a board's seed. Every stream has its own range, which a larger count extends."""
    first = int(np.random.default_rng(seed).integers(1 << 52)) + (stream << 32)
    for index in range(count):
        yield index + 1, {"input": "Solve the sliding puzzle.", "seed": first + index}


def _only_table(folder: Path) -> list[Path]:
    """A lone table is read here, since `datasets` would keep its footer and make 7 of 007."""
    names = {path: path.name.lower().removesuffix(".gz") for path in folder.rglob("*")}
    found = [path for path, name in names.items() if name.endswith((*SUFFIXES, ".arrow"))]
    if len(found) != 1 or not names[found[0]].endswith((".csv", ".tsv")):
        return []
    return [] if _OTHER_SPLIT.search(str(found[0].relative_to(folder))) else found


def _dataset_rows(name: str, subset: str | None, split: str) -> Opened:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # From the hub, the network, or any of its file readers.
        raise (InputError if Path(name).is_dir() else NotFound)(
            f"The dataset {name} (split {split}) cannot be loaded: {error.__cause__ or error}\n"
            "Check data_path, subset and split, or give a local file as data_path."
        ) from error
    return _opened(dataset)


def _saved_rows(folder: Path, split: str) -> Opened:
    """Of a Dataset or a DatasetDict that save_to_disk wrote."""
    import datasets

    try:
        dataset = datasets.load_from_disk(folder)
    except Exception as error:  # From JSON, Arrow or the file system.
        raise InputError(f"{folder} cannot be read as save_to_disk's: {error}") from error
    if not isinstance(dataset, datasets.DatasetDict):
        return _opened(dataset)
    if split not in dataset:
        raise InputError(f"{folder} has no split {split!r}. Set split to one of {[*dataset]}.")
    return _opened(dataset[split])


def _opened(dataset: Any) -> Opened:
    files = tuple(Path(file["filename"]) for file in dataset.cache_files)
    return Opened("row", enumerate(dataset.with_format(None), 1), files=files)
