"""Runs multi-turn episodes for the engine, and turns the workers' answers into observations."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass
from queue import Empty, SimpleQueue
from typing import Any, Self

from samestep._core.paths import Locate
from samestep._data import Example
from samestep._environments.agents.agent_loop import AgentLoop, Steps, Transcript
from samestep._environments.agents.episode_pool import EpisodePool
from samestep._environments.agents.episode_threads import EpisodeThreads
from samestep._environments.agents.group_barrier import GroupBarrier
from samestep._environments.agents.programs import Interface, Program
from samestep._environments.agents.requests import Answer
from samestep._environments.agents.tools import schema_of
from samestep._environments.episodes import Episode, Observation
from samestep._environments.rewards.loaders import loader_for
from samestep._environments.rewards.scorer import Scorer
from samestep._errors import InputError
from samestep._text import Text

_PUZZLE = "sliding_puzzle_game"
_PUZZLE_OPTIONS = ("size", "shuffle_moves", "max_moves")


@dataclass
class MultiTurnRunner:
    """Runs the episodes of the environments in `env_names` while this context is entered.

    `begin`, `step` and `finish` are each answered by one Observation from `poll`. One thread calls
    them all, and only that thread uses the tokenizer.
    """

    env: dict[str, Any]
    env_names: set[str]
    text: Text
    _: KW_ONLY
    locate: Locate
    notify: Callable[[str], None] | None = None

    def __enter__(self) -> Self:
        self.files_read: set[str] = set()  # By the user's code, as it loaded.
        self._answers: SimpleQueue[Answer] = SimpleQueue()
        self._open: dict[int, tuple[Transcript, Steps[float]]] = {}
        self._ready: list[Observation] = []
        self.barriers: list[GroupBarrier] = []
        with ExitStack() as stack:
            self._loops = {name: self._start(name, stack) for name in sorted(self.env_names)}
            self._workers = stack.pop_all()
        self.files_read.update(*(loop.pool.files_read for loop in self._loops.values()))
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon_all()
        self._workers.close()

    def check(self, example: Example) -> None:
        self._loops[example.env_name].check(example)

    def name_of_rewards(self, env_name: str) -> str:
        """That under which its environment's own rewards are logged, if it gives any."""
        loop = self._loops.get(env_name)
        return loop.interface.class_name if loop and loop.interface.gives_rewards else ""

    def begin(self, episode: Episode) -> None:
        so_far = Transcript(episode)
        coroutine = self._loops[episode.example.env_name].run_episode(so_far)
        self._open[episode.ticket] = so_far, coroutine
        self._advance(episode.ticket, None)

    def step(self, ticket: int, token_ids: list[int]) -> None:
        self._advance(ticket, token_ids)

    def finish(self, ticket: int) -> None:
        self._advance(ticket, None)

    def abandon(self, ticket: int) -> None:
        if ticket in self._open:
            self._drop(ticket)

    def abandon_all(self) -> None:
        for barrier in self.barriers:
            barrier.abandon_all()
        for ticket in list(self._open):
            self._drop(ticket)
        self._ready.clear()

    def poll(self, wait_s: float) -> list[Observation]:
        """Returns the new observations, and waits at most `wait_s` for the first."""
        deadline = time.monotonic() + wait_s
        with suppress(Empty):
            while True:
                timeout = 0 if self._ready else max(deadline - time.monotonic(), 0)
                self._take(self._answers.get(timeout=timeout))
        ready, self._ready = self._ready, []
        return ready

    def _take(self, answer: Answer) -> None:
        if answer.ticket not in self._open:  # Abandoned.
            return
        if answer.error:
            self._end(answer.ticket, error=answer.error)
        else:
            self._advance(answer.ticket, answer.result)

    def _advance(self, ticket: int, value: Any) -> None:
        _, coroutine = self._open[ticket]
        try:
            if observation := coroutine.send(value):
                self._ready.append(observation)
        except StopIteration as end:
            self._end(ticket, reward=end.value)
        except InputError as error:  # The template or the tokenizer refused this episode's text.
            self._end(ticket, error=str(error))

    def _end(self, ticket: int, reward: float = 0.0, error: str = "") -> None:
        notes = self._drop(ticket).notes
        error = error.encode(errors="replace").decode()
        self._ready.append(Observation(ticket, reward=reward, done=True, error=error, notes=notes))

    def _drop(self, ticket: int) -> Transcript:
        so_far, coroutine = self._open.pop(ticket)
        coroutine.close()
        self._loops[so_far.episode.example.env_name].pool.release(so_far.episode)
        return so_far

    def _start(self, name: str, stack: ExitStack) -> AgentLoop:
        settings = self.env[name]
        if name == _PUZZLE:
            settings = settings | {
                "environment": "samestep._environments.agents.puzzle:SlidingPuzzle",
                "options": {key: settings[key] for key in _PUZZLE_OPTIONS},
                "stop_strings": ["</action>"],
            }
        pool = self._make_pool(name, settings)
        interface = stack.enter_context(pool)
        schemas, form = [*map(schema_of, interface.tools)], None
        if schemas:
            self.text.encode_chat([{"role": "user", "content": "Hello"}], schemas)  # Fails early.
            form = settings.get("tool_format") or self.text.tool_format
        barrier = self._start_rewards(name, interface, stack)
        stops, reasoning = settings.get("stop_strings") or [], settings.get("reasoning", False)
        return AgentLoop(pool, interface, schemas, barrier, self.text, stops, form, reasoning)

    def _make_pool(self, name: str, settings: dict[str, Any]) -> EpisodePool | EpisodeThreads:
        key, environment = f"env.{name}.tools", None
        tools = [loader_for(tool, key, self.locate) for tool in settings.get("tools") or []]
        if settings.get("environment"):
            key = f"env.{name}.environment"
            environment = loader_for(settings["environment"], key, self.locate)
        local = [each for each in (*tools, environment) if each and each.why_local]
        if local and self.notify:
            self.notify(local[0].describe_local())
        kind = EpisodeThreads if local else EpisodePool
        program = Program(tools, environment, settings.get("options") or {})
        return kind(key, program, settings.get("timeout_s", 60), self._answers.put)

    def _start_rewards(
        self, name: str, interface: Interface, stack: ExitStack
    ) -> GroupBarrier | None:
        if not self.env[name].get("reward"):
            if interface.gives_rewards:
                return None
            raise InputError(
                f"env.{name}.reward is not set, and no environment has a step or a get_reward, so "
                "nothing would score an episode."
            )
        scorer = Scorer(self.env, {name}, locate=self.locate, notify=self.notify)
        self.barriers.append(GroupBarrier(scorer, self._answers.put))
        self.files_read |= stack.enter_context(scorer).files_read
        return self.barriers[-1]
