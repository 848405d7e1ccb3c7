"""A training run, for `samestep.train` and the command."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep._core.paths import expand_home
from samestep._data_plane import open_store
from samestep._errors import InputError
from samestep._logs import RunFolder, notebook
from samestep._logs.gates import Verdict, judge
from samestep._recipe import Overrides, Recipe, Source
from samestep._recipe.opening import open_recipe
from samestep._run.custom_functions import CustomFunctions, load_functions
from samestep._run.identity.inputs import digest_inputs, passed_objects
from samestep._run.identity.objects import overlooking_changes
from samestep._run.identity.provenance import Provenance
from samestep._run.prediction import check_memory
from samestep._run.preparation import (
    PreparedRun,
    checkpoint_dir,
    on_ranks,
    raise_if_signalled,
    split_by,
)
from samestep._run.reporter import OnStep, Reporter

if TYPE_CHECKING:
    from samestep import _engine
    from samestep._ranks.ranks import Ranks

_Result = tuple[list[dict[str, Any]], str | None, str, bool]  # A Run, as ranks pass it on.


@dataclass(frozen=True)
class Run:
    metrics: list[dict[str, Any]] = field(repr=False)  # All the rows of metrics.jsonl.
    checkpoint: Path | None  # The newest step_N. Its model/ is a Hugging Face folder.
    log_dir: Path  # The exp_NNN folder.
    finished: bool  # False if on_step or its time limit stopped it. Train again to go on.
    gates: dict[str, Verdict] = field(default_factory=dict)  # The recipe's, once it has finished.

    def report(self) -> Path:
        """Writes the run's HTML report and returns its path. A notebook shows it too."""
        from samestep._logs.report.render import render_small, write_report

        write_report([self.log_dir], page := self.log_dir / "report.html")
        if notebook.is_notebook():
            notebook.show_page(render_small(self.log_dir))
        return page


def train_on_this_rank(
    source: Source,
    overrides: Overrides,
    keywords: Mapping[str, Any] | None = None,
    on_step: OnStep | None = None,
    *,
    fresh: bool,
    owns_process: bool,
) -> Run:
    started = time.monotonic()
    with open_recipe(source, overrides, keywords=keywords) as recipe:
        _refuse_model_among_checkpoints(recipe)
        recipe, functions = load_functions(replace(recipe, fresh=fresh))
        lead = partial(_lead, recipe, functions, on_step, started)
        result, rank = on_ranks(recipe, lead, owns_process, functions)
    metrics, checkpoint, log_dir, finished = result
    # If another rank exited with a failure, the launcher would kill rank 0 before it had printed
    # which gate failed. So in the command only rank 0 judges.
    judges = finished and not (owns_process and rank > 0)
    gates = judge(recipe.gates, metrics) if judges else {}
    return Run(metrics, Path(checkpoint) if checkpoint else None, Path(log_dir), finished, gates)


def _refuse_model_among_checkpoints(recipe: Recipe) -> None:
    """The run reads its model again on every resume, and would have moved or pruned it."""
    model, folder = recipe.locate(recipe.model_name), checkpoint_dir(recipe)
    if not model or not recipe.engine["checkpointing"]["enabled"]:
        return
    if any(model.resolve().is_relative_to(step) for step in folder.glob("step_*")):
        raise InputError(
            f"policy.model_name is one of this run's own checkpoints, in {folder}. To resume, "
            "leave the name as it was. To build on it, set another checkpointing.checkpoint_dir."
        )


def _lead(
    recipe: Recipe,
    functions: CustomFunctions,
    on_step: OnStep | None,
    started: float,
    ranks: "Ranks | None",
) -> _Result:
    with ExitStack() as stack:
        stack.enter_context(overlooking_changes(passed_objects(recipe)))
        prepared = PreparedRun(stack, recipe, ranks)
        digests = digest_inputs(recipe, prepared.router.files_read, prepared.text.folder)
        provenance = Provenance(
            recipe, digests, prepared.splits.train, prepared.text, split_by(recipe)
        )
        planned = check_memory(recipe, prepared, ranks.on_host if ranks else 1)
        store = None
        if recipe.data_plane:
            timeout_s = recipe.cluster["timeout_s"]
            store = stack.enter_context(open_store(recipe.data_plane, timeout_s, ranks))
        config = prepared.fetch_weights()
        config["parallel"] |= planned

        from samestep._native import engine

        if config["checkpointing"]["must_save_by_seconds"] is not None:
            config["checkpointing"]["must_save_by_seconds"] -= time.monotonic() - started
        inputs = prepared.share_config(config, store)
        inputs.reporter.callback = on_step and partial(_call_back, on_step, functions)
        engine_run = engine.Run(
            *inputs, prepared.text, ranks, prepared.router.service, store, provenance, functions
        )
        stack.callback(engine_run.close)
        if ranks:
            stack.enter_context(ranks.outliving_samplers(lambda: engine_run.saved_step))
        return _train_and_log(engine_run, recipe, inputs.reporter)


def _call_back(on_step: OnStep, functions: CustomFunctions, metrics: dict[str, Any]) -> object:
    answer = on_step(metrics)
    functions.check_unchanged()
    return answer


def _train_and_log(run: "_engine.Run", recipe: Recipe, reporter: Reporter) -> _Result:
    log_dir = expand_home(recipe.logger["log_dir"]).resolve()
    earlier, progress = Path(run.log_dir), reporter.progress
    with RunFolder(
        log_dir,
        owner=str(checkpoint_dir(recipe)),
        resume=earlier if earlier.parent == log_dir else None,
        step=run.step or None,
        recipe=recipe.resolved,
        tensorboard=recipe.logger["tensorboard_enabled"],
    ) as folder:
        if folder.path == earlier:
            folder.restore_step(run.step, checkpoint_dir(recipe) / f"step_{run.step}")
        reporter.folder = folder
        if recipe.logger["wandb_enabled"]:
            folder.send_to_wandb(recipe.logger["wandb"], recipe.resolved, progress.notice)
        if reporter.store:
            reporter.store.log_folder = folder.path
        folder.log_ignored_keys(recipe.ignored)
        reporter.begin(run.step, run.last_step)
        progress.say(f"Training {recipe.model_name} on {run.kernels} kernels. Logs: {folder.path}")
        outcome = run.train(str(folder.path))
        saved = f" Model: {outcome.checkpoint / 'model'}" if outcome.checkpoint else ""
        ending = "Finished" if outcome.finished and not outcome.signal else "Stopped"
        progress.say(f"{ending} after step {outcome.step}. {outcome.cause}".rstrip() + saved)
        raise_if_signalled(outcome.signal)
        checkpoint = str(outcome.checkpoint) if outcome.checkpoint else None
        return folder.read_metrics(), checkpoint, str(folder.path), outcome.finished
