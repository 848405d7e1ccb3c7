"""The declarations of the keys, and the reference that is generated from them."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import reference
import yaml
from test_recipe import MINIMAL

import samestep
from samestep._errors import InputError
from samestep._recipe import conditions, keys, load

FOLDER = Path(keys.__file__).parent


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "Run tools/reference.py"


def test_every_honoured_key_has_help_and_is_in_the_reference():
    page = reference.page()
    for key, entry in keys.HONOURED.items():
        assert entry.help or keys.HONOURED.get(entry.stands_for, entry).help, key
        assert f"{entry.heading.removeprefix('policy.')}`" in page, key


def test_the_references_example_recipes_load(tmp_path):
    (tmp_path / "base.yaml").write_text(MINIMAL)
    examples = re.findall(r"```yaml\n(.*?)```", reference.page(), re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "example.yaml").write_text(f"defaults: base.yaml\n{example}")
        assert load(tmp_path / "example.yaml").ignored == {}, example


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.yaml")), ids=lambda path: path.name)
def test_no_file_declares_a_name_twice(path):
    """YAML would silently keep the last one."""
    for document in yaml.compose_all(path.read_text("utf-8")):
        names = [name.value for name, _ in document.value]
        assert len(names) == len(set(names))


def test_rules_name_only_keys_and_facts_that_exist():
    """A misspelt name would make a rule that never applies."""
    for key, entry in keys.ENTRIES.items():
        assert key in keys.LEAVES | keys.SECTIONS or keys.is_within(key, ["env.nemo_gym"])
        assert entry.overridden_by in ("", *keys.HONOURED), key
        for rule in (*entry.ignored_if, *entry.unread_if, *entry.refused_if):
            for clause in rule.condition.split(" and "):
                subject, is_comparison, test = clause.partition(" is ")
                if not is_comparison:
                    assert clause.removeprefix("no ") in conditions.FACTS, key
                    continue
                subject += ".enabled" * test.endswith("enabled")
                for name in (subject, *re.findall(r"[a-z_]+\.\S+", test)):
                    assert name == key or name in keys.HONOURED, key


def test_a_new_key_needs_only_its_declaration(tmp_path):
    package = shutil.copytree(
        Path(samestep.__file__).parent, tmp_path / "samestep", copy_function=os.symlink
    )
    chapter = package / "_recipe/keys/loss.yaml"
    declared = chapter.read_text("utf-8")
    chapter.unlink()  # It is a link to the real file.
    sections = "policy", "policy.generation", "grpo", "loss_fn.novel"
    added = "".join(f"{section}.n: {{type: count, default: 3}}\n" for section in sections)
    chapter.write_text(declared + added, "utf-8")
    (tmp_path / "r.yaml").write_text(MINIMAL)
    program = textwrap.dedent("""
        import importlib.machinery, sys
        sys.meta_path.insert(0, importlib.machinery.PathFinder)  # Ahead of an editable install.
        from samestep._recipe import load
        recipe = load("r.yaml", ["grpo.n=4"])
        policy, grpo, loss = (recipe.engine[name] for name in ("policy", "grpo", "loss_fn"))
        print(policy["n"], policy["generation"]["n"], grpo["n"], loss["novel"]["n"])
        print([key for key in recipe.identity if key.endswith(".n")])""")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed == "3 3 4 3\n['grpo.n']\n"


def test_references_that_oc_decode_makes_count_towards_the_limit(tmp_path):
    escaped = r"\${.a}"
    (tmp_path / "r.yaml").write_text(
        f"{MINIMAL}env:\n  nemo_gym:\n    a: x\n    b: '{escaped * 100}'\n"
        f"    c: {'${.b}' * 100}\n    d: ${{oc.decode:${{.c}}}}\n"
    )
    with pytest.raises(InputError, match="expands to over 5,000 references"):
        load(tmp_path / "r.yaml")
