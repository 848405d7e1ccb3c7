"""Copies a run's metrics and recipe to Weights & Biases. A failure there only prints a notice.

wandb/sent.json records the W&B run's id, so that a resumed run sends it just the missing steps.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

from samestep._files import replace_file
from samestep._logs.sharing import without_secrets

_FINISH_SECONDS = 30


class WandbRun:
    """Calls the client from a thread of its own, so that training never waits for it or fails."""

    def __init__(
        self,
        folder: Path,
        options: Mapping[str, Any],
        recipe: Mapping[str, Any],
        notice: Callable[[str], None],
    ) -> None:
        self._folder, self._notice = folder, notice
        self._exit_code = 0
        self._record = folder / "wandb" / "sent.json"
        self._rows: SimpleQueue[tuple[int, dict[str, float]] | None] = SimpleQueue()
        self._thread = Thread(target=self._work, args=(options, recipe), name="wandb", daemon=True)
        self._thread.start()

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._rows.put((step, dict(metrics)))

    def close(self, failed: bool) -> None:
        self._exit_code = int(failed)
        self._rows.put(None)
        self._thread.join(2 * _FINISH_SECONDS)
        if self._thread.is_alive():
            self._give_up("it does not answer")

    def _work(self, options: Mapping[str, Any], recipe: Mapping[str, Any]) -> None:
        try:
            record = json.loads(self._record.read_bytes()) if self._record.exists() else {}
            if run := self._start({"id": record.get("id")} | _as_text(options), recipe):
                self._send(run, self._first_unsent(run, record))
        except Exception as error:  # The client's own errors have no common base.
            self._give_up(str(error).partition("\n")[0].rstrip(".") or type(error).__name__)
            if isinstance(error, ConnectionResetError):  # Its process died.
                with suppress(Exception):  # This would fail at exit instead, with a traceback.
                    sys.modules["wandb"].teardown()

    def _start(self, arguments: dict[str, Any], recipe: Mapping[str, Any]) -> Any:
        if arguments.get("mode", os.environ.get("WANDB_MODE")) == "disabled":
            return None
        if not find_spec("wandb"):
            raise RuntimeError("it is not installed (pip install wandb)")
        import wandb

        online = arguments.get("mode", wandb.setup().settings.mode) in ("online", "shared")
        # Left to itself, init would ask for a key on the terminal.
        if online and not wandb.run and not wandb.login(prompt=False, verify=False):
            raise RuntimeError("nobody is logged in (run wandb login, or set WANDB_API_KEY)")
        run = wandb.init(
            **arguments,
            dir=self._folder,
            config=without_secrets(dict(recipe)),
            resume="allow",
            reinit="create_new",  # A caller's own run is left alone.
            settings=wandb.Settings(console="off", silent=True, finish_timeout=_FINISH_SECONDS),
        )
        self._notice(f"W&B: {run.url if online else f'offline, in {self._record.parent}'}")
        return run

    def _first_unsent(self, run: Any, record: Mapping[str, Any]) -> int:
        """The first step that W&B lacks. Online the server knows it, and offline sent.json does."""
        if not run.offline or record.get("id") != run.id:
            return int(run.step)
        # A kill loses an unknown part of the client's file, so all its steps are written again.
        if (name := record["unfinished"]) and (killed := self._record.with_name(name)).exists():
            killed.rename(killed.with_name(f"superseded-{name}"))
        return int(record["next_step"])

    def _send(self, run: Any, first: int) -> None:
        self._write_record(run, first, Path(run.dir).parent.name if run.offline else None)
        next_step = first
        for step, metrics in iter(self._rows.get, None):
            if step >= first:
                # The row stays open until the next step, as a last validation may add to it.
                run.log(metrics, step=step)
                next_step = step + 1
        run.finish(self._exit_code)
        self._write_record(run, next_step, None)

    def _write_record(self, run: Any, next_step: int, unfinished: str | None) -> None:
        self._record.parent.mkdir(exist_ok=True)
        record = {"id": run.id, "next_step": next_step, "unfinished": unfinished}
        replace_file(self._record, [json.dumps(record).encode()])

    def _give_up(self, cause: str) -> None:
        self._notice(f"Not logging to W&B: {cause}. metrics.jsonl still gets every step.")


def _as_text(options: Mapping[str, Any]) -> dict[str, Any]:
    """YAML reads a name such as 2025 as a number, and the client takes only text."""
    given = {key: value for key, value in options.items() if value not in (None, "")}
    tags = given.pop("tags", None)
    listed = {"tags": [*map(str, tags if isinstance(tags, list) else [tags])]} if tags else {}
    return {key: str(value) for key, value in given.items()} | listed
