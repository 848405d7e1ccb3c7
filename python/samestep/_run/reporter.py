"""What the engine tells of a run as it goes. bindings/run.cpp looks the methods up by name."""

import enum
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

from samestep._data import DemonstrationSet, PromptSet
from samestep._environments.rewards.calls import TrainerState
from samestep._environments.rewards.scorer import answer_of
from samestep._logs import Progress, RunFolder
from samestep._recipe import Recipe
from samestep._recipe.objectives import SUPERVISED
from samestep._run.environments import EnvironmentRouter
from samestep._text import Text

if TYPE_CHECKING:
    from samestep._data_plane import Store
    from samestep._engine import Group, Sample
    from samestep._ranks.ranks import Ranks

OnStep = Callable[[dict[str, Any]], object]

_OF_REWARDS = re.compile(r"^(train|validation)/(.*reward|accuracy|pass_k)")


class _Request(enum.Enum):
    STOP = "stop"


STOP = _Request.STOP  # What an `on_step` returns to have the run save and end.


@dataclass
class Reporter:
    """Passes a run's reports to the display and, once that is open, to the run's folder."""

    recipe: Recipe
    progress: Progress
    router: EnvironmentRouter
    prompts: PromptSet | DemonstrationSet
    text: Text
    ranks: "Ranks | None"
    store: "Store | None"
    callback: OnStep | None = None  # The user's.
    folder: RunFolder = field(init=False, repr=False)  # Made once every input has been accepted.
    _last_step: int = 1  # Until the run has worked it out.
    _is_stopped: bool = False

    def begin(self, step: int, last_step: int) -> None:
        self._last_step = last_step
        self.on_refit(step)
        self.progress.begin(step, last_step)

    def on_refit(self, step: int) -> None:
        epoch = step * self.recipe.engine["grpo"]["num_prompts_per_step"] / len(self.prompts)
        self.router.tell_rewards(TrainerState(step, self._last_step, epoch))

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        if not self.recipe.env_names and self.recipe.objective not in SUPERVISED:
            metrics = {name: x for name, x in metrics.items() if not _OF_REWARDS.search(name)}
        self.folder.log_metrics(step, metrics)
        self.progress.step(
            step, metrics, hidden=() if self._measures_kl() else ["train/kl_penalty"]
        )
        if self.callback and "train/loss" in metrics:  # Not for a validation by itself.
            self._is_stopped = self.callback({"step": step, **metrics}) is STOP

    def wants_stop(self) -> bool:
        return self._is_stopped

    def on_rollouts(self, step: int, groups: list["Group"]) -> None:
        self.folder.log_rollouts(step, [self.describe_group(group) for group in groups])

    def on_dropped(self, step: int, prompts: list[tuple[int, str]]) -> None:
        self.folder.log_dropped(step, [{"row": row, "reason": reason} for row, reason in prompts])

    def on_progress(self, phase: str, done: int, total: int) -> None:
        if self.ranks:  # Rank 0 may be waiting for rewards, and not for another rank.
            self.ranks.check(needs_samplers=phase not in ("logprobs", "training", "saving"))
        if self.store and phase == "sampling":  # A lost store must not stop a save.
            self.store.check()
        self.progress.phase(phase, done, total)

    def on_notice(self, text: str) -> None:
        self.progress.notice(text)

    def _measures_kl(self) -> bool:
        """Otherwise it is logged as 0, which would look like a policy that does not move."""
        loss = self.recipe.engine["loss_fn"]
        is_in_loss = loss["reference_policy_kl_penalty"] and not loss["use_kl_in_reward"]
        return bool(is_in_loss) or "reference_logprobs" in loss.get("function_reads", ())

    def describe_group(self, group: "Group") -> dict[str, Any]:
        prompts = self.prompts
        answer = answer_of(prompts.example(group.row)) if isinstance(prompts, PromptSet) else None
        return {
            "row": group.row,
            "prompt": self.text.decode(group.prompt, keep_special=True),
            "prompt_ids": group.prompt,
            "answer": None if answer is None else str(answer),
            "samples": [self._describe_sample(sample) for sample in group.samples],
        }

    def _describe_sample(self, sample: "Sample") -> dict[str, Any]:
        ids = sample.token_ids
        described: dict[str, Any] = {
            "text": self.text.decode(ids),
            "token_ids": ids,
            "turns": [*map(list, sample.turns)],
            "weight_version": sample.weight_version,
            "finish_reason": sample.finish_reason,
            "reward": None if sample.score is None else sample.reward,
            "scores": sample.function_scores,
            "advantage": sum(sample.advantages) / max(len(sample.advantages), 1),
            "masked": sample.masked,
        }
        if sample.extras:
            described["extras"] = json.loads(sample.extras)
        if sample.turns not in ([], [(0, len(ids))]):
            cuts = pairwise([0, *chain(*sample.turns), len(ids)])
            described["parts"] = [self.text.decode(ids[a:b], keep_special=True) for a, b in cuts]
        return described
