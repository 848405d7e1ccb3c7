import functools

import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives a family's generated folder. Tests that change one copy it first."""
    from tiny_models import write_model

    return functools.cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def new_workspace(tmp_path_factory, models):
    from workspace import Workspace

    return lambda model=None: Workspace(tmp_path_factory.mktemp("work"), model or models("llama"))


@pytest.fixture
def work(new_workspace):
    return new_workspace()
