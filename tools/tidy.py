"""Runs clang-tidy on every C++ file of a build folder, and remembers those that passed.

A folder's files that are compiled in batches are checked in one, since most of the time goes on
ATen's headers. A verdict is keyed by the files, the project headers that they reach, their flags,
and the versions of the tools and of torch. Paths are taken from the checkout's root, so clones
share their verdicts.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samestep-tidy"
SETTINGS = ROOT / ".clang-tidy"
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
PACKAGES = ("clang-tidy", "torch", "pybind11", "nlohmann-json")
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


Batch = tuple[Path, ...]


def read_flags(build: Path) -> dict[Batch, list[str]]:
    """A kernel is listed once for each instruction set. The last, widest one is checked."""
    groups: defaultdict[tuple[Path, str], list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiled = Path(entry["file"]).resolve()
        if sources := sources_of(compiled, build):
            group = sources[0].parent if compiled.is_relative_to(build) else compiled
            groups[group, clang_flags(entry["command"])] += sources
    return {tuple(sorted(set(files))): shlex.split(line) for (_, line), files in groups.items()}


def clang_flags(command: str) -> str:
    """GCC's precompiled headers and warnings mean nothing to Clang."""
    words = shlex.split(command)
    return re.sub(r" -include \S+| -W\S+| -fopenmp", "", shlex.join(words[1 : words.index("-o")]))


def sources_of(compiled: Path, build: Path) -> Batch:
    """The build's own files are batches, which include their sources, or precompiled headers."""
    if not compiled.is_relative_to(build):
        return (compiled,)
    names = INCLUDE.findall(compiled.read_text()) if compiled.parent.name == "Unity" else []
    return tuple(Path(name).resolve() for name in names)


def reach(path: Path, found: set[Path]) -> set[Path]:
    found.add(path)
    for name in INCLUDE.findall(path.read_text()):
        for header in (path.parent / name, ROOT / "src" / name, ROOT / "tests/cuda" / name):
            if header.is_file() and header not in found:
                reach(header, found)
    return found


def verdict_file(batch: Batch, flags: list[str]) -> Path:
    files = [*sorted({path for source in batch for path in reach(source, set())}), SETTINGS]
    parts = [
        *map(str, batch),
        *flags,
        *map(version, PACKAGES),
        *(file.read_text() for file in files),
    ]
    return CACHE / hashlib.sha256("\0".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def passes(batch: Batch, flags: list[str]) -> bool:
    verdict = verdict_file(batch, flags)
    if verdict.exists():
        return True
    others = [word for source in batch[:-1] for word in ("-include", str(source))]
    command = [str(CLANG_TIDY), "--quiet", str(batch[-1]), "--", *flags, *others]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        verdict.touch()
    else:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main(build: Path) -> int:
    CACHE.mkdir(parents=True, exist_ok=True)
    flags = read_flags(build.resolve())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(passes, flags, flags.values())).count(False)
    print(f"clang-tidy: {sum(map(len, flags))} files, {failures} batches with findings")
    return 1 if failures or not flags else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
