"""Heartbeats, and the one ending that all ranks agree on.

Rank 0 watches every rank, and the others watch rank 0. One thread talks to the store, and may hang
with it. Another measures each rank's silence, and never blocks.

The loss of a rank that only samples becomes the ending once the trainers have saved. Until then
heartbeats go on, so that the loss of a trainer is noticed too, and every other rank stays: a
launcher that saw one exit would kill the rest.
"""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from samestep._ranks.world import World

_BEAT_S = 0.1
_SUSPECT_S = 3  # Once a connection has broken, the rank that then stays silent is the cause.
_FRESH_BEATS = 3  # More than a rank that has just died can have left unread in the store.
_LATE_START_S = 60  # However short the timeout, importing torch may take so long.
_LINGER_S = 20  # How long a refusal waits for ranks that are still starting.


class Ending(NamedTuple):
    kind: Literal["done", "signal", "refused", "failed", "lost"]
    detail: Any  # The run, the signal's number, or a message.


class Watchdog:
    def __init__(
        self,
        world: World,
        timeout_s: float,
        *,
        connect: Callable[[], Any],
        inspect: Callable[[], dict[int, str]],
        on_lost_sampler: Callable[[], None],
        on_end: Callable[[Ending, threading.Event], None],
    ) -> None:
        """`inspect` may know of lost ranks sooner. The other two are called on another thread,
        `on_end` with an event that is set when this object is closed."""
        self.ending: Ending | None = None
        self.lost_sampler: Ending | None = None
        self.trainers = world.size  # The ranks from this number on only sample.
        self.awaits_save = world.rank > 0  # If false, a lost sampler ends the run at once.
        self.silent: list[int] = []  # The ranks that this one has given up on.
        self.connected = threading.Event()
        self.grace_s = min(0.1 * timeout_s, 2)  # For each stage of leaving.
        self._world = world
        self._patience_s = 0.7 * timeout_s  # The rest is for everyone to hear of it, and leave.
        self._start_s = max(timeout_s, _LATE_START_S)
        self._connect, self._inspect = connect, inspect
        self._on_lost_sampler, self._on_end = on_lost_sampler, on_end
        watched = range(1, world.size) if world.rank == 0 else [0]
        self._beats = dict.fromkeys(watched, 0)
        self._silence_s = dict.fromkeys(watched, 0.0)
        self._suspicion: str | None = None
        self._is_checking_all = False
        self._proposal: Ending | None = None
        self._ended, self._all_told, self._closed = (threading.Event() for _ in range(3))
        self.threads = [
            threading.Thread(target=job, daemon=True)
            for job in (self._send_heartbeats, self._watch)
        ]

    def start(self) -> None:
        """Separate from __init__, because `on_end` may be called at once, and use this object."""
        for thread in self.threads:
            thread.start()

    def end(self, ending: Ending) -> Ending:
        """Proposes an ending, and returns the one that holds: the first of any rank's."""
        self._proposal = self._proposal or ending
        if not self._ended.wait(self.grace_s):
            self._settle(self._proposal)
        return self.wait()

    def lose_sampler(self, ending: Ending) -> None:
        self.lost_sampler = self.lost_sampler or ending

    def check_all_alive(self) -> None:
        """Returns once every rank has shown that it lives, or one is known to be lost."""
        wanted = {rank: count + _FRESH_BEATS for rank, count in self._beats.items()}
        self._is_checking_all = True
        while any(self._beats[rank] < count for rank, count in wanted.items()):
            if self.lost_sampler or self._ended.wait(_BEAT_S / 2):
                break
        self._is_checking_all = False

    def suspect(self, symptom: str) -> None:
        self._suspicion = self._suspicion or symptom

    def wait(self) -> Ending:
        self._ended.wait()
        assert self.ending
        return self.ending

    def wait_until_all_told(self) -> None:
        """Every rank must read the ending before the store ends with this process or launcher."""
        if self._world.launcher:
            is_lost = self.wait().kind == "lost"
            self._all_told.wait(self.grace_s if is_lost else _LINGER_S)

    def close(self) -> None:
        self._closed.set()

    def _settle(self, ending: Ending) -> None:
        self.ending = self.ending or ending
        self._ended.set()

    def _send_heartbeats(self) -> None:
        with suppress(RuntimeError):  # All of torch's errors are.
            # A rank that rank 0 started has nothing to wait for: the store was there before it.
            while (store := self._connect()) is None and self._world.launcher:
                if self._closed.wait(_BEAT_S):
                    return
            if store is not None:
                self.connected.set()
                self._exchange_until_end(store)
        server = "torchrun on rank 0's host" if self._world.store_is_launchers else "Rank 0"
        self._settle(self._proposal or Ending("lost", f"{server} has gone"))
        self._all_told.set()

    def _exchange_until_end(self, store: Any) -> None:
        for rank in self._beats:
            store.add(f"beat/{rank}", 0)
        while not self._exchange(store):
            if self._closed.wait(_BEAT_S):
                return
        told = store.add("told", 1)
        while told < self._world.size and not self._closed.wait(_BEAT_S / 2):
            told = store.add("told", 0)

    def _exchange(self, store: Any) -> bool:
        """Whether the run has ended."""
        store.add(f"beat/{self._world.rank}", 1)
        if self._proposal:
            store.compare_set("ending", "", json.dumps(self._proposal))
        if store.check(["ending"]):
            self._settle(Ending(*json.loads(store.get("ending"))))
            return True
        if self.lost_sampler:
            store.compare_set("lost sampler", "", json.dumps(self.lost_sampler))
        elif store.check(["lost sampler"]):
            self.lose_sampler(Ending(*json.loads(store.get("lost sampler"))))
        if self._suspicion:
            store.set("suspicion", self._suspicion)
        elif store.check(["suspicion"]):
            self._suspicion = store.get("suspicion").decode(errors="replace")
        beats = store.multi_get([f"beat/{rank}" for rank in self._beats])
        for rank, count in zip(self._beats, map(int, beats), strict=True):
            if count != self._beats[rank]:
                self._beats[rank], self._silence_s[rank] = count, 0
        return False

    def _watch(self) -> None:
        suspected_s, before, has_told = 0.0, time.monotonic(), False
        while not self._ended.wait(_BEAT_S) and not self._closed.is_set():
            # If this process was suspended itself, the others are not to blame for that time.
            passed_s, before = min(time.monotonic() - before, 1), time.monotonic()
            # A lost sampler accounts for the connections that broke.
            is_suspicious = (self._suspicion or self._is_checking_all) and not self.lost_sampler
            suspected_s = suspected_s + passed_s if is_suspicious else 0
            for rank in self._silence_s:
                self._silence_s[rank] += passed_s
            self._note_losses(suspected_s)
            if self.lost_sampler and not self.awaits_save:
                self.end(self.lost_sampler)
            elif self.lost_sampler and not has_told:
                has_told = True
                self._on_lost_sampler()
        if self.ending:
            self._on_end(self.ending, self._closed)

    def _note_losses(self, suspected_s: float) -> None:
        patience_s = min(self._patience_s, _SUSPECT_S) if suspected_s else self._patience_s
        lost = self._find_silent(patience_s, is_suspected=suspected_s > 0) | self._inspect()
        if lost and min(lost) < self.trainers:
            self.end(Ending("lost", lost[min(lost)]))
        elif lost:
            self.lose_sampler(Ending("lost", lost[min(lost)]))
        elif self._world.rank == 0 and self._suspicion and suspected_s > 2 * patience_s:
            # Treated as a lost sampler, so that the trainers save if they can. A trainer whose own
            # connection broke does not wait for that save.
            cause = f"The connection between two ranks broke ({self._suspicion})"
            self.lose_sampler(Ending("lost", cause))

    def _find_silent(self, patience_s: float, *, is_suspected: bool) -> dict[int, str]:
        absent = [
            rank
            for rank, seconds in self._silence_s.items()
            if seconds > (patience_s if self._beats[rank] else self._start_s)
        ]
        if not absent:
            return {}
        self.silent = sorted({*self.silent, *absent})
        if self.lost_sampler:  # The silence of that sampler is already known.
            absent = [rank for rank in absent if rank < self.trainers] or absent
        names = ("Rank " if len(absent) == 1 else "Ranks ") + ", ".join(map(str, absent))
        if self._beats[absent[0]]:
            limit = "" if is_suspected else " (see cluster.timeout_s)"
            cause = f"gave no sign of life for {self._silence_s[absent[0]]:.0f} s{limit}"
        else:
            place = f"{self._world.host}:{self._world.port}"
            cause = f"did not join the run at {place} within {self._start_s:.0f} s"
        return dict.fromkeys(absent, f"{names} {cause}")
