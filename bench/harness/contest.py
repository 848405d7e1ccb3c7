"""Finds each peer's best settings, lets the sides take turns, and notes those that fail."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent

from harness.process import CannotRun
from harness.side import Result, Settings, Side

Runs = dict[str, list[Result]]  # By the side's name.


class Contest:
    def __init__(self, repeats: int, known_settings: dict[str, Settings]) -> None:
        self.repeats = repeats
        self.failures: dict[str, str] = {}
        self.settings: dict[str, Settings] = {}
        self.versions: dict[str, dict[str, str]] = {}
        self._known = known_settings

    def hold(self, workload: Callable[["Contest"], Result]) -> Result | None:
        figures = None
        with self.attempt("The workload"):
            figures = workload(self)
        for name, settings in self.settings.items():
            if "chosen" not in settings:  # Those are in the table.
                print(f"{name} ran with {settings}")
        for name, reason in self.failures.items():
            print(f"{name} could not run:\n{indent(reason, '    ')}")
        return figures

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A failure ends the block, and is reported under `name`."""
        try:
            yield
        except CannotRun as error:
            print(f"  {name}: failed", flush=True)
            self.failures[name] = str(error)

    def search(self, peer: Side, changes: Sequence[Settings]) -> list[Side]:
        """The peer at its best, or nothing. Tries one change at a time, keeping each that helps."""
        return self._enter(peer, lambda: _climb(peer, changes))

    def choose(self, peer: Side) -> list[Side]:
        """The same for a peer that races its own variants, and names the winner of each case."""
        return self._enter(peer, lambda: {"chosen": peer.run()["chosen"]})

    def alternate(self, sides: Sequence[Side], repeats: int | None = None) -> Runs:
        """Leaves out the sides that fail, unless it is the first, to which the rest compare."""
        runs: Runs = {side.name: [] for side in sides}
        for _ in range(repeats or self.repeats):
            for side in sides:
                if side.name not in self.failures:
                    with self.attempt(side.name):
                        runs[side.name].append(_run_aloud(side, side.name))
                if sides[0].name in self.failures:
                    raise CannotRun(f"it needs {sides[0].name}")
        ran = [side for side in sides if side.name not in self.failures]
        self.versions |= {side.name: side.environment.versions() for side in ran}
        return {side.name: runs[side.name] for side in ran}

    def _enter(self, peer: Side, find: Callable[[], Settings]) -> list[Side]:
        with self.attempt(peer.name):
            peer.environment.prepare()
            if peer.name not in self._known:
                print(f"Finding the best settings of {peer.name}", flush=True)
            self.settings[peer.name] = self._known.get(peer.name) or find()
            return [peer.having(self.settings[peer.name])]
        return []


def _run_aloud(side: Side, label: str) -> Result:
    result = side.run()
    took = f"{result['seconds']:.2f} s" if "seconds" in result else "done"
    print(f"  {label}: {took}", flush=True)
    return result


def _climb(peer: Side, changes: Sequence[Settings]) -> Settings:
    best, record, errors = peer, float("inf"), []
    for change in [{}, *changes]:
        candidate = best.having(change)
        try:
            seconds = _run_aloud(candidate, str(candidate.settings))["seconds"]
        except CannotRun as error:
            print(f"  {candidate.settings}: {str(error).splitlines()[-1]}", flush=True)
            errors.append(error)
            continue
        if seconds < record:
            best, record = candidate, seconds
    if len(errors) > len(changes):
        raise errors[0]
    return best.settings
