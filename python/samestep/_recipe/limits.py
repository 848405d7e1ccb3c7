"""Limits that depend on each other. A default never undercuts a limit that the recipe sets."""

from samestep._recipe import keys, lengths, schedules
from samestep._recipe.backends import MEGATRON
from samestep._recipe.datasets import Dataset
from samestep._recipe.settings import Settings

STEPS, EPOCHS = "grpo.max_num_steps", "grpo.max_num_epochs"
VALIDATED = "grpo.max_val_samples"
_DECAY = f"{MEGATRON}.scheduler.lr_decay_iters"
_WARM_UP = f"{MEGATRON}.scheduler.lr_warmup_iters"
_BATCH_TOKENS = "policy.generation.max_batch_tokens"
_BATCH_SEQUENCES = "policy.generation.max_batch_sequences"


def derive(s: Settings, train: list[Dataset], validation: list[Dataset], envs: set[str]) -> None:
    """Records each default that has to change, so that the resolved recipe shows it."""
    _lift_other_run_limit(s)
    _fit_megatron_schedule(s)
    _fit_validation(s, train, validation)
    _share_unscored_limit(s, envs)
    lengths.fit_reward_shaping(s)
    if _is_default(s, _BATCH_TOKENS) and s[_BATCH_SEQUENCES] > s[_BATCH_TOKENS]:
        s.record(_BATCH_TOKENS, s[_BATCH_SEQUENCES])  # Decoding takes a token of each sequence.


def _is_default(s: Settings, key: str) -> bool:
    return not (key in s.given or key in s.sources or s.why_off(key))


def _lift_other_run_limit(s: Settings) -> None:
    for stated, other in ((STEPS, EPOCHS), (EPOCHS, STEPS)):
        if s.given.get(stated) is not None and other not in s.given:
            s.record(other, None)


def _fit_megatron_schedule(s: Settings) -> None:
    if _is_default(s, _DECAY) and schedules.stated_run_length(s) is not None:
        s.record(_DECAY, None)  # The decay spans the run.
        s.sources.pop("policy.decay_steps")
    end = s["policy.decay_steps"]
    if _is_default(s, _WARM_UP) and end is not None and s[_WARM_UP] >= end:
        s.record(_WARM_UP, end // 10)


def _rows_asked_for(train: list[Dataset], validation: list[Dataset]) -> int:
    """The validation rows that the recipe gives as counts."""
    held_out = sum(int(dataset["split_validation_size"] or 0) for dataset in train)
    return held_out + sum(dataset["rows"] or 0 for dataset in validation)


def _fit_validation(s: Settings, train: list[Dataset], validation: list[Dataset]) -> None:
    if not _is_default(s, VALIDATED):
        return
    repeats = any((dataset["repeat"] or 1) > 1 for dataset in validation)
    if repeats or _rows_asked_for(train, validation) > s[VALIDATED]:
        s.record(VALIDATED, None)


def _share_unscored_limit(s: Settings, env_names: set[str]) -> None:
    """The strictest of them applies to the whole run, so the unset ones must not be stricter."""
    fractions = [f"env.{name}.max_unscored_fraction" for name in sorted(env_names)]
    strictest = min((s[key] for key in fractions if key in s.given), default=0)
    for key in fractions:
        if key not in s.given and s[key] < strictest:
            s.record(key, strictest)


def notices(s: Settings, train: list[Dataset], validation: list[Dataset]) -> list[str]:
    """Reports conflicting limits by their values alone, so a resolved recipe gets the same."""
    found = lengths.notices(s) + _validation_notices(s, train, validation)
    if s[_BATCH_SEQUENCES] > max(s[_BATCH_TOKENS], keys.HONOURED[_BATCH_SEQUENCES].default):
        found.append(
            f"{s.spelling(_BATCH_SEQUENCES)} is {s[_BATCH_SEQUENCES]:,}, but "
            f"{s.spelling(_BATCH_TOKENS)} lets only {s[_BATCH_TOKENS]:,} decode at once."
        )
    return found + schedules.notices(s)


def _validation_notices(s: Settings, train: list[Dataset], validation: list[Dataset]) -> list[str]:
    if s.why_off(VALIDATED) or s[VALIDATED] is None:
        return []
    asked = _rows_asked_for(train, validation)
    if asked <= max(s[VALIDATED], keys.HONOURED[VALIDATED].default):
        return []
    return [f"The recipe asks for {asked:,} validation rows, but {VALIDATED} is {s[VALIDATED]:,}."]
