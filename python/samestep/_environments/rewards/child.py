"""What runs inside a worker process: load the reward functions, then answer calls to them."""

import asyncio
import inspect
import signal
from collections.abc import Mapping
from functools import partial
from typing import Any

from samestep._core.descriptors import raise_open_file_limit
from samestep._core.terminal import escape_prints
from samestep._environments.rewards.calls import (
    Call,
    Signature,
    answer,
    answer_async,
    describe_error,
    read_signature,
)
from samestep._environments.rewards.files_read import record_files_read
from samestep._environments.rewards.loaders import Loader
from samestep._environments.threads import widen_executor
from samestep._processes import Channel, in_this_process

Functions = dict[int, tuple[Any, Signature]]  # By their places in the recipe's list.


def main(parent: Channel) -> None:
    """The entry point of every worker. The first message is the function that it is to run."""
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the user's subprocesses.
    escape_prints()
    parent.recv()(parent)


def serve_rewards(loaders: Mapping[int, Loader], parent: Channel) -> None:
    """Answers one call at a time."""
    if (functions := _load(loaders, parent)) is None:
        return
    with asyncio.Runner() as runner:  # One loop for all calls, since async clients bind to theirs.
        widen_executor(runner.get_loop())
        while True:
            call: Call = parent.recv()
            parent.send(answer(call, *functions[call.function], partial(awaited, runner=runner)))


def serve_concurrently(loaders: Mapping[int, Loader], parent: Channel) -> None:
    """Runs all calls at once, and answers each under the number that it came with. None ends it."""
    if (functions := _load(loaders, parent)) is None:
        return
    raise_open_file_limit()

    async def reply(number: int, call: Call) -> None:
        parent.send((number, await answer_async(call, *functions[call.function])))

    async def serve() -> None:
        widen_executor(asyncio.get_running_loop())
        running: set[asyncio.Task[None]] = set()  # The loop refers to its tasks only weakly.
        while request := await asyncio.to_thread(parent.recv):
            running.add(task := asyncio.create_task(reply(*request)))
            task.add_done_callback(running.discard)

    asyncio.run(serve())


def awaited(result: Any, runner: asyncio.Runner) -> Any:
    return runner.get_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def _load(loaders: Mapping[int, Loader], parent: Channel) -> Functions | None:
    """Tells the parent how it went."""
    functions = {}
    with record_files_read() as files_read:
        for number, loader in loaders.items():
            try:
                function = in_this_process(loader.load)
                functions[number] = function, read_signature(loader.name, function)
            except BaseException as error:
                parent.send(f"{loader.name} raised {describe_error(error)}")
                return None
    parent.send(({number: pair[1] for number, pair in functions.items()}, files_read))
    return functions
