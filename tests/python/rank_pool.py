"""Four processes that train again and again, as ranks that a launcher started.

Starting a rank takes seconds and a tiny run a fraction of one, so tests of layouts share these.
"""

import json
import os
import random
import select
import socket
import subprocess
import sys
from contextlib import suppress

import samestep
from samestep._core.garbage import collect_less_often
from samestep._ranks.sockets import LOOPBACK
from samestep._run.reporter import Reporter

SIZE = 4


# Below the ephemeral ones, any of which a connection may take before its server has started.
_ports = iter(random.SystemRandom().sample(range(10_000, 20_000), 10_000))


def free_port():
    for port in _ports:
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise OSError("no port is free")


def with_logprobs(describe):
    """Has rollouts.jsonl hold the sampler's logprobs too."""
    return lambda self, sample: describe(self, sample) | {"logprobs": sample.logprobs}


class RankPool:
    def __init__(self, script=__file__, size=SIZE):
        self._script, self._size = script, size
        self._processes = []

    def train(self, work, ranks, *overrides, env=None):
        """Gives each rank's metrics, or its error. `env` has more variables, by rank."""
        if not self._processes:
            self._start()
        overrides = [f"cluster.gpus_per_node={ranks}", *overrides]
        for rank, process in enumerate(self._processes[:ranks]):
            variables = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": self._ports[ranks]}
            job = [str(work.recipe), overrides, variables | (env or {}).get(rank, {})]
            print(json.dumps(job), file=process.stdin, flush=True)
        try:
            return [self._answer(process) for process in self._processes[:ranks]]
        except BaseException:
            self.stop()
            raise

    def stop(self):
        while self._processes:
            with self._processes.pop() as process:
                process.kill()

    def _start(self):
        self._ports = {ranks: free_port() for ranks in range(1, self._size + 1)}
        self._processes = [
            subprocess.Popen(
                [sys.executable, self._script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for _ in range(self._size)
        ]

    @staticmethod
    def _answer(process):
        assert select.select([process.stdout], [], [], 120)[0], "a rank hangs"
        line = process.stdout.readline()
        assert line, "a rank has ended"
        return json.loads(line)


def serve():
    from unittest import mock

    from samestep._ranks import ranks

    collect_less_often()
    Reporter._describe_sample = with_logprobs(Reporter._describe_sample)
    runs = {}  # A launcher would have every process take part in every run.
    for line in sys.stdin:
        recipe, overrides, variables = json.loads(line)
        variables = {name: str(value) for name, value in variables.items()}
        ranks._launched_runs = runs.setdefault(variables["WORLD_SIZE"], iter(range(10**6)))
        with mock.patch.dict(os.environ, variables, MASTER_ADDR=LOOPBACK):
            try:
                if "EVALUATE" in variables:
                    answer = samestep.evaluate(recipe, overrides)
                else:
                    answer = samestep.train(recipe, overrides).metrics
            except (samestep.InputError, samestep.RunError, MemoryError) as error:
                answer = f"{type(error).__name__}: {error}"
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
