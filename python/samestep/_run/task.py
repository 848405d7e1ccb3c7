"""The prompts and environments of a split. bindings/task.cpp looks their methods up by name."""

from typing import TYPE_CHECKING, Any

from samestep._data import NO_ENVIRONMENT, PromptSet
from samestep._environments.episodes import Episode, Observation, Trajectory
from samestep._environments.rewards.weighted_sum import GroupResult, Score
from samestep._run.environments import EnvironmentRouter
from samestep._text import Text
from samestep._text.replies.thoughts import with_open_tag

if TYPE_CHECKING:
    from samestep._engine import Group


class Task:
    """A split's prompts, with the environments that answer and score their samples."""

    def __init__(self, prompts: PromptSet, router: EnvironmentRouter, text: Text) -> None:
        self.tokens = prompts.tokens
        self.offsets = prompts.offsets
        self.has_counterpart = bool(router.multi_turn or router.gym)
        self._prompts = prompts
        self._router = router
        self._text = text
        self._unscored: list[GroupResult] = []

    def submit(self, ticket: int, group: "Group") -> None:
        example = self._prompts.example(group.row)
        if example.env_name == NO_ENVIRONMENT:
            self._unscored.append(GroupResult(ticket, [Score({}, {}) for _ in group.samples], ""))
            return
        ids = [sample.token_ids for sample in group.samples]
        tag = self._text.open_thought(group.prompt, self._prompts.messages(group.row))
        completions = [with_open_tag(self._text.decode(each), tag) for each in ids]
        self._router.scorer.submit(ticket, example, completions, ids)

    def collect(self, wait_s: float) -> list[GroupResult]:
        if self._unscored:
            ready, self._unscored = self._unscored, []
            return ready
        results = self._router.scorer.collect(wait_s)
        return [x._replace(error=x.error if None in x.scores else "") for x in results]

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
