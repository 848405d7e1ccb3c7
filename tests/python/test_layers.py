"""The source's own rules: who may include whom, and what the vector kernels may leak."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BOTTOM_UP = [
    "core",
    "kernels",
    "ops",
    "parallel",
    "moe",
    "model",
    "objectives",
    "rollout",
    "train",
    "config",
    "checkpoint",
    "workers",
    "run",
    "commands",
]
SOURCES = [p for p in (ROOT / "src").rglob("*") if p.suffix in (".h", ".cpp", ".cuh", ".cu")]


def includes(path):
    return re.findall(r'^#include [<"](.+)[>"]', path.read_text(), re.MULTILINE)


def reachable(path):
    names = set(includes(path))
    return names.union(
        *(reachable(ROOT / "src" / n) for n in names if (ROOT / "src" / n).is_file())
    )


def test_a_folder_includes_only_folders_below_it():
    assert {path.name for path in (ROOT / "src").iterdir()} == set(BOTTOM_UP)
    for path in SOURCES:
        above = BOTTOM_UP[BOTTOM_UP.index(path.relative_to(ROOT / "src").parts[0]) + 1 :]
        assert not [name for name in includes(path) if name.split("/")[0] in above], path


def test_the_engine_has_no_python_and_no_catch_all_torch_header():
    for path in SOURCES:
        banned = re.compile(r"torch/torch\.h|ATen/ATen\.h|pybind11|Python\.h")
        assert not list(filter(banned.search, includes(path))), path


def test_kernels_mathematics_and_scheduler_see_no_tensor():
    free = [
        path for path in SOURCES if {"kernels", "objectives"} & set(path.relative_to(ROOT).parts)
    ]
    for path in [*free, ROOT / "src/rollout/scheduler.cpp"]:
        assert "ATen/core/Tensor.h" not in reachable(path), path


def test_no_vector_code_is_shared_with_the_baseline():
    """The linker merges inline functions by name, and could give an AVX copy to an older CPU."""
    objects = list((ROOT / "build").glob("CMakeFiles/kernels_avx*/src/**/*.o"))
    if not objects:
        pytest.skip("no AVX objects in build/")
    for path in objects:
        isa = re.search(r"kernels_(avx\d+)", str(path))[1]
        symbols = [
            line.split() for line in subprocess.check_output(["nm", path], text=True).splitlines()
        ]
        assert not [
            s for s in symbols if s[-1].startswith("_GLOBAL__sub") and uses_avx(path, s[-1])
        ]
        shared = [s[-1] for s in symbols if s[-2] == "W" and isa not in s[-1].lower()]
        assert [name for name in shared if uses_avx(path, name)] == [], path


def uses_avx(path, symbol):
    listing = subprocess.check_output(["objdump", f"--disassemble={symbol}", path], text=True)
    return re.search(r"\tv[a-z]", listing) is not None
