"""Makes the package require the minor version of torch that it is built against."""

from importlib.metadata import version
from typing import Any


def dynamic_metadata(_settings: Any, _project: Any) -> dict[str, list[str]]:
    major, minor, *_ = version("torch").split(".")
    return {"dependencies": [f"torch=={major}.{minor}.*"]}


def dynamic_wheel(_settings: Any) -> dict[str, bool]:
    return {"dependencies": True}
