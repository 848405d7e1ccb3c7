"""Opens whatever answers the policy in a run: reward workers, environments, the server and Gym."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from samestep._data import Example, Splits
from samestep._environments.rewards import Scorer
from samestep._errors import InputError
from samestep._logs import Progress
from samestep._recipe import Recipe
from samestep._text import Text

if TYPE_CHECKING:
    from samestep._engine import Service
    from samestep._environments.agents import Dialogues
    from samestep._environments.gym import Gym

_DIALOGUES = {"agent", "sliding_puzzle_game"}
_GYM = "nemo_gym"


def _env_names(recipe: Recipe) -> set[str]:
    return {dataset["env_name"] for dataset in recipe.data["train"] + recipe.data["validation"]}


def plays_episodes(recipe: Recipe) -> bool:
    return not _env_names(recipe).isdisjoint({*_DIALOGUES, _GYM})


class Players:
    """What it opens lasts as long as `stack`. The slow parts open once the data is checked."""

    def __init__(
        self,
        stack: ExitStack,
        recipe: Recipe,
        reward: Any,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        self._notify = notify
        self.dialogues: Dialogues | None = None
        self.gym: Gym | None = None
        self.service: Service | None = None
        self._stack, self._recipe, self._reward = stack, recipe, reward
        self._names = _env_names(recipe)
        scored = self._names - _DIALOGUES - {_GYM}
        own_reward = reward if "python" in scored or "agent" not in self._names else None
        self.scorer = stack.enter_context(
            Scorer(recipe.env, scored, locate=recipe.locate, reward=own_reward, notify=notify)
        )

    def open_dialogues(self, text: Text) -> None:
        recipe, enter = self._recipe, self._stack.enter_context
        if names := self._names & _DIALOGUES:
            from samestep._environments.agents import Dialogues

            dialogues = Dialogues(
                recipe.env,
                names,
                text,
                locate=recipe.locate,
                reward=self._reward,
                notify=self._notify,
            )
            self.dialogues = enter(dialogues)

    def open_server(self, text: Text, progress: Progress) -> None:
        """With Gym, which calls it."""
        recipe, enter = self._recipe, self._stack.enter_context
        if not recipe.server["enabled"]:
            return
        api_key = _api_key(recipe.server["api_key_env"])
        url = self._serve(text, api_key)
        progress.say(f"Serving the policy at {url}/v1")
        if _GYM in self._names:
            from samestep._environments.gym import Gym

            reach = url, recipe.model_name, api_key
            self.gym = enter(
                Gym(
                    recipe.env[_GYM],
                    *reach,
                    text,
                    locate=recipe.locate,
                    log=progress.notice,
                    is_sampling=lambda: bool(self.service and self.service.unfinished),
                )
            )

    @property
    def files_read(self) -> set[str]:
        """By the user's code, as it was loaded."""
        return self.scorer.files_read | (self.dialogues.files_read if self.dialogues else set())

    def counterpart(self, example: Example) -> "Dialogues | Gym | None":
        """None for a row that has one turn."""
        if example.env_name in _DIALOGUES:
            return self.dialogues
        return self.gym if example.env_name == _GYM else None

    def check(self, splits: Splits) -> None:
        """Refuses rows that their environment cannot take. Gym's can be told only once it runs."""
        for prompts in filter(None, (splits.train, splits.validation)):
            for example in prompts.representatives():
                if self.gym or example.env_name != _GYM:
                    (self.counterpart(example) or self.scorer).check(example)

    def _serve(self, text: Text, api_key: str | None) -> str:
        from samestep._native import engine
        from samestep._server import Server, ServerSettings

        server = self._recipe.server
        # A resumed run must not give its first requests the random streams that its first run gave.
        self.service = engine.Service(server["max_queue"], int.from_bytes(os.urandom(7)))
        self._stack.callback(self.service.close)
        shared = {
            name: server[name] for name in ("host", "port", "tool_format", "reasoning", "max_queue")
        }
        settings = ServerSettings(**shared, api_key=api_key, model_name=self._recipe.model_name)
        return self._stack.enter_context(Server(self.service, text, settings)).url


def _api_key(variable: str | None) -> str | None:
    if variable and not os.environ.get(variable):
        raise InputError(
            f"policy.generation.http_server.api_key_env names {variable}, which is not set."
        )
    return os.environ[variable] if variable else None
