"""A secret's value is never written or shown, and rotating it is no change of recipe."""

import pytest
import yaml

import samestep
from samestep._commands.main import main

GAME = """
import os

class Game:
    def __init__(self, **options):
        self.options = options

    def reset(self):
        assert os.environ["KEY"] in str(self.options)

    def step(self, action):
        if os.environ.get("JUDGE_IS_DOWN"):
            raise OSError(f"{self.options} were turned away")
        return "", len(action), True
"""
OLD, NEW = "tulip-7731-first", "poppy-4410-second"
MORE = "grpo.max_num_steps=2"


def use_game(work, **options):
    (work.folder / "game.py").write_text(GAME)
    recipe = yaml.safe_load(work.recipe.read_text())
    recipe["data"]["default"]["env_name"] = "agent"
    recipe["env"] = {"agent": {"environment": "game.py:Game", "options": options}}
    recipe["grpo"]["max_num_steps"] = 1
    work.recipe.write_text(yaml.safe_dump(recipe))


def files_with(work, secret):
    files = (path for path in work.folder.rglob("*") if path.is_file() and path != work.recipe)
    return [path for path in files if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "options",
    [
        {"judge": "${oc.env:KEY}"},
        {"headers": [{"x": "Bearer ${oc.env:KEY}"}], "again": "${env.agent.options.headers}"},
        {"url": "http://me:${oc.env:KEY,none}@judge/v1"},
    ],
)
def test_a_variable_reaches_the_code_and_nothing_else(work, monkeypatch, capfd, options):
    use_game(work, **options)
    monkeypatch.setenv("KEY", OLD)
    monkeypatch.chdir(work.folder)
    logs = work.train().log_dir
    for command in (["plan", "tiny.yaml"], ["plan", "tiny.yaml", "--json"], ["report", "logs"]):
        assert main(command) == 0
    assert OLD not in str(capfd.readouterr())
    assert any(work.folder.rglob("*.html"))
    assert not files_with(work, OLD)

    monkeypatch.setenv("KEY", NEW)
    resolved = work.folder / "resolved.yaml"
    resolved.write_bytes((logs / "recipe.yaml").read_bytes())
    assert samestep.train(resolved, [MORE]).checkpoint.name == "step_2"
    assert not files_with(work, NEW)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("api_key", "{}"),
        ("judge", "sk-proj-{}"),
        ("endpoint", "http://judge/v1?api_key={}"),
        ("judges", "${{oc.decode:${{oc.env:API_KEYS}}}}"),
    ],
)
def test_other_forms_are_hidden_and_may_be_rotated(work, monkeypatch, name, form):
    for secret, overrides in ((OLD, []), (NEW, [MORE])):
        use_game(work, **{name: form.format(secret)})
        monkeypatch.setenv("KEY", secret[:5])
        monkeypatch.setenv("API_KEYS", f"[{secret},{secret}2]")
        work.train(*overrides)
    assert work.saved_steps() == [1, 2]
    assert files_with(work, OLD) + files_with(work, NEW) == []


def test_a_variable_that_may_be_no_secret_is_hidden_and_may_not_change(work, monkeypatch):
    use_game(work, key="${oc.env:KEY}", mood="${oc.env:MOOD}")
    monkeypatch.setenv("KEY", OLD)
    monkeypatch.setenv("MOOD", "very strict")
    work.train()
    assert not files_with(work, "very strict")
    monkeypatch.setenv("MOOD", "very kind")
    with pytest.raises(samestep.InputError, match=r"env\.agent\.options") as refusal:
        work.train(MORE)
    assert "very" not in str(refusal.value)


def test_a_setting_that_is_named_like_a_secret_may_not_change(work, monkeypatch):
    monkeypatch.setenv("KEY", "")
    monkeypatch.setenv("PASS_THRESHOLD", "0.5")
    use_game(work, mark="${oc.env:PASS_THRESHOLD}", secret_word="apple")
    work.train()
    for word, mark in (("pear", "0.5"), ("apple", "0.9")):
        monkeypatch.setenv("PASS_THRESHOLD", mark)
        use_game(work, mark="${oc.env:PASS_THRESHOLD}", secret_word=word)
        with pytest.raises(samestep.InputError, match=r"env\.agent\.options"):
            work.train(MORE)


def test_a_key_that_the_code_reads_by_itself_is_not_printed_or_logged(work, monkeypatch, capfd):
    use_game(work)
    quoting = 'print(said := "401 " + os.environ["SEARCH_KEY"]); return said, len(action), False'
    (work.folder / "game.py").write_text(GAME.replace('return "", len(action), True', quoting))
    monkeypatch.setenv("KEY", "")
    monkeypatch.setenv("SEARCH_KEY", secret := "lilac-9051-of-its-own")
    work.train("grpo.max_rollout_turns=2")
    said = str(capfd.readouterr())
    assert "401 (hidden)" in said and secret not in said
    assert files_with(work, "401 (hidden)") and not files_with(work, secret)


def test_an_error_that_quotes_a_secret_shows_none(work, monkeypatch, capfd):
    use_game(work, judge="${oc.env:KEY}")
    monkeypatch.setenv("KEY", OLD)
    monkeypatch.setenv("JUDGE_IS_DOWN", "1")
    with pytest.raises(samestep.RunError, match="turned away") as failure:
        work.train()
    assert OLD not in f"{failure.value} {capfd.readouterr()}"
    assert not files_with(work, OLD)


def test_an_error_that_quotes_a_key_typed_into_the_code_shows_none(work, capfd):
    def judge(completions):
        raise OSError(f"task_Number1234567890123: no key sk-{'Zq7' * 8} at http://me:pw4@judge")

    with pytest.raises(samestep.RunError, match=r"task_Number\d+: no key .hidden.") as failure:
        samestep.train(work.recipe, reward=judge)
    said = f"{failure.value} {capfd.readouterr()}"
    assert not any(secret in said or files_with(work, secret) for secret in ("Zq7Zq7", "me:pw4"))
