"""The limits on the size of input that Python enforces."""

import gzip
import json
import os
import re
import sys

import pyarrow
import pyarrow.parquet
import pytest

from samestep._core.paths import find_path
from samestep._data.sources import Source
from samestep._errors import InputError
from samestep._logs.gates import check_syntax
from samestep._recipe import load

MEBI = 1 << 20
ROW = {"input": "q", "output": "a"}
BASE = "policy: {model_name: tiny}\ndata: {train: {data_path: rows.jsonl}}\n"
FREE = f"{BASE}env:\n  nemo_gym:\n"  # Until a dataset uses this section, it may hold anything.


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def source(path, **entry):
    return Source({"data_path": str(path), **entry}, find_path, seed=0, stream=0)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", lines(ROW) + "{"), ("a.csv", "input,output\nq,")]
)
def test_a_line_past_the_row_limit(write, name, start):
    path = write(name, start)
    os.truncate(path, 257 * MEBI)  # It takes no room on disk.
    with refused(f"{name}, line 2: longer than 268,435,456 characters"):
        source(path)


@pytest.mark.parametrize("name", ["rows.json", "rows.parquet"])
def test_the_limit_is_on_a_row_and_not_on_its_file(write, monkeypatch, name):
    def save(rows):
        path = write(name, json.dumps(rows))
        if name.endswith("parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path

    for module in ("_files", "_data.row_store"):
        monkeypatch.setattr(f"samestep.{module}.MAX_ROW_SIZE", 1000)
    assert len(source(save([ROW] * 100))) == 100
    with pytest.raises(InputError, match=rf"{name}, (line 1|row 2): the row is larger than 1,000"):
        source(save([ROW, ROW | {"input": "q" * 1000}]))


def test_a_row_of_several_megabytes_is_read_whole(write):
    row = ROW | {"tests": "é\ufeff" * 2 * MEBI}
    text = json.dumps(row, ensure_ascii=False)
    for path in (write("a.jsonl", f"{text}\n{text}"), write("a.json", f"[{text},\n{text}]")):
        assert source(path).example(1).columns == row
        assert source(path).place(1).endswith("line 2")


def test_nesting_in_a_row(write):
    assert len(source(write("a.jsonl", lines(ROW | {"x": nested(127)})))) == 1
    for row in (lines(ROW | {"x": nested(128)}), '{"x": ' + "[" * 100_000):
        with refused("a.jsonl, line 2: the row nests more than 128 deep"):
            source(write("a.jsonl", lines(ROW) + row))


def test_columns(write):
    wide = ROW | {f"c{n}": 0 for n in range(16_382)}
    assert len(source(write("a.jsonl", lines(wide)))) == 1
    with refused("a.jsonl, line 2: the rows have more than 16,384 columns"):
        source(write("a.jsonl", lines(wide, ROW | {"more": 0})))
    with refused("a.csv, line 1: more than 16,384 columns"):
        source(write("a.csv", ",".join([*wide, "more"])))


def test_gzip_that_expands_beyond_reason(write):
    with refused("a.jsonl.gz expands to more than 250 times its size"):
        source(write("a.jsonl.gz", gzip.compress(b"\n" * MEBI) * 257))


def test_expansion_is_judged_against_the_files_size(write, tmp_path, monkeypatch):
    rows = [ROW | {"input": f"{n}" + "q" * MEBI} for n in range(4)]
    packed, parquet = (
        write("a.jsonl.gz", gzip.compress(lines(*rows).encode())),
        tmp_path / "a.parquet",
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet, compression="zstd")
    assert len(source(packed)) == len(source(parquet)) == 4
    monkeypatch.setattr("samestep._files._ALWAYS_EXPANDED", 1000)
    assert len(source(write("b.jsonl.gz", gzip.compress(lines(ROW).encode() * 100)))) == 100
    for path in (packed, parquet):
        with refused(f"{path} expands to more than 250 times its size"):
            source(path)


@pytest.mark.parametrize("key", ["prompt_file", "system_prompt_file"])
def test_a_prompt_file(write, key):
    rows, prompt = write("a.jsonl", lines(ROW)), write("prompt.txt", "{}")
    os.truncate(prompt, 16 * MEBI + 1)
    with refused("prompt.txt has more than 16,777,216 characters"):
        source(rows, **{key: str(prompt)})


def test_a_gate():
    check_syntax("1" + " " * 1999)
    check_syntax("-" * 100 + "1")
    with refused("longer than 2000 characters"):
        check_syntax("1" + " " * 2000)
    with refused("nests more than 100 deep"):
        check_syntax("-" * 101 + "1")


def test_a_recipes_size(write):
    with refused("r.yaml has more than 1,048,576 characters"):
        load(write("r.yaml", BASE.ljust(MEBI + 1)))


def test_a_recipes_nesting(write):
    def recipe(depth):
        return write("r.yaml", f"{FREE}    x: {'[' * (depth - 3)}1{']' * (depth - 3)}")

    assert load(recipe(32), ["env.nemo_gym" + ".y" * 30 + "=1"]).model_name == "tiny"
    for depth, place in ((33, "r.yaml:5"), (5000, "r.yaml")):
        with refused(f"{place}: the recipe nests more than 32 deep"):
            load(recipe(depth))
    for override in ("env.nemo_gym" + ".y" * 31 + "=1", f"env.nemo_gym.y={nested(31)}"):
        with refused("it nests more than 32 deep"):
            load(recipe(4), [override])


def test_inheritance(write):
    write("0.yaml", BASE)
    chain = [write(f"{n + 1}.yaml", f"defaults: {n}.yaml") for n in range(128)]
    assert load(chain[-2]).model_name == "tiny"
    with refused("128.yaml: defaults: the recipe expands to over 128 files"):
        load(chain[-1])
    doubled = [write(f"{n + 1}.yaml", f"defaults: [{n}.yaml, {n}.yaml]") for n in range(40)]
    with refused("40.yaml: defaults: the recipe expands to over 128 files"):
        load(doubled[-1])


def tower(first, level, height=30):
    """Each value is made of the one before, which `level` spells as @."""
    steps = (f"    a{n + 1}: &a{n + 1} {level.replace('@', f'a{n}')}\n" for n in range(height))
    return f"{FREE}    a0: &a0 {first}\n{''.join(steps)}"


GROWING = {
    "aliases": (tower("[1]", "[*@, *@]"), "expands to over 50,000 values"),
    "merges": (tower("{}", "{<<: *@, <<: *@}"), "expands to over 50,000 values"),
    "long aliases": (tower("x" * 9999, "[*@, *@]"), "expands to over 16,777,216 characters"),
    "alias as key": (tower("1", "{[*@]: 1}"), "a key must be a name"),
    "references": (tower("''", "${.@}${.@}"), "expands to over 5,000 references"),
    "long references": (tower("x" * 99_999, "${.@}${.@}"), "over 16,777,216 characters"),
    "selections": (tower("x" * 99_999, "${oc.select:.@}${oc.select:.@}"), "over 16,777,216"),
    "lists": (tower([1] * 1000, "['${..@}', '${..@}']"), "expands to over 50,000 values"),
    "one value": (tower("x", "${.@}" * 257, 1), "a1: has more than 256 references"),
    "squares": (tower("99", "${mul:${.@},${.@}}"), "too large a number"),
    "repeats": (tower("1", "${mul:[1],9999999999}", 1), "mul takes two numbers"),
    "loop": (tower("['${..a1}']", "['${..@}']", 1), "the references form a loop"),
}


@pytest.mark.parametrize("link", ["${.@}", "${max:${.@},1}"])
def test_a_chain_of_references_may_be_long_but_not_endless(write, link):
    def chain(length):
        links = (f"    a{n}: {link.replace('@', f'a{n + 1}')}\n" for n in range(length))
        return load(write("r.yaml", f"{FREE}{''.join(links)}    a{length}: 7\n"))

    limit = sys.getrecursionlimit()
    assert "'a0': 7" in str(chain(30).resolved)
    with refused("the references form a loop, or too long a chain"):
        chain(300)
    assert sys.getrecursionlimit() == limit


def test_a_list_that_is_spliced_into_a_text_is_shown_as_written(write):
    values = "    a: 1\n    b: ['${..a}', 2]\n    c: x ${.b}\n"
    assert r"x ['\\${..a}', 2]" in str(load(write("r.yaml", FREE + values)).resolved)


@pytest.mark.parametrize("name", GROWING)
def test_a_recipe_that_grows_without_bound(write, name):
    text, message = GROWING[name]
    with pytest.raises(InputError, match=rf"r\.yaml.*{re.escape(message)}"):
        load(write("r.yaml", text))
