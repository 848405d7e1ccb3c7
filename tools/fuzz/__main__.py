"""Fuzzes each parser for a while, and fails on a finding or if too few of its lines are reached."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from fuzz.targets import TARGETS, Target

ROOT = Path(__file__).resolve().parents[2]
_LEAST_COVERAGE = 0.85
_PYTHON_SIDE = [sys.executable, "-m", "fuzz.python_side"]
_CLANG = [
    *("clang++", "-std=c++20", "-O1", "-gline-tables-only", "-D_GLIBCXX_ASSERTIONS"),
    *("-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"),
    *("-fprofile-instr-generate", "-fcoverage-mapping"),
]


class Fuzzer:
    """Its corpus, log and findings stay in build/fuzz/<name>, where the next run finds them."""

    def __init__(self, name: str, target: Target, scratch: Path) -> None:
        self._name, self._target, self._scratch = name, target, scratch
        self._parsers = [str(ROOT / parser) for parser in target.parsers]
        self.folder = ROOT / "build/fuzz" / name
        self._corpus, self._program = self.folder / "corpus", self.folder / "fuzzer"
        self._corpus.mkdir(parents=True, exist_ok=True)

    def build(self) -> None:
        """As one translation unit, so that the JSON library is compiled once."""
        sources = [*self._target.parsers, *self._target.other_sources]
        folders = ROOT / "src", ROOT / "build/generated", files("nlohmann_json") / "include"
        command = [*_CLANG, *(f"-I{folder}" for folder in folders), f"-o{self._program}"]
        command += [word for source in sources for word in ("-include", str(ROOT / source))]
        subprocess.run([*command, ROOT / f"tools/fuzz/native/{self._name}.cpp"], check=True)

    def run(self, seconds: int) -> int | None:
        """The number of inputs tried, or None after a finding or if no coverage guided it."""
        for number, seed in enumerate(self._target.seeds):
            (self._corpus / f"seed-{number}").write_bytes(seed)
        words = (word.encode().hex(" ").split() for word in self._target.words.split())
        dictionary = self._scratch / "words"
        dictionary.write_text("".join('"\\x' + "\\x".join(word) + '"\n' for word in words))
        native = self._target.is_native
        command = [
            *([str(self._program)] if native else [*_PYTHON_SIDE, "fuzz", self._name]),
            *(f"-max_total_time={seconds}", "-timeout=10", "-max_len=4096", f"-dict={dictionary}"),
            *(f"-artifact_prefix={self.folder}/", str(self._corpus)),
        ]
        log = self.folder / "log"
        with log.open("wb") as file:
            done = subprocess.run(command, cwd=self._scratch, stdout=file, stderr=file, check=False)
        tried = re.search(rb"#(\d+)\s+DONE\s+cov: [1-9]", log.read_bytes())
        return int(tried[1]) if tried and done.returncode == 0 else None

    def coverage(self) -> tuple[int, int]:
        """The parsers' lines that were reached, and all of them."""
        if not self._target.is_native:
            said = self._output(*_PYTHON_SIDE, "measure", self._name, self._corpus, *self._parsers)
            reached, lines = map(int, said.split())
            return reached, lines
        profile = self.folder / "profile"
        self._output("llvm-profdata", "merge", "default.profraw", "-o", profile)
        options = "-summary-only", f"-instr-profile={profile}"
        report = self._output("llvm-cov", "export", self._program, *options, *self._parsers)
        totals = json.loads(report)["data"][0]["totals"]["lines"]
        return totals["covered"], totals["count"]

    def _output(self, *command: str | Path) -> bytes:
        return subprocess.check_output(command, cwd=self._scratch)


def _passes(name: str, seconds: int) -> bool:
    # Each input is a file, and memory is much quicker than a disk.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory) as scratch:
        fuzzer = Fuzzer(name, TARGETS[name], Path(scratch))
        if TARGETS[name].is_native:
            fuzzer.build()
        tried = fuzzer.run(seconds)
        if tried is None:
            print(
                f"FAIL  {name}: see the log, and any failing input, in {fuzzer.folder}", flush=True
            )
            return False
        reached, lines = fuzzer.coverage()
    passed = reached >= _LEAST_COVERAGE * lines > 0
    word = "PASS" if passed else "FAIL"
    print(f"{word}  {name}: {tried:,} inputs reached {reached} of {lines} lines", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=120, help="for each (default: 120)")
    arguments = parser.parse_args()
    names = arguments.names or [*TARGETS]
    if unknown := [name for name in names if name not in TARGETS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(TARGETS)}")
    tools = "clang++", "llvm-profdata", "llvm-cov"
    if any(TARGETS[name].is_native for name in names) and not all(map(shutil.which, tools)):
        parser.error(f"it needs {', '.join(tools)}. On Debian: apt install clang llvm")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # From any folder.
    verdicts = [_passes(name, arguments.seconds) for name in names]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
