import functools
import json
import os

import pytest

from samestep._core.garbage import collect_less_often

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # These tests hold the CPU to its bits, on any machine.
# Tests run side by side, and a thread that spins would keep a core from the other.
os.environ["OMP_WAIT_POLICY"] = "passive"
# Some of NeMo RL's recipes switch W&B on, and whoever runs the tests may be logged in.
os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
collect_less_often()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives a family's generated folder. Tests that change one copy it first."""
    from tiny_models import write_model

    @functools.cache
    def folder_of(family, **changes):
        return write_model(tmp_path_factory.mktemp(family), family, **changes)

    return folder_of


@pytest.fixture(autouse=True)
def no_tuned_configs(tmp_path, monkeypatch):
    """Keeps tests away from those of whoever runs them."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    monkeypatch.delenv("VLLM_TUNED_CONFIG_FOLDER", raising=False)


@pytest.fixture(autouse=True)
def token_cache(tmp_path, monkeypatch):
    """Where this test's SFT and DPO data is cached."""
    from huggingface_hub import constants

    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from hub_mirror import serve

    with serve(monkeypatch, tmp_path / "hub_cache") as mirror:
        yield mirror


@pytest.fixture
def new_workspace(tmp_path_factory, models):
    from workspace import Workspace

    return lambda model=None: Workspace(tmp_path_factory.mktemp("work"), model or models("llama"))


@pytest.fixture(scope="session")
def pool():
    from rank_pool import RankPool

    pool = RankPool()
    yield pool
    pool.stop()


@pytest.fixture
def work(new_workspace):
    return new_workspace()


@pytest.fixture
def run_script(tmp_path):
    """Runs Python source in a process of its own, and gives the JSON that it prints last."""
    from forked_jobs import ForkedJob

    def run(source, *arguments):
        (script := tmp_path / "script.py").write_text(source)
        job = ForkedJob([script, *arguments], tmp_path)
        try:
            assert job.wait() == 0, job.said
        finally:
            job.kill()
        return json.loads(job.said.splitlines()[-1])

    return run
