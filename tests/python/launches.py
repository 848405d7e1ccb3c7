"""The real command in processes of its own, on this host or on two."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from forked_jobs import ForkedJob
from hosts import two_hosts

BIN = Path(sys.executable).parent
ENDLESS = "grpo.max_num_steps=10000"
TIMEOUT_S = 8
SHORT_TIMEOUT = f"cluster.timeout_s={TIMEOUT_S}"
LOOPBACK = "0100007F"


@pytest.fixture
def launch():
    """Starts a Python script, or with `kind=Job` any program, and kills what is left of it."""
    jobs = []

    def launch(command, work, kind=ForkedJob, **options):
        jobs.append(kind(command, work.folder, **options))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.kill()


@pytest.fixture
def local(launch, work):
    def start(ranks, *overrides):
        return launch(command(work, f"cluster.gpus_per_node={ranks}", *overrides), work)

    return start


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        try:
            made = stack.enter_context(two_hosts())
        except OSError as error:
            pytest.skip(str(error))
        yield made


@pytest.fixture
def torchrun(hosts, launch):
    """Starts ranks on two hosts. Each host has its own overrides, and words before its command."""

    def start(work, ranks, overrides, prefixes=((), ())):
        flags = "--nnodes=2", f"--nproc-per-node={ranks}", f"--master-addr={hosts[0].address}"
        cluster = "cluster.num_nodes=2", f"cluster.gpus_per_node={ranks}"
        return [
            launch(
                [
                    *(BIN / "torchrun", *flags, f"--node-rank={n}", "--no-python"),
                    *(*prefixes[n], *command(work, *cluster, *overrides[n])),
                ],
                work,
                inside=host.pid,
            )
            for n, host in enumerate(hosts)
        ]

    return start


def command(work, *overrides):
    return [BIN / "samestep", "train", work.recipe, *overrides]


def assert_ends(job, status):
    assert job.wait() == status, job.said
    assert_tidy(job)


def assert_tidy(job):
    job.until(lambda: not job.pids())
    assert not re.search(r"Traceback|frame #|\[[WE]\d|Warning|terminate called", job.said), job.said
