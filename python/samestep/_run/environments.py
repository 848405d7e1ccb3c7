"""Starts the environments of a run, and routes each row to its own."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from samestep._data import NO_ENVIRONMENT, AnySplits, DemonstrationSplits, Example
from samestep._environments.agents.multi_turn import MultiTurnRunner
from samestep._environments.rewards.calls import TrainerState
from samestep._environments.rewards.failure_log import Notify
from samestep._environments.rewards.scorer import Scorer
from samestep._errors import InputError
from samestep._logs import Progress
from samestep._recipe import Recipe
from samestep._server import ServerSettings, serving
from samestep._text import Text

if TYPE_CHECKING:
    from samestep._engine import Service
    from samestep._environments.gym.gym import Gym

_MULTI_TURN = {"agent", "sliding_puzzle_game"}
_GYM = "nemo_gym"


def has_episodes(recipe: Recipe) -> bool:
    return not recipe.env_names.isdisjoint({*_MULTI_TURN, _GYM})


class EnvironmentRouter:
    """Starts the reward workers at once, and the slower parts when asked. `stack` stops them."""

    def __init__(self, stack: ExitStack, recipe: Recipe, notify: Notify | None = None) -> None:
        self.multi_turn: MultiTurnRunner | None = None
        self.gym: Gym | None = None
        self.service: Service | None = None
        self._stack, self._recipe, self._notify = stack, recipe, notify
        scored = recipe.env_names - _MULTI_TURN - {_GYM}
        scorer = Scorer(recipe.env, scored, locate=recipe.locate, notify=notify)
        self.scorer = stack.enter_context(scorer)

    def open_multi_turn(self, text: Text) -> None:
        env, locate = self._recipe.env, self._recipe.locate
        if names := self._recipe.env_names & _MULTI_TURN:
            runner = MultiTurnRunner(env, names, text, locate=locate, notify=self._notify)
            self.multi_turn = self._stack.enter_context(runner)

    def open_server(self, text: Text, progress: Progress) -> None:
        """Also starts NeMo Gym, whose agents call the server."""
        recipe, enter = self._recipe, self._stack.enter_context
        if not recipe.server["enabled"]:
            return
        variable = recipe.server["api_key_env"]
        api_key = os.environ.get(variable) if variable else None
        if variable and not api_key:
            key = "policy.generation.http_server.api_key_env"
            raise InputError(f"{key} names {variable}, which is not set.")
        keys = "host", "port", "tool_format", "reasoning", "max_queue"
        given = {key: recipe.server[key] for key in keys}
        settings = ServerSettings(**given, api_key=api_key, model_name=recipe.model_name)
        self.service, url = enter(serving(text, settings))
        progress.say(f"Serving the policy at {url}/v1")
        if _GYM in recipe.env_names:
            from samestep._environments.gym.gym import Gym

            gym = Gym(
                recipe.env[_GYM],
                *(url, recipe.model_name, api_key, text),
                locate=recipe.locate,
                log=progress.notice,
                is_sampling=lambda: bool(self.service and self.service.unfinished),
            )
            self.gym = enter(gym)

    @property
    def files_read(self) -> set[str]:
        """The files that the user's code opened while it was loaded."""
        return self.scorer.files_read | (self.multi_turn.files_read if self.multi_turn else set())

    def tell_rewards(self, state: TrainerState) -> None:
        barriers = self.multi_turn.barriers if self.multi_turn else []
        for scorer in (self.scorer, *(barrier.scorer for barrier in barriers)):
            scorer.state = state

    def runner_for(self, example: Example) -> "MultiTurnRunner | Gym | None":
        """Returns None for a single-turn row, which only the scorer sees."""
        if example.env_name in _MULTI_TURN:
            return self.multi_turn
        return self.gym if example.env_name == _GYM else None

    def check(self, splits: AnySplits) -> None:
        """Refuses rows that their environment cannot take. Gym's are checked only if it is up."""
        if isinstance(splits, DemonstrationSplits):
            return
        unchecked = (NO_ENVIRONMENT,) if self.gym else (NO_ENVIRONMENT, _GYM)
        for prompts in filter(None, (splits.train, splits.validation)):
            for example in prompts.representatives():
                if example.env_name not in unchecked:
                    (self.runner_for(example) or self.scorer).check(example)
