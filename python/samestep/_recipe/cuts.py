"""Notices about limits that conflict in ways that only the loaded data shows."""

from samestep._data import AnySplits
from samestep._recipe import Recipe, keys
from samestep._recipe.lengths import REPLY, TOTAL
from samestep._recipe.limits import EPOCHS, STEPS, VALIDATED
from samestep._recipe.objectives import SUPERVISED, respell


def describe_cuts(recipe: Recipe, splits: AnySplits) -> list[str]:
    checks = _cut_replies, _cut_run, _cut_epoch, _cut_validation
    return [respell(x, recipe.objective) for check in checks if (x := check(recipe, splits))]


def _cut_replies(recipe: Recipe, splits: AnySplits) -> str | None:
    policy = recipe.engine["policy"]
    total, reply = policy["max_total_sequence_length"], policy["generation"]["max_new_tokens"]
    room = total - splits.prompt_lengths()
    cut = int((room < reply).sum())
    if not cut or reply >= total:  # lengths.py reports a reply limit above the total.
        return None
    return (
        f"{REPLY} is {reply:,}, but {cut:,} of {len(room):,} prompts leave room for fewer, down to "
        f"{int(room.min()):,}. Raise {TOTAL}, now {total:,}, as far as the model's context allows."
    )


def _cut_run(recipe: Recipe, splits: AnySplits) -> str | None:
    grpo, resolved = recipe.engine["grpo"], recipe.resolved[recipe.objective]
    is_open_ended = resolved["max_num_steps"] in (None, keys.HONOURED[STEPS].default)
    if is_open_ended or grpo["batch_multiplier"] != 1:
        return None
    per_step = grpo["num_prompts_per_step"]  # At least: dynamic sampling uses up more.
    most = grpo["max_num_epochs"] * (len(splits.train) // per_step)
    if not 0 < most < grpo["max_num_steps"]:
        return None
    return (
        f"{STEPS} is {grpo['max_num_steps']:,}, but {EPOCHS}, {grpo['max_num_epochs']:,}, ends the "
        f"run by step {most:,}. To take every step, set {EPOCHS} to null."
    )


def _cut_epoch(recipe: Recipe, splits: AnySplits) -> str | None:
    grpo, rows = recipe.engine["grpo"], len(splits.train)
    batch, is_shuffled = grpo["num_prompts_per_step"], recipe.resolved["data"]["shuffle"]
    if is_shuffled or grpo["batch_multiplier"] != 1 or rows < batch or rows % batch == 0:
        return None
    return (
        f"The last {rows % batch:,} of {rows:,} prompts are never trained on, since data.shuffle "
        f"is off and they do not fill a batch of {batch:,}."
    )


def _cut_validation(recipe: Recipe, splits: AnySplits) -> str | None:
    limit, rows = recipe.engine["grpo"]["max_val_samples"], len(splits.validation or ())
    if limit != keys.HONOURED[VALIDATED].default or rows <= limit:
        return None
    is_supervised = recipe.objective in SUPERVISED
    remedy = f"{recipe.objective}.val_batches to 0" if is_supervised else f"{VALIDATED} to null"
    return f"Validation takes the first {limit} of {rows:,} rows. For all, set {remedy}."
