"""Tokenises batches of rows, in child processes if there are many."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any, TypeVar

from samestep._core.cores import count_cores
from samestep._core.terminal import print_notice
from samestep._errors import InputError, RunError
from samestep._processes import Channel, Child, ChildExited
from samestep._text import Text
from samestep._text.batches import batched

_BATCH_ROWS, _BATCH_CHARS = 256, 1 << 20
_BATCHES_ALONE = 32  # Children take about this long to start.
_MOST_CHILDREN = 16

_Row = TypeVar("_Row")
_Result = TypeVar("_Result")


def map_batches(
    work: Callable[[list[_Row], Text], _Result], rows: Iterable[_Row], text: Text
) -> Iterator[_Result]:
    """In order. `work`, the rows and the results must all pickle."""
    batches = filter(None, batched(rows, lambda row: len(repr(row)), _BATCH_ROWS, _BATCH_CHARS))
    for batch in islice(batches, _BATCHES_ALONE):
        yield work(batch, text)
    if first := next(batches, None):
        print_notice("Tokenising the dataset.")
        yield from _in_children((work, text.arguments), chain([first], batches))


def _in_children(job: tuple[Any, ...], batches: Iterator[list[Any]]) -> Iterator[Any]:
    env = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
    busy: deque[Child] = deque()
    with ExitStack() as stack:
        idle = []
        for _ in range(min(count_cores(), _MOST_CHILDREN)):
            idle.append(Child(f"{__name__}:serve", has_channel=True, env=env))
            stack.callback(idle[-1].stop)
        for child in idle:
            _send(child, job)
        for batch in batches:
            done = [] if idle else [_receive(busy[0])]
            busy.append(idle.pop() if idle else busy.popleft())
            _send(busy[-1], batch)
            yield from done
        yield from map(_receive, busy)


def _send(child: Child, message: Any) -> None:
    with suppress(OSError):  # If it has gone, receiving says how.
        child.channel.send(message)


def _receive(child: Child) -> Any:
    try:
        result = child.receive()
    except ChildExited as exited:
        raise RunError(f"A process that tokenises ended with status {exited.status}.") from None
    if isinstance(result, Exception):
        raise result
    return result


def serve(parent: Channel) -> None:
    """Runs in a child."""
    work, arguments = parent.recv()
    text = Text(*arguments)
    while True:
        batch = parent.recv()
        try:
            parent.send(work(batch, text))
        except (InputError, RunError) as error:
            parent.send(error)
