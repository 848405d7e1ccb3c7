"""Which device a job gets, and how ranks on CUDA are joined. torch's view of the cards is faked."""

import os
import re
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import samestep
from samestep import InputError
from samestep._native import engine
from samestep._ranks import nccl
from samestep._ranks.devices import choose_device, device_like
from samestep._ranks.network import _FOREVER, Network, serve_store
from samestep._ranks.sockets import LOOPBACK
from samestep._ranks.world import World

THIRD_OF_FOUR = World(2, 4, 4, LOOPBACK, 0)


@pytest.fixture
def machine(monkeypatch):
    def machine(cards, built=True, capability=(9, 0)):
        monkeypatch.delenv("SAMESTEP_KERNELS", raising=False)
        monkeypatch.setattr(engine, "has_cuda_kernels", lambda: built)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")

    return machine


def choose(wanted, precision="bfloat16", world=THIRD_OF_FOUR):
    return choose_device(wanted, "cluster.device", precision, world)


@pytest.mark.parametrize(
    ("facts", "precision", "cause"),
    [
        ({"cards": 4}, "float32", "bfloat16 only"),
        ({"cards": 4, "built": False}, "bfloat16", "built without CUDA.*SAMESTEP_CUDA=1"),
        ({"cards": 0}, "bfloat16", "sees no GPU"),
        ({"cards": 3}, "bfloat16", "4 ranks need a GPU each, and torch sees 3"),
        ({"cards": 4, "capability": (7, 5)}, "bfloat16", "Tesla T4 is too old"),
    ],
)
def test_what_refuses_cuda_leaves_auto_on_the_cpu(machine, capsys, facts, precision, cause):
    machine(**facts)
    assert choose("cpu", precision) == "cpu" and not capsys.readouterr().err
    assert choose("auto", precision) == "cpu"
    said = capsys.readouterr().err
    assert re.search(f"Running on the CPU.*{cause}", said) if facts["cards"] else not said
    with pytest.raises(InputError, match=f"{cause}.*or set cluster.device to cpu"):
        choose("cuda", precision)


def test_each_rank_of_a_host_takes_a_card(machine, monkeypatch):
    machine(cards=4)
    assert [choose(wanted) for wanted in ("auto", "cuda", "cpu")] == ["cuda:2", "cuda:2", "cpu"]
    assert choose("auto", world=None) == "cuda:0"
    assert device_like("cpu", "bfloat16", THIRD_OF_FOUR) == "cpu"
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert device_like("cuda:0", "bfloat16", World(5, 8, 4, "first", 1, "torchrun")) == "cuda:3"
    machine(cards=1)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    assert choose("cuda", world=World(5, 8, 4, "first", 1, "srun")) == "cuda:0"


PER_TASK = {"SLURM_GPUS_PER_TASK": "1"}


@pytest.mark.parametrize(
    ("variables", "visible", "cards"),
    [
        (PER_TASK, 4, [0, 1, 2, 3]),  # With --gpu-bind=none.
        (PER_TASK, 1, [0, 0, 0, 0]),
        (PER_TASK, 2, [0, 1, 0, 1]),  # With --gpu-bind=closest.
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:h100=1"}, 1, [0, 0, 0, 0]),
        ({"SLURM_TRES_PER_TASK": "gres:gpu:2"}, 8, [0, 2, 4, 6]),
        ({"SLURM_GPUS_PER_TASK": "h100:2"}, 2, [0, 0, 0, 0]),
        ({"SLURM_GPUS_ON_NODE": "4"}, 1, [0, 0, 0, 0]),  # With --gpu-bind=single:1.
        ({"SLURM_GPU_BIND": "verbose,map_gpu:0,1,2,3"}, 1, [0, 0, 0, 0]),
        ({"SLURM_GPUS_ON_NODE": "4", "SLURM_STEP_GPUS": "4,5,6,7"}, 4, [0, 1, 2, 3]),  # A cgroup.
        ({"SLURM_GPUS_ON_NODE": "4", "SLURM_STEP_GPUS": "2,3,6,7"}, 8, [2, 3, 6, 7]),  # None.
    ],
)
def test_each_of_sruns_tasks_takes_its_card(machine, monkeypatch, variables, visible, cards):
    machine(cards=visible)
    for place, card in enumerate(cards):
        monkeypatch.setattr(os, "environ", variables | {"SLURM_LOCALID": str(place)})
        assert choose("cuda", world=World(4 + place, 8, 4, "first", 1, "srun")) == f"cuda:{card}"


def test_slurm_shares_no_card_however_the_ranks_were_started(machine, monkeypatch):
    third = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "2"}
    machine(cards=4)
    monkeypatch.setattr(os, "environ", PER_TASK | third)
    assert choose("cuda", world=None) == "cuda:2"  # Each task is a run of its own.
    monkeypatch.setattr(os, "environ", PER_TASK | {"SLURM_LOCALID": "0"})
    assert choose("cuda", world=World(3, 4, 4, LOOPBACK, 0)) == "cuda:3"  # In a batch script.
    machine(cards=1)
    monkeypatch.setattr(os, "environ", PER_TASK | third | {"LOCAL_RANK": "2"})
    assert choose("cuda", world=World(2, 4, 4, "first", 1, "torchrun")) == "cuda:0"
    monkeypatch.setattr(os, "environ", third | {"SLURM_GPUS_ON_NODE": "2"})
    with pytest.raises(InputError, match="4 ranks need a GPU each"):
        choose("cuda", world=World(2, 4, 4, "first", 1, "srun"))


@pytest.fixture
def card_that_torch_misses(machine, monkeypatch, tmp_path):
    machine(cards=0)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


@pytest.mark.usefixtures("card_that_torch_misses")
def test_auto_says_why_torch_cannot_use_a_card(monkeypatch, capsys, work):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    old_driver = RuntimeError("The NVIDIA driver on your system is too old. Please update it.")
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=old_driver))
    samestep.Model(work.model)
    assert "driver on your system is too old" in capsys.readouterr().err
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(InputError, match=r"missing\.jsonl"):  # It comes before the data.
        work.train("data.train.data_path=missing.jsonl")
    assert re.search("torch .* was built without CUDA", capsys.readouterr().err)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose("auto") == "cpu" and not capsys.readouterr().err


def test_cuda_without_a_gpu_is_refused_before_any_work(work, local):
    job = local(1, "cluster.device=cuda")
    assert job.wait() == 2
    assert "cluster.device is cuda, but" in job.said
    assert not (work.folder / "logs").exists()
    with pytest.raises(InputError, match="device is cuda, but"):
        samestep.Model(work.model, device="cuda")


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="this torch has no NCCL")
def test_a_cut_aborts_all_nccl_backends_at_once(monkeypatch):
    both = threading.Barrier(3, timeout=30)
    monkeypatch.setattr(nccl, "_PATIENCE_S", 0)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    stand_in = mock.Mock(Options=nccl._c10d.ProcessGroupNCCL.Options)
    stand_in.return_value = SimpleNamespace(abort=both.wait)
    monkeypatch.setattr(nccl._c10d, "ProcessGroupNCCL", stand_in)
    network, group = Network(THIRD_OF_FOUR, "run", 1), mock.Mock()
    backends = network._among_trainers.nccl
    for name in ("first", "second"):
        backends.add_to(group, name, serve_store(LOOPBACK), [1, 2], _FOREVER, "cuda:0")
    assert stand_in.call_args.args[3].global_ranks_in_group == [1, 2]
    assert group._register_backend.call_args.args[0].type == "cuda"
    network.abort_sampler_groups()
    assert both.n_waiting == 0
    network.abort_groups()
    both.wait()


# Without a driver the backend's destructor ends its process, so it gets one that skips destructors.
JOIN_ON_CARD_1 = """
import os, torch
from samestep._ranks.nccl import NcclBackends, _c10d
from samestep._ranks.network import _FOREVER
store = _c10d.HashStore()
group = _c10d.ProcessGroup(store, 0, 2)
NcclBackends().add_to(group, "pair", store, [4, 5], _FOREVER, "cuda:1")
print(group._get_backend(torch.device("cuda")).bound_device_id, store.num_keys(), flush=True)
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(nccl._c10d, "ProcessGroupNCCL2"), reason="it guesses no card")
def test_torchs_nccl_backend_takes_the_ranks_card_and_does_not_yet_connect():
    done = subprocess.run([sys.executable, "-c", JOIN_ON_CARD_1], capture_output=True, text=True)
    assert done.stdout.split() == ["cuda:1", "0"], done.stderr
