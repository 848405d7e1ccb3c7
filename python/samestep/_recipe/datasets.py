"""The datasets that a recipe names, each with `data.default` merged in."""

from typing import Any

from samestep._core.values import dig
from samestep._data import DATASET_NAMES, NO_ENVIRONMENT, PROCESSORS, demonstrations
from samestep._recipe.document import Tree
from samestep._recipe.keys import DATASET_LISTS, HONOURED
from samestep._recipe.objectives import SUPERVISED, has_teacher
from samestep._recipe.rules import lacking
from samestep._recipe.settings import Settings

Dataset = dict[str, Any]

AGENT, PUZZLE, GYM = "agent", "sliding_puzzle_game", "nemo_gym"
_GENERATED = "sliding_puzzle"
_OF_PAIRS = "chosen_key", "rejected_key"
_OF_OTHER_OBJECTIVES = {
    "sft": _OF_PAIRS,
    "dpo": ("output_key",),
    **dict.fromkeys(("grpo", "distillation"), (*_OF_PAIRS, "prompt_key", "chat_key")),
}
_GENERATED_ROWS = {"data.train": 10_000, "data.validation": 256}


def _entries(tree: Tree, key: str) -> dict[str, Any]:
    """The datasets under `key`, which holds one or a list, by their dotted keys."""
    written = dig(tree, *key.split("."))
    if isinstance(written, list):
        return {f"{key}.{index}": entry for index, entry in enumerate(written)}
    return {key: written} if written else {}


def entries_of(tree: Tree) -> dict[str, Any]:
    """Every dataset as it is written, and `data.default`, by their dotted keys."""
    lists = ("data.default", *DATASET_LISTS)
    return {place: entry for key in lists for place, entry in _entries(tree, key).items()}


def send_to(s: Settings, env_name: str) -> None:
    """Gives the caller's rewards or agent every dataset that has no episodes of its own."""
    if s["data.default.env_name"] not in (AGENT, PUZZLE):
        s.record("data.default.env_name", env_name)
    for key, entry in entries_of(s.tree).items():
        if entry and entry.get("env_name", AGENT) not in (AGENT, PUZZLE):
            entry["env_name"] = s.given[f"{key}.env_name"] = env_name


def read(s: Settings) -> tuple[list[Dataset], list[Dataset], list[str]]:
    """The training datasets, the validation datasets, and notices about them."""
    train, validation = (
        {place: _dataset(s, place, key) for place in _entries(s.tree, key)} for key in DATASET_LISTS
    )
    if _wants_puzzles(s, [*train.values(), *validation.values()]):
        return _puzzles(s)
    if not train:
        raise s.error("data.train", "is required, with a data_path or a dataset_name")
    _drop_unused_keys(s, train | validation)
    _switch_off_overruled_env_names(s, train | validation)
    _refuse_unknown_readers(s, train | validation)
    return [*train.values()], [*validation.values()], []


def select_validation(s: Settings, train: list[Dataset], asked_for: bool) -> None:
    validates = asked_for or any(dataset["split_validation_size"] for dataset in train)
    metric = str(s.given.get("checkpointing.metric_name", "val:"))
    s.learn(validation=validates, unmeasured_metric=metric.startswith("val:") and not validates)


def _dataset(s: Settings, place: str, split: str) -> Dataset:
    dataset = s.section("data.default")
    dataset |= {name: s[f"{place}.{name}"] for name in dataset if f"{place}.{name}" in s.given}
    name = (dataset["dataset_name"] or "").lower()
    if s.objective in SUPERVISED:
        dataset["env_name"] = NO_ENVIRONMENT
    elif dataset["env_name"] == NO_ENVIRONMENT and not has_teacher(s):
        raise s.error(place, "has env_name: none, so nothing would score it; name an environment")
    elif s["env.should_use_nemo_gym"] or name == "nemogymdataset":
        dataset["env_name"] = GYM
    elif name == _GENERATED and dataset["env_name"] != AGENT:
        dataset["env_name"] = PUZZLE
    if dataset["env_name"] == GYM and not dataset["data_path"]:
        raise s.error(place, "needs a data_path, to a file of NeMo Gym's rows")
    if not dataset["data_path"] and (dataset["env_name"] == PUZZLE or name == _GENERATED):
        dataset |= {"dataset_name": _GENERATED, "rows": dataset["rows"] or _default_rows(s, split)}
    if not (dataset["data_path"] or dataset["dataset_name"]):
        raise s.error(place, "needs a data_path or a dataset_name")
    if dataset["system_prompt"] is not None and dataset["system_prompt_file"]:
        raise s.error(place, "has both a system_prompt and a system_prompt_file; set one to null")
    if dataset["seed"] is None:
        dataset["seed"] = s["grpo.seed"]
    return dataset


def _default_rows(s: Settings, split: str) -> int:
    """The size of a generated dataset. Validation gets at least `grpo.max_val_samples` rows."""
    asked = s["grpo.max_val_samples"] if split == "data.validation" else None
    return max(_GENERATED_ROWS[split], asked or 0)


def _wants_puzzles(s: Settings, datasets: list[Dataset]) -> bool:
    """NeMo RL's puzzle recipe inherits a dataset, which its script never reads."""
    return (
        dig(s.tree, "env", PUZZLE) is not None
        and (s["grpo.max_rollout_turns"] or 1) > 1
        and not any(dataset["env_name"] in (AGENT, PUZZLE, GYM) for dataset in datasets)
    )


def _puzzles(s: Settings) -> tuple[list[Dataset], list[Dataset], list[str]]:
    s.switch_off("generated puzzles take the datasets' place", "data.default", *DATASET_LISTS)
    puzzles = {"dataset_name": _GENERATED, "env_name": PUZZLE, "seed": s["grpo.seed"]}
    train, validation = (
        s.section("data.default") | puzzles | {"rows": _default_rows(s, key)}
        for key in DATASET_LISTS
    )
    notice = (
        f"env.{PUZZLE} is set and no dataset is an agent's, so the run plays generated puzzles: "
        f"{train['rows']:,} an epoch, and {validation['rows']} others for validation. "
        f"To choose, set data.train to {{dataset_name: {_GENERATED}, rows: N}}."
    )
    return [train], [validation], [notice]


def _unused_keys(dataset: Dataset, objective: str) -> dict[str, str]:
    """The keys that have no effect on this dataset, and why."""
    reading = "input_key", "output_key", "processor"
    unused = dict.fromkeys(_OF_OTHER_OBJECTIVES[objective], f"the objective is {objective}")
    if dataset["dataset_name"] == _GENERATED and not dataset["data_path"]:
        unused |= dict.fromkeys((*reading, "subset", "split"), "the rows are generated")
    else:
        unused["rows"] = "only generated datasets take a number of rows"
    if dataset["env_name"] == PUZZLE:
        unused["prompt_file"] = "the puzzle words its own prompt"
    if dataset["env_name"] == GYM:
        wording = *reading, "prompt_file", "system_prompt", "system_prompt_file"
        unused |= dict.fromkeys(wording, "NeMo Gym gets each row as it is")
    return unused


def _drop_unused_keys(s: Settings, datasets: dict[str, Dataset]) -> None:
    unused = {place: _unused_keys(dataset, s.objective) for place, dataset in datasets.items()}
    for place, dataset in datasets.items():
        for name, reason in unused[place].items():
            dataset[name] = HONOURED[f"data.default.{name}"].default
            s.switch_off(reason, f"{place}.{name}")
            if all(name in names for names in unused.values()):
                s.switch_off(reason, f"data.default.{name}")


def _refuse_unknown_readers(s: Settings, datasets: dict[str, Dataset]) -> None:
    names = demonstrations.NAMES.get(s.objective, DATASET_NAMES)
    readers = {
        "dataset_name": ("dataset", names, ", or to null with a data_path"),
        "processor": ("data processor", PROCESSORS, ""),
    }
    for place, dataset in datasets.items():
        for name, (noun, known, more) in readers.items():
            if (value := dataset[name]) and value.lower() not in map(str.lower, known):
                key = f"{place}.{name}" if f"{place}.{name}" in s.given else f"data.default.{name}"
                remedy = f"set it to one of {', '.join(known)}{more}"
                raise s.error(key, f"{value!r} {lacking(f'the {noun} {value}', remedy)}")


def _switch_off_overruled_env_names(s: Settings, datasets: dict[str, Dataset]) -> None:
    settled = {place: dataset["env_name"] for place, dataset in datasets.items()}
    winner = "dataset_name"
    if s["env.should_use_nemo_gym"]:
        settled["data.default"], winner = GYM, "env.should_use_nemo_gym"
    if s.objective in SUPERVISED:
        s.switch_off("nothing is scored", *(f"{x}.env_name" for x in ("data.default", *settled)))
    for place, env_name in settled.items():
        if s[f"{place}.env_name"] != env_name:
            s.switch_off(f"{winner} chooses the environment", f"{place}.env_name")
