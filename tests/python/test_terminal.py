"""Escape codes in users' text reach the terminal as text, from every command."""

import json
import re
import subprocess
import sys
import traceback

import pytest

import samestep
from samestep._commands.main import main

CODES = "\x1b]0;title\x07\x1b[2J\x9b1A\u202e\rhidden"
SHOWN = r"\x1b]0;title\x07\x1b[2J\x9b1A\u202e\rhidden"
OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
REWARD = """
import sys, traceback

def quoting(prompts, **_):
    print("printed", prompts[0])
    try:
        raise KeyError
    except KeyError:
        traceback.print_exception(ValueError("caught " + prompts[0]))
    raise ValueError("raised " + prompts[0])
"""


@pytest.fixture
def command(capfd):
    def run(*words):
        status = main([*map(str, words)])
        said = "".join(capfd.readouterr())
        assert not OBEYED.search(said), ascii(said)
        return status, said

    return run


def test_a_rewards_error_and_its_prints(new_workspace, capfd):
    work = new_workspace()
    (work.folder / "rewards.py").write_text(REWARD)
    rows = (json.dumps({"input": CODES + str(i)}) + "\n" for i in range(8))
    (work.folder / "rows.jsonl").write_text("".join(rows))
    with pytest.raises(samestep.RunError) as failure:
        work.train("env.python.reward=rewards.py:quoting", "policy.max_total_sequence_length=128")
    said = "".join([*capfd.readouterr(), *traceback.format_exception(failure.value)])
    assert not OBEYED.search(said), ascii(said)
    assert all(f"{how} {SHOWN}" in said for how in ("printed", "caught", "raised"))


def test_names_of_files_and_folders_in_every_command(new_workspace, command, tmp_path):
    work = new_workspace()
    name = CODES.replace("[", "").replace("]", "")  # An override is YAML.
    shown = SHOWN.replace("[", "").replace("]", "")
    data, logs = work.folder / f"{name}.jsonl", tmp_path / name
    (work.folder / "rows.jsonl").rename(data)
    recipe = work.recipe.read_text().replace("rows.jsonl", json.dumps(data.name))
    work.recipe.write_text(recipe.replace(str(work.folder / "logs"), json.dumps(str(logs))))
    assert command("plan", work.recipe)[0] == 0
    status, said = command("train", work.recipe, "grpo.max_num_steps=1")
    assert (status, shown in said) == (0, True)

    config = tmp_path / f"{name}.json"
    config.write_text('{"1": {}}')
    for words in [
        ("report", logs, "-o", tmp_path / f"{name}.html"),
        ("check", logs / "exp_001", f'len(data["train/reward"]) > 0  # {name}'),
        ("tune", "--inspect", config),
        ("serve", tmp_path / name / "absent"),
        ("eval", tmp_path / f"{name}.yaml"),
    ]:
        assert shown in command(*words)[1], words


def test_tracebacks_warnings_and_libraries_logs():
    program = f"""
import logging, threading, warnings
from samestep._commands.main import main
main(["check", "absent", "1"])
def fail(how):
    raise ValueError(how + {CODES!r})
warnings.warn("warned " + {CODES!r})
try:
    fail("logged ")
except ValueError:
    logging.getLogger("uvicorn.error").exception("asked %s", {CODES!r})
thread = threading.Thread(target=fail, args=["thread "])
thread.start()
thread.join()
fail("main ")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    said = done.stderr.decode()
    assert not OBEYED.search(said), ascii(said)
    assert all(f"{how} {SHOWN}" in said for how in ("warned", "logged", "asked", "thread", "main"))
    assert done.returncode == 1
