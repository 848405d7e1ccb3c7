"""This process's part in a run of several ranks, from joining to leaving."""

import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch

from samestep._core.cores import count_cores
from samestep._core.terminal import printable
from samestep._errors import InputError, LostContact, RunError
from samestep._ranks.local import LocalRanks
from samestep._ranks.network import (
    Network,
    find_address,
    quiet_torch,
    serve_lasting_store,
    serve_store,
    store_host,
)
from samestep._ranks.watchdog import Ending, Watchdog
from samestep._ranks.world import World

_launched_runs = itertools.count()


class Ranks:
    """While it is entered, heartbeats flow. Leaving it tells the other ranks how the run ended."""

    def __init__(
        self,
        world: World,
        timeout_s: float,
        *,
        owns_process: bool,
        follower_entry: str = "",
        follower_message: object = None,
    ) -> None:
        """If Samestep owns the process, it is ended by force when it works on after the run has
        ended. Without a launcher, rank 0 starts `follower_entry` for each of the other ranks,
        and sends it `follower_message`."""
        self.rank, self.size, self.on_host = world.rank, world.size, world.on_host
        self.device = "cpu"  # Set before the engine makes its groups.
        self.job: Any = None  # What rank 0 gives the others, once its inputs are checked.
        self.result: Any = None  # What rank 0 tells them when the run is done.
        self.world = world
        self._timeout_s = timeout_s
        self._owns_process = owns_process
        self._follower_entry, self._follower_message = follower_entry, follower_message
        self._local_ranks = LocalRanks()
        self._server: Any = None
        self._saved_step: int | None = None  # Known once training has stopped.
        self._waiter: threading.Thread | None = None
        self._leaving = threading.Lock()  # The thread that reports the ending never releases it.

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(quiet_torch())
            stack.enter_context(_share_of_cores(self.world))
            is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            if is_free and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, self._on_sigterm)
                stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            stack.callback(self._stop_serving)
            if self.rank == 0:
                self._serve()
            run = next(_launched_runs) if self.world.launcher else 0
            prefix = f"samestep/{self.world.attempt}/{run}"
            self._network = Network(self.world, prefix, self._timeout_s)
            self._watchdog = Watchdog(
                self.world,
                self._timeout_s,
                connect=self._network.connect,
                inspect=self._local_ranks.find_lost,
                on_lost_sampler=self._network.abort_sampler_groups,
                on_end=self._abort,
            )
            self._watchdog.start()
            stack.callback(self._disconnect)
            self._cleanup = stack.pop_all()
        if self.world.mismatch:  # Only now, so that the other hosts hear of it.
            refusal = InputError(self.world.mismatch)
            self.__exit__(None, refusal, None)
            raise refusal
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leaving.acquire()
        lost_contact = _find_lost_contact(error)
        with self._cleanup:
            ending = self._agree_on_ending(error, lost_contact)
            self._watchdog.wait_until_all_told()
            # A busy rank takes one grace period to stop its work, and another to report.
            grace_s = 0 if ending.kind == "refused" else 2 * self._watchdog.grace_s
            self._local_ranks.stop(grace_s, self._watchdog.silent)
        has_lost_sampler = self.rank == 0 and ending == self._watchdog.lost_sampler
        if lost_contact or has_lost_sampler or (error and ending.kind == "lost"):
            self._raise(ending)

    def check(self, *, needs_samplers: bool = True) -> None:
        """Raises if the current work needs a rank that is lost, or the run has ended."""
        lost_sampler = self._watchdog.lost_sampler if needs_samplers else None
        if ending := self._watchdog.ending or lost_sampler:
            raise LostContact(ending.detail)

    def suspect(self, symptom: str) -> None:
        """A connection has broken, so a silent rank is now timed out sooner."""
        self._watchdog.suspect(symptom.partition("\n")[0])

    @contextmanager
    def outliving_samplers(self, saved_step: Callable[[], int | None]) -> Iterator[None]:
        """For rank 0, while it trains. Within this block, a lost sampler lets the trainers save."""
        self._watchdog.awaits_save = True
        try:
            yield
        except SystemExit:  # A launcher that has lost a rank sends SIGTERM to the rest.
            self._watchdog.check_all_alive()
            raise
        finally:
            self._saved_step = saved_step()
            self._watchdog.awaits_save = False

    def find_address(self) -> str:
        """Where the other ranks reach this one."""
        return find_address(self.world)

    def should_report(self) -> bool:
        """Ranks that rank 0 started share its terminal, so they report only a lost rank."""
        ending = self._watchdog.ending
        is_child = self.rank > 0 and self.world.launcher is None
        return not is_child or (ending is not None and ending.kind == "lost")

    def await_job(self) -> Any:
        while not self._watchdog.connected.wait(0.05):
            self.check()
        job = self._unless_ended(lambda: self._network.broadcast_job(self.job))
        self._watchdog.trainers = self._network.trainers
        return job

    def await_result(self) -> Any:
        ending = self._watchdog.wait()
        return ending.detail if ending.kind == "done" else self._raise(ending)

    def make_groups(self, partition: list[list[int]]) -> Any:
        """Called by the engine. Returns the name of this rank's process group."""
        if self._waiter is None:
            self.await_job()
        return self._unless_ended(lambda: self._network.make_group(partition, self.device))

    def _agree_on_ending(
        self, error: BaseException | None, lost_contact: LostContact | None
    ) -> Ending:
        watchdog = self._watchdog
        only_samples = self.rank >= watchdog.trainers
        watchdog.awaits_save = only_samples  # A trainer that has come here can save nothing more.
        if lost_contact:
            self.suspect(str(lost_contact))
        elif error and only_samples:
            watchdog.lose_sampler(self._describe(error))
        elif not watchdog.lost_sampler:
            return watchdog.end(self._describe(error))
        return watchdog.wait()

    def _serve(self) -> None:
        if self.world.launcher is None:
            self._server = serve_store(self.world.host)
            self.world = replace(self.world, port=self._server.port)
            self._local_ranks.start(
                self._follower_entry, self.world, self._timeout_s, self._follower_message
            )
        elif not self.world.store_is_launchers:
            serve_lasting_store(store_host(self.world), self.world.port)

    def _stop_serving(self) -> None:
        self._local_ranks.stop(0)
        self._server = None

    def _disconnect(self) -> None:
        self._watchdog.close()
        self._network.abort_groups()
        self._network.close()
        # A thread that comes back from torch while Python exits would abort the process.
        for thread in filter(None, (*self._watchdog.threads, self._waiter)):
            thread.join(self._watchdog.grace_s / 2)

    def _unless_ended(self, blocking: Callable[[], Any]) -> Any:
        """No signal interrupts a wait inside torch, so another thread does the waiting."""
        outcome: list[Any] = []

        def work() -> None:
            try:
                outcome.append(blocking())
            except RuntimeError as error:  # All of torch's errors are.
                outcome.append(LostContact(str(error)))
            except Exception as error:
                outcome.append(error.with_traceback(None))

        self._waiter = threading.Thread(target=work, daemon=True)
        self._waiter.start()
        while not outcome:
            self.check()
            self._waiter.join(0.05)
        if isinstance(outcome[0], Exception):
            raise outcome.pop()
        self.check()  # A group that was made after the others were aborted would hang.
        return outcome[0]

    def _on_sigterm(self, number: int, frame: object) -> None:
        """A launcher that loses a rank sends SIGTERM. It must not interrupt the error message."""
        if not self._leaving.locked():
            raise SystemExit(128 + number)

    def _describe(self, error: BaseException | None) -> Ending:
        if error is None:
            return Ending("done", self.result)
        if isinstance(error, KeyboardInterrupt):
            return Ending("signal", signal.SIGINT)
        if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
            return Ending("signal", error.code - 128)
        cause = "out of memory" if isinstance(error, MemoryError) else str(error) or repr(error)
        if not cause.startswith("On rank "):
            cause = f"On rank {self.rank}: {cause}"
        return Ending("refused" if isinstance(error, InputError) else "failed", cause)

    def _raise(self, ending: Ending) -> NoReturn:
        if ending == ("signal", signal.SIGINT):
            raise KeyboardInterrupt from None
        if ending.kind == "signal":
            raise SystemExit(128 + ending.detail)
        kind = InputError if ending.kind == "refused" else RunError
        raise kind(self._explain(ending)) from None

    def _explain(self, ending: Ending) -> str:
        if self._saved_step is not None:
            advice = f" Step {self._saved_step} is saved. Run again to resume from it."
        elif self.rank == 0 and ending.kind == "lost":
            advice = " Run again to resume from the last checkpoint."
        else:
            advice = ""
        if ending.kind == "lost":
            return f"{ending.detail}, so rank {self.rank} stops.{advice}"
        return f"{ending.detail.rstrip('.')}.{advice}" if advice else str(ending.detail)

    def _abort(self, ending: Ending, closed: threading.Event) -> None:
        """Frees the main thread, which may be waiting on a lost rank or have much work left."""
        if ending.kind == "done":
            return
        self._network.abort_groups()
        if ending.kind == "signal" or not self._owns_process:
            return
        if not closed.wait(self._watchdog.grace_s) and self._leaving.acquire(blocking=False):
            if self.should_report():
                report(self._explain(ending))
            self._local_ranks.stop(self._watchdog.grace_s, self._watchdog.silent)
            os._exit(2 if ending.kind == "refused" else 1)


def report(error: object) -> None:
    with suppress(OSError):  # In one write, as other ranks share the stream.
        sys.stderr.write(printable(f"samestep: error: {error}\n"))
        sys.stderr.flush()


def _find_lost_contact(error: BaseException | None) -> LostContact | None:
    while error is not None and not isinstance(error, LostContact):
        error = None if error.__suppress_context__ else error.__context__
    return error


@contextmanager
def _share_of_cores(world: World) -> Iterator[None]:
    before = torch.get_num_threads()
    wanted = os.environ.get("OMP_NUM_THREADS")
    # torchrun sets it to 1 unless the user has, and Slurm may have given the task cores of its own.
    is_chosen = wanted and (wanted, world.launcher) != ("1", "torchrun")
    if not is_chosen and not (world.launcher == "srun" and "SLURM_CPUS_PER_TASK" in os.environ):
        cores = count_cores() if wanted else min(before, count_cores())
        torch.set_num_threads(max(1, cores // world.on_host))
    try:
        yield
    finally:
        torch.set_num_threads(before)
