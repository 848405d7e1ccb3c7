"""Follows the manual as a reader would, with tiny models in place of those that it names.

A page's fenced blocks are taken in order, in the folder that the tutorial leaves:

- A block that begins with a comment such as `# recipe.yaml` is saved under that name, and a later
  block must use it. A `jsonl` block takes the name that the sentence before it gives.
- Any other `python` block is run. One that is marked `check-only` is only compiled.
- The commands of an `sh` block are run. Those that install or submit something are only checked,
  as are all in a block marked `sh check-only`, which is for what needs a GPU, Gym or much time.
- A `text` block must match what the page has printed, but for numbers and `...`.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import command_reference
import pytest
import python_reference
from huggingface_hub import constants
from processes import Job
from published_shapes import QWEN3_30B
from tiny_tokenizer import write_tokenizer

from samestep import _recipe
from samestep._commands.flags import recipe_and_overrides
from samestep._commands.main import main

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTES = [
    path
    for folder in ("bench", "examples", "python", "recipes", "src", "tools")
    for path in sorted((ROOT / folder).rglob("README.md"))
]
SAMESTEP = Path(sys.executable).with_name("samestep")
FENCE = re.compile(r"^```(\w*) ?(.*?)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    mark: str
    text: str
    file: str | None


def blocks_of(page):
    # The manual's runs take 24 steps and hold out 100 rows.
    text = re.sub(r"(?<![\d.])24(?!\d)", "2", page.read_text()).replace("size: 100", "size: 4")
    for found in FENCE.finditer(text):
        language, mark, body = found.groups()
        if language == "jsonl":
            file = re.findall(r"`(\w+\.jsonl)`", text[: found.start()])[-1]
        else:
            file = (named := re.match(r"(?:#!.*\n)?# (\w+\.\w+)\n", body)) and named[1]
        yield Block(language, mark, body, file)


def commands_of(script):
    """Each line, with its words."""
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    lines = script.replace("\\\n", " ").splitlines()
    return [(line, words) for line in lines if (words := shlex.split(line, comments=True))]


def check_samestep(words):
    """Parses the flags and resolves any recipe, which it returns."""
    flags = command_reference.command_parser(words[0]).parse_intermixed_args(words[1:])
    return _recipe.load(*recipe_and_overrides(flags)) if "words" in flags else None


def check_make(words):
    makefile = (ROOT / "Makefile").read_text()
    for word in words:
        variable, is_variable, _ = word.partition("=")
        wanted = rf"\$\({variable}[:)]" if is_variable else rf"^{word}:"
        assert re.search(wanted, makefile, re.MULTILINE), f"The Makefile has no {word}."


def check_pip(words):
    declared = str(tomllib.loads((ROOT / "pyproject.toml").read_text()))
    known = {".", "--no-build-isolation", "cmake", "ninja", *re.findall(r"'([\w-]+)", declared)}
    assert set(words) <= known


def count_ranks(recipe):
    return recipe.cluster["num_nodes"] * recipe.cluster["gpus_per_node"]


def check_command(words):
    match words:
        case ["samestep", *rest] | ["srun", "samestep", *rest]:
            check_samestep(rest)
        case ["torchrun", *rest]:
            from torch.distributed.run import parse_args

            flags = parse_args(rest)
            assert flags.module and flags.training_script == "samestep"
            ranks = count_ranks(check_samestep(flags.training_script_args))
            assert ranks == int(flags.nnodes) * int(flags.nproc_per_node)
        case ["sbatch", script]:
            launches = [w for _, w in commands_of(Path(script).read_text()) if w[0] == "srun"]
            check_command(*launches)
        case ["make", *rest]:
            check_make(rest)
        case ["pip", "install", *rest]:
            check_pip(rest)
        case ["source", ".venv/bin/activate"]:
            pass
        case _:
            pytest.fail(f"This test can neither run nor check: {shlex.join(words)}")


class Reader:
    """Follows one page in the working folder."""

    def __init__(self, launch=None, capfd=None):
        self.launch, self.capfd = launch, capfd
        self.printed = ""
        self.url = None
        self.variables = {"__name__": "__main__"}

    def follow(self, block):
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "python" and block.mark == "check-only":
            compile(block.text, "the manual", "exec")
        elif block.language == "python":
            exec(self.with_own_server(block.text), self.variables)
        elif block.language == "sh":
            for line, words in commands_of(block.text):
                check_command(words) if block.mark == "check-only" else self.run(line, words)
        elif block.language == "text":
            self.expect(block.text)
        elif block.language != "mermaid":
            pytest.fail(f"This test can neither run nor check:\n{block.text}")

    def with_own_server(self, code):
        if "http" not in code:
            return code
        assert self.url and set(re.findall(r"https?://[^/]+", code)) == {"http://127.0.0.1:8000"}
        return code.replace("http://127.0.0.1:8000", self.url)

    def run(self, line, words):
        match words:
            case ["samestep", "serve", *_]:
                server = self.launch([SAMESTEP, *words[1:], "--port=0"])
                self.url = server.until(lambda: re.search(r"at (http\S+)/v1", server.said))[1]
            case ["samestep", "train", *_] if count_ranks(check_samestep(words[1:])) > 1:
                job = self.launch([SAMESTEP, *words[1:]])  # The command's ranks own their process.
                assert job.wait() == 0, job.said
            case ["samestep", "plan", *rest]:
                # The command's status is 0 even if it finds no model or data.
                self.printed += "".join(self.capfd.readouterr())
                assert main(["plan", *rest, "--json"]) == 0, line
                assert json.loads(self.capfd.readouterr().out)["not_found"] == {}
                assert main(["plan", *rest]) == 0, line
            case ["samestep", *rest]:
                assert main(rest) == 0, line
            case ["python", script]:
                runpy.run_path(script, run_name="__main__")
            case ["printf" | "echo", *_]:
                subprocess.run(["bash", "-c", line], check=True)
            case _:
                check_command(words)

    def expect(self, shown):
        self.printed += "".join(self.capfd.readouterr())
        for line in shown.splitlines():
            parts = re.split(r"(\.\.\.|-?\d+(?:\.\d+)?(?: [MG]iB)?| +)", line.strip())
            loose = {"...": ".*"}
            pattern = "".join(
                loose.get(part, " +" if part.isspace() else r"-?[\d.]+(?: [MG]iB)?")
                if index % 2
                else re.escape(part)
                for index, part in enumerate(parts)
            )
            assert re.search(pattern, self.printed), f"{line!r} is not in:\n{self.printed}"


def enter(folder, monkeypatch):
    """A folder with a hub model's name stands in for that model, so nothing is downloaded."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "datasets_cache")


@pytest.fixture(scope="module")
def before_tutorial(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("manual")
    model = models("llama", max_position_embeddings=2048)
    shutil.copytree(model, folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(model, folder / "Qwen/Qwen2.5-0.5B-Instruct")
    (rows := folder / "trl-lib/DeepMath-103K").mkdir(parents=True)
    row = {"prompt": [{"role": "user", "content": "2 + 2"}], "solution": "$4$"}
    (rows / "train.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    write_tokenizer(large := folder / "Qwen/Qwen3-30B-A3B")
    (large / "config.json").write_text(json.dumps(QWEN3_30B))
    (folder / "recipes").symlink_to(ROOT / "recipes")
    (folder / "examples").symlink_to(ROOT / "examples")
    return folder


@pytest.fixture(scope="module")
def after_tutorial(tmp_path_factory, before_tutorial):
    """The tutorial's files and its trained model."""
    folder = shutil.copytree(before_tutorial, tmp_path_factory.mktemp("manual") / "work", True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        enter(folder, monkeypatch)
        for block in blocks_of(TUTORIAL):
            if block.file or block.text.startswith(("python ", "samestep train ")):
                Reader().follow(block)
    return folder


@pytest.fixture
def launch_here():
    jobs = []

    def launch(command):
        jobs.append(Job(command, Path.cwd()))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.kill()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_reader_can_follow(page, request, tmp_path, monkeypatch, launch_here, capfd):
    start = request.getfixturevalue("before_tutorial" if page == TUTORIAL else "after_tutorial")
    enter(shutil.copytree(start, tmp_path / "work", symlinks=True), monkeypatch)
    reader, blocks = Reader(launch_here, capfd), list(blocks_of(page))
    for index, block in enumerate(blocks):
        assert block.mark in ("", "check-only")
        if block.file:
            assert any(block.file in later.text for later in blocks[index + 1 :]), block.file
        reader.follow(block)


def test_the_notes_beside_the_code_name_real_make_targets():
    for path in NOTES:
        for block in blocks_of(path):
            for _, words in commands_of(block.text):
                check_command(words)


def test_every_logged_metric_is_described(after_tutorial):
    described = set(re.findall(r"`(.+?)`", (ROOT / "docs/metrics.md").read_text()))
    last_row = (after_tutorial / "logs/exp_001/metrics.jsonl").read_text().splitlines()[-1]
    for name in json.loads(last_row).keys() - {"step"}:
        short = re.sub(r"^(timing/)?train/|^validation/|(_min|_max|_after_mask)$", "", name)
        short = re.sub(r"(?<=/)\w+(?=_tokens_per_sec_per_gpu)", "<phase>", short)
        short = short.replace("reward/correct", "reward/<function>")
        assert {short, short.removesuffix("_per_gpu")} & described, name


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_relative_links_resolve():
    broken = []
    for page in [*PAGES, *NOTES, *ROOT.glob("docs/reference/*.md"), ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"({page})" not in readme] == []


def test_the_hand_written_pages_stay_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 15_000


def test_the_reference_of_commands_is_current():
    stale = "Run `python tools/command_reference.py`."
    assert command_reference.PAGE.read_text("utf-8") == command_reference.page(), stale


def test_the_reference_of_keywords_is_current():
    stale = "Run `python tools/python_reference.py`."
    assert python_reference.PAGE.read_text("utf-8") == python_reference.page(), stale


def test_the_variants_keys_resolve():
    table = re.findall(r"^\| (.+?) \|(.*)\|(.*)\|$", prose_of(ROOT / "docs/algorithms.md"), re.M)
    assert len(table) > 8
    for name, *cells in table[1:]:
        overrides = [
            f"{section}.{key}={value}"
            for section, cell in zip(("grpo", "loss_fn"), cells, strict=True)
            for key, value in re.findall(r"`([\w.]+): (\S+?)`", cell)
        ]
        recipe = _recipe.load(None, overrides, keywords={"model": "m", "data": "rows.jsonl"})
        assert overrides and not recipe.ignored, name
