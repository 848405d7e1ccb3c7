"""The objects that the engine calls during a run. bindings/ looks their methods up by name."""

import re
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

from samestep._data import NO_ENVIRONMENT, DemonstrationSet, PromptSet
from samestep._environments.episodes import Episode, Observation, Trajectory
from samestep._environments.rewards.scorer import answer_of
from samestep._environments.rewards.weighted_sum import Score
from samestep._logs import Progress, RunFolder
from samestep._run.environments import EnvironmentRouter
from samestep._text import Text
from samestep._text.replies.thoughts import with_open_tag

if TYPE_CHECKING:
    from samestep._data_plane import Store
    from samestep._engine import Group, Sample
    from samestep._ranks.ranks import Ranks

_OF_REWARDS = re.compile(r"^(train|validation)/(.*reward|accuracy|pass_k)")


class Task:
    """A split's prompts, with the environments that answer and score their samples."""

    def __init__(self, prompts: PromptSet, router: EnvironmentRouter, text: Text) -> None:
        self.tokens = prompts.tokens
        self.offsets = prompts.offsets
        self.has_counterpart = bool(router.multi_turn or router.gym)
        self._prompts = prompts
        self._router = router
        self._text = text
        self._unscored: list[tuple[int, list[Score | None], bytes]] = []

    def submit(self, ticket: int, group: "Group") -> None:
        example = self._prompts.example(group.row)
        if example.env_name == NO_ENVIRONMENT:
            self._unscored.append((ticket, [Score({}, {}) for _ in group.samples], b""))
            return
        ids = [sample.token_ids for sample in group.samples]
        tag = self._text.open_thought(group.prompt, self._prompts.messages(group.row))
        completions = [with_open_tag(self._text.decode(each), tag) for each in ids]
        self._router.scorer.submit(ticket, example, completions, ids)

    def collect(self, wait_s: float) -> list[tuple[int, list[Score | None], bytes]]:
        if self._unscored:
            ready, self._unscored = self._unscored, []
            return ready
        results = self._router.scorer.collect(wait_s)
        return [
            (ticket, scores, (error or "" if None in scores else "").encode(errors="replace"))
            for ticket, scores, error in results
        ]

    def plays(self, row: int) -> bool:
        return self._router.runner_for(self._prompts.example(row)) is not None

    def begin(self, ticket: int, group: int, row: int, *sampling: Any) -> None:
        """`sampling` is an Episode's seed, temperature, top_p and max_new_tokens."""
        example, messages = self._prompts.example(row), self._prompts.messages(row)
        runner = self._router.runner_for(example)
        assert runner
        runner.begin(Episode(ticket, group, example, messages, *sampling))

    def step(self, ticket: int, token_ids: list[int]) -> None:
        assert self._router.multi_turn
        self._router.multi_turn.step(ticket, token_ids)

    def finish(self, ticket: int) -> None:
        assert self._router.multi_turn
        self._router.multi_turn.finish(ticket)

    def abandon(self, ticket: int) -> None:
        if self._router.multi_turn:  # Gym's episodes have ended when the engine gets them.
            self._router.multi_turn.abandon(ticket)

    def abandon_all(self) -> None:
        self._unscored.clear()
        self._router.scorer.abandon_all()
        for runner in (self._router.multi_turn, self._router.gym):
            if runner:
                runner.abandon_all()

    def poll(self, wait_s: float) -> tuple[list[Observation], list[Trajectory]]:
        multi_turn, gym = self._router.multi_turn, self._router.gym
        observations = multi_turn.poll(0 if gym else wait_s) if multi_turn else []
        trajectories = gym.poll(0 if observations else wait_s) if gym else []
        answers: list[Observation | Trajectory] = [*observations, *trajectories]
        for error in (answer.error for answer in answers if answer.error):
            self._router.scorer.failures.add(error, "That episode is unscored.")
        return observations, trajectories


@dataclass
class Reporter:
    """Passes a run's reports to the display and, once that is open, to the run's folder."""

    progress: Progress
    prompts: PromptSet | DemonstrationSet
    text: Text
    ranks: "Ranks | None"
    store: "Store | None"
    lacks_rewards: bool = False  # Whether samples are drawn that nothing scores.
    folder: RunFolder = field(init=False, repr=False)  # Made once every input has been accepted.

    def on_step(self, step: int, metrics: dict[str, float]) -> None:
        if self.lacks_rewards:
            metrics = {name: x for name, x in metrics.items() if not _OF_REWARDS.search(name)}
        self.folder.log_metrics(step, metrics)
        self.progress.step(step, metrics)

    def on_rollouts(self, step: int, groups: list["Group"]) -> None:
        self.folder.log_rollouts(step, [self._describe_group(group) for group in groups])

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

    def _describe_group(self, group: "Group") -> dict[str, Any]:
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
            "turns": sample.turns,
            "weight_version": sample.weight_version,
            "finish_reason": sample.finish_reason,
            "reward": None if sample.score is None else sample.reward,
            "scores": sample.function_scores,
            "advantage": sum(sample.advantages) / max(len(sample.advantages), 1),
            "masked": sample.masked,
        }
        if sample.turns not in ([], [(0, len(ids))]):
            cuts = pairwise([0, *chain(*sample.turns), len(ids)])
            described["parts"] = [self.text.decode(ids[a:b], keep_special=True) for a, b in cuts]
        return described
