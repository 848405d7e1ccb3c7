"""Brings a trial to its end with `samestep train`, from wherever it stopped."""

import os
import re
import shutil
import subprocess
import sys
import time
from functools import cache

from gates import models
from gates.results import Result, fingerprint
from gates.rows import Trial
from samestep import InputError
from samestep._models.hub import find_model
from samestep._recipe import Recipe

# Gym, Ray and Mooncake are others' servers, so they get a network with nothing but loopback.
_ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
_VERDICT = re.compile(r"^(PASS|FAIL)  (\S+): .*\n +(.*)", re.MULTILINE)
_ERROR = re.compile(r"^samestep: error: (.*)", re.MULTILINE)

write_model = cache(models.write)


def run(trial: Trial, again: bool = False) -> Result:
    try:
        recipe = trial.load()
    except InputError as error:
        return Result(error=str(error))
    result, wanted = Result.read(trial), fingerprint(recipe.resolved)
    if again or result.fingerprint != wanted:
        shutil.rmtree(trial.folder, ignore_errors=True)
        model = f"generated {trial.row.family}" if trial.generated_model else recipe.model_name
        result = Result(wanted, model.rpartition("/")[2])
        result.write(trial)
    if result.error:
        print(f"{trial.row.name}: running, see {trial.folder / 'output.txt'}", file=sys.stderr)
        _attempt(trial, recipe, result)
    return result


def _attempt(trial: Trial, recipe: Recipe, result: Result) -> None:
    started = time.monotonic()
    try:
        _fetch_or_write_model(trial, recipe)
        started = time.monotonic()
        _note_ending(trial, result, *_train(trial, recipe))
    except InputError as error:
        result.error = str(error)
    finally:
        result.seconds += time.monotonic() - started
        result.write(trial)
    if result.passed:  # A pretrained model's take gigabytes.
        shutil.rmtree(trial.folder / "checkpoints", ignore_errors=True)


def _fetch_or_write_model(trial: Trial, recipe: Recipe) -> None:
    if trial.generated_model:
        write_model(trial.generated_model, trial.row.family)
    else:
        find_model(recipe.model_name, recipe.locate)


def _train(trial: Trial, recipe: Recipe) -> tuple[int, str]:
    """Gives the exit status and the output."""
    command = [sys.executable, "-m", "samestep", "train", str(trial.row.recipe), *trial.overrides]
    if _needs_isolation(recipe):
        _check_isolation()
        command = [*_ISOLATED, *command]
    path = trial.folder / "output.txt"
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    with path.open("w") as output:
        # In a group of its own, so that it gets each Ctrl-C once, from here.
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        return process.wait(), path.read_text(errors="replace")
    except KeyboardInterrupt:
        print(f"{trial.row.name}: saving the last whole step", file=sys.stderr)
        process.terminate()
        process.wait()
        raise
    finally:
        process.kill()


def _needs_isolation(recipe: Recipe) -> bool:
    backend = recipe.data_plane and recipe.data_plane["backend"]
    uses_gym = any(dataset["env_name"] == "nemo_gym" for dataset in recipe.data["train"])
    return uses_gym or backend == "mooncake_cpu"


def _check_isolation() -> None:
    try:
        subprocess.run([*_ISOLATED, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", str(error)).strip()
        raise InputError(f"`unshare` and `ip` cannot make a network namespace: {cause}") from None


def _note_ending(trial: Trial, result: Result, status: int, output: str) -> None:
    verdicts = _VERDICT.findall(output)
    failures = [f"{name}: {detail}" for word, name, detail in verdicts if word == "FAIL"]
    if verdicts and status == (1 if failures else 0):
        result.failures = failures
        result.collect(trial)
    else:
        result.error = next(iter(_ERROR.findall(output)), f"exit status {status}, and no verdict")
