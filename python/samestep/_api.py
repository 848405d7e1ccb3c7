"""`samestep.train` and `samestep.evaluate`: their arguments, as a recipe for the same code that
the commands run. docs/python.md describes them."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from samestep._errors import InputError
from samestep._recipe import Overrides, Source
from samestep._recipe.keywords import KEYS, refuse_unknown
from samestep._run.evaluate import evaluate_on_this_rank
from samestep._run.reporter import OnStep
from samestep._run.train import Run, train_on_this_rank

PathLike = str | os.PathLike[str]
Code = Callable[..., Any] | str  # A text is "file.py:name" or "module:name".
Rows = Any  # A Dataset, a DataFrame, a list of dicts, a path or a hub name.


def train(
    recipe: Source = None,
    overrides: Overrides = None,
    reward: Code | Sequence[Code] | None = None,
    *,
    model: PathLike | None = None,
    data: Rows = None,
    validation: Rows = None,
    system_prompt: str | None = None,
    objective: Literal["grpo", "sft", "dpo", "distillation"] | None = None,
    teacher: PathLike | None = None,
    reward_weights: Sequence[float] | None = None,
    concurrency: int | None = None,
    tools: Code | Sequence[Code] | None = None,
    environment: Code | None = None,
    advantage: Code | None = None,
    loss: Code | None = None,
    lora: int | Mapping[str, Any] | None = None,
    lr: float | None = None,
    steps: int | None = None,
    group_size: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    output: PathLike | None = None,
    on_step: OnStep | None = None,
    fresh: bool = False,
    **unknown: Any,
) -> Run:
    """Trains, or resumes the run that `output` holds.

    `recipe` is a YAML file or a dict, and `overrides` a dict of dotted keys or a list such as
    ["grpo.seed=1"]. A keyword stands for recipe keys, and wins over both. `on_step` gets each
    step's metrics, and may return samestep.STOP. `fresh` starts again, and sets the earlier run's
    checkpoints aside.

    Bad input raises InputError before any work, and a failure RunError. After SIGINT or SIGTERM it
    saves the last whole step, then raises KeyboardInterrupt or SystemExit. Under torchrun or srun
    every rank calls it, and gets the same answer.
    """
    keywords = _keywords_of(train, locals())
    if on_step is not None and not _takes_one_argument(on_step):
        raise InputError("on_step must be a function, not async, that takes a step's metrics.")
    return train_on_this_rank(recipe, overrides, keywords, on_step, fresh=fresh, owns_process=False)


def evaluate(
    recipe: Source = None,
    overrides: Overrides = None,
    *,
    model: PathLike | None = None,
    data: Rows = None,
    system_prompt: str | None = None,
    reward: Code | Sequence[Code] | None = None,
    reward_weights: Sequence[float] | None = None,
    concurrency: int | None = None,
    tools: Code | Sequence[Code] | None = None,
    environment: Code | None = None,
    group_size: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    success: Code | None = None,
    output: PathLike | None = None,
    **unknown: Any,
) -> dict[str, Any]:
    """Samples and scores replies to `data`, or to the recipe's validation prompts.

    It returns what `samestep eval --json` prints and, on rank 0, the samples under "groups", which
    the file `output` gets too. A temperature of 0 is greedy. `success` is the reward function, or
    its name, whose score above 0 is a pass. The other arguments are those of `train`.
    """
    keywords = _keywords_of(evaluate, locals()) | {"output": None}
    if recipe is None and reward is None and environment is None:
        keywords["reward"] = success
    found, groups = evaluate_on_this_rank(
        recipe, overrides, keywords, success, output, owns_process=False
    )
    return found | {"groups": groups or []}


def _keywords_of(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    known = [name for name in inspect.signature(function).parameters if name != "unknown"]
    refuse_unknown(f"samestep.{function.__name__}", arguments["unknown"], known)
    if arguments["recipe"] is None and not arguments["overrides"]:
        for name in ("model", "data"):
            if arguments[name] is None:
                raise InputError(f"samestep.{function.__name__} needs {name}=, or a recipe.")
    return {name: arguments[name] for name in known if name in KEYS or name == "objective"}


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except ValueError:  # Some built-in ones do not say.
        return True
    except TypeError:
        return False
    return not inspect.iscoroutinefunction(function)
