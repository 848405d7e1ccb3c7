"""Sends rows to Gym's agents, and collects the episodes that they played."""

import asyncio
import json
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Self

import httpx

from samestep._core.paths import Locate
from samestep._data import Example
from samestep._environments.episodes import Episode, Trajectory
from samestep._environments.gym.effort import shape_by_effort
from samestep._environments.gym.open_files import reserve_open_files
from samestep._environments.gym.penalties import Penalties
from samestep._environments.gym.process import GymProcess, find_venv
from samestep._environments.gym.registry import NotAnswering, ServerRegistry
from samestep._environments.gym.results import read_result
from samestep._errors import InputError
from samestep._text import Text

_PARAMS = "responses_create_params"
_NOT_FOR_GYM = ("invalid_tool_call_patterns", "thinking_tags")
_START_TIMEOUT = "server_spinup_timeout_seconds"  # Gym's own key, which it obeys too.
# Without a timeout_s, how long an episode may last, not counting the time that the policy samples.
_PATIENCE_S, _TICK_S = 600, 1


@dataclass(repr=False)  # It holds the API key.
class Gym:
    settings: dict[str, Any]
    server_url: str
    model_name: str
    api_key: str | None
    text: Text
    _: KW_ONLY
    locate: Locate
    log: Callable[[str], None]
    is_sampling: Callable[[], bool] = field(default=lambda: False)

    def __post_init__(self) -> None:
        self._running: dict[int, Future[None]] = {}
        self._finished: queue.SimpleQueue[Trajectory] = queue.SimpleQueue()
        wanted = self.settings["most_open"]
        is_stated = bool(self.settings.get("num_samples_in_parallel"))
        self._slots = asyncio.Semaphore(reserve_open_files(wanted, is_stated=is_stated))
        self._tls = httpx.create_ssl_context(trust_env=False)  # Slow to make for each client.

    def __enter__(self) -> Self:
        config = self.settings["config"]
        self._penalties = Penalties(config, self.settings["reward_penalties"] or {}, self.text)
        with ExitStack() as stack:
            if url := self.settings["url"]:
                self._registry = self._wait_for_servers(url.rstrip("/"), None)
                self._registry.check_settings(config)
            else:
                process = self._start_gym()
                stack.callback(process.stop)
                self._registry = self._wait_for_servers(process.url, process)
            self._registry.check_policy(self.server_url)
            self._start_loop(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def check(self, example: Example) -> None:
        limit = example.columns[_PARAMS].get("max_output_tokens")
        if limit is not None and not (type(limit) is int and limit > 0):
            raise InputError(f"A NeMo Gym row's max_output_tokens is {limit!r}. Give a count.")
        self._registry.run_url(example.columns)

    def begin(self, episode: Episode) -> None:
        future = asyncio.run_coroutine_threadsafe(self._run_episode(episode), self._loop)
        self._running[episode.ticket] = future

    def abandon_all(self) -> None:
        while self._running:
            self._running.popitem()[1].cancel()

    def poll(self, wait_s: float) -> list[Trajectory]:
        finished = []
        with suppress(queue.Empty):
            finished.append(self._finished.get(timeout=wait_s))
            while True:
                finished.append(self._finished.get_nowait())
        return [each for each in finished if self._running.pop(each.ticket, None)]

    def _start_gym(self) -> GymProcess:
        venv = find_venv(self.settings["venv"], self.locate)
        config = {k: v for k, v in self.settings["config"].items() if k not in _NOT_FOR_GYM}
        if isinstance(names := config.get("config_paths"), list):  # Gym finds its own files.
            config["config_paths"] = [str(self.locate(str(name)) or name) for name in names]
        self.log(f"Starting NeMo Gym from {venv}")
        return GymProcess(venv, config, self.server_url, self.model_name, self.api_key)

    def _wait_for_servers(self, url: str, process: GymProcess | None) -> ServerRegistry:
        limit_s = self.settings["config"].get(_START_TIMEOUT, 600 if process else 60)
        if not isinstance(limit_s, int | float):
            raise InputError(f"env.nemo_gym.{_START_TIMEOUT} must be a number, not {limit_s!r}.")
        started = time.monotonic()
        with httpx.Client(trust_env=False) as client:
            while True:
                try:
                    return ServerRegistry(client, url)
                except NotAnswering as silence:
                    problem = f"NeMo Gym is not ready after {limit_s:g} s: {silence}."
                if process and process.has_ended():
                    problem = "NeMo Gym stopped while starting."
                    break
                if 0 < limit_s < time.monotonic() - started:
                    break
                time.sleep(0.2)
        detail = f"Its log ends:\n{process.log_tail()}" if process else "Check env.nemo_gym.url."
        raise InputError(f"{problem} {detail}")

    def _start_loop(self, stack: ExitStack) -> None:
        self._loop = asyncio.new_event_loop()
        closing = asyncio.Event()

        def run() -> None:  # On leaving, the runner cancels the episodes that are still open.
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(closing.wait())

        thread = threading.Thread(target=run, name="gym", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(self._loop.call_soon_threadsafe, closing.set)

    async def _run_episode(self, episode: Episode) -> None:
        timeout_s, where = self.settings["timeout_s"], "NeMo Gym's agent"
        run = self._post if timeout_s else self._post_until_idle
        try:
            self.check(episode.example)
            where += f" {self._registry.agent_for(episode.example.columns)}"
            async with self._slots, asyncio.timeout(timeout_s):
                result = await run(episode)
            mask_flagged, levels = self.settings["mask_flagged"], self.settings.get("effort_levels")
            shape = partial(shape_by_effort, levels or {}, episode.example.columns[_PARAMS])
            trajectory = read_result(episode.ticket, result, self._penalties, mask_flagged, shape)
        except TimeoutError:
            limit_s = timeout_s or _PATIENCE_S
            problem = f"{where} did not answer in {limit_s:g} s (env.nemo_gym.timeout_s)"
            trajectory = Trajectory(episode.ticket, error=problem)
        except Exception as error:  # The engine waits for a trajectory, even after an error.
            problem = f"{where} failed: {str(error) or type(error).__name__}"
            trajectory = Trajectory(episode.ticket, error=problem)
        self._finished.put(trajectory)

    async def _post_until_idle(self, episode: Episode) -> Any:
        """A limit that counted sampling would fail just the episodes with the longest replies."""
        running, idle_s = asyncio.create_task(self._post(episode)), 0.0
        try:
            while idle_s < _PATIENCE_S:
                await asyncio.wait([running], timeout=_TICK_S)
                if running.done():
                    return running.result()
                idle_s += 0 if self.is_sampling() else _TICK_S
            raise TimeoutError
        finally:
            running.cancel()

    async def _post(self, episode: Episode) -> Any:
        row = episode.example.columns
        # A client for each episode: Gym keeps an environment's state under a cookie.
        async with httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None) as client:
            reply = await client.post(
                self._registry.run_url(row),
                content=json.dumps({**row, _PARAMS: _with_sampling(row[_PARAMS], episode)}),
                headers={"Content-Type": "application/json"},
            )
        if not reply.is_success:
            raise ValueError(f"HTTP {reply.status_code}: {reply.text:.500}")
        try:
            return reply.json()
        except ValueError:
            raise ValueError(f"its result is not JSON: {reply.text!r:.200}") from None


def _with_sampling(params: Mapping[str, Any], episode: Episode) -> dict[str, Any]:
    limit = min(params.get("max_output_tokens") or episode.max_new_tokens, episode.max_new_tokens)
    sampling = {"temperature": episode.temperature, "top_p": episode.top_p}
    return {**params, **sampling, "max_output_tokens": limit}
