"""Rows that end in the assistant's message, rows with tools, and very large rows."""

import csv
import json

import datasets
import pytest
from merging_tokenizers import build, ids_of, rendering, say, write

from samestep._core.paths import find_path
from samestep._data import load_splits
from samestep._errors import InputError
from samestep._text import Text

BEGUN = [say("user", "6 times 7?"), say("assistant", "Step one:")]


def tool(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("weather", "city"), tool("search", "query")]
WITH_TOOLS = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    return build("bytes")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return write(tmp_path_factory.mktemp("rows"), tokenizer)


@pytest.fixture
def load(folder, tmp_path):
    def load(rows, template="default", limit=1000, **entry):
        path = rows
        if isinstance(rows, list):
            (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = {"train": [{"data_path": str(path), **entry}], "validation": []}
        text = Text(folder, template)
        return load_splits(data, text, max_prompt_tokens=limit, seed=0, locate=find_path)

    return load


def test_a_prompt_column_that_ends_in_the_assistants_words_is_continued(load, folder, tokenizer):
    train, _, notices = load([{"prompt": BEGUN, "answer": "42"}])
    whole = rendering(folder, BEGUN, continue_final_message=True, add_generation_prompt=False)
    assert whole.endswith("assistant\nStep one:")
    assert (train.tokens.tolist(), notices) == (ids_of(tokenizer, whole), [])
    assert train.example(0)[:2] == (BEGUN, "42")


def test_an_episode_goes_on_from_the_words_that_were_continued(load, folder, tokenizer):
    history = load([{"prompt": BEGUN, "answer": "42"}], env_name="agent").train.messages(0)
    text, news = Text(folder), [say("user", "go on")]
    so_far = text.encode_chat(history) + ids_of(tokenizer, " yes<|im_end|>")
    whole = rendering(folder, [BEGUN[0], say("assistant", "Step one: yes"), *news])
    assert so_far + text.encode_reply_to(history, so_far, news) == ids_of(tokenizer, whole)


@pytest.mark.parametrize(
    ("row", "answer", "notice"),
    [
        ({"messages": BEGUN, "answer": "42"}, "42", "may be the solution"),
        ({"input": [*BEGUN, BEGUN[1]], "output": "42"}, "42", "may be the solution"),
        ({"prompt": BEGUN}, "Step one:", "is taken as the answer"),
    ],
)
def test_a_solution_is_never_shown_and_a_notice_says_so(
    load, folder, tokenizer, row, answer, notice
):
    train, _, [said] = load([row])
    assert train.tokens.tolist() == ids_of(tokenizer, rendering(folder, BEGUN[:1]))
    assert train.example(0).answer == answer
    assert "rows.jsonl, line 1: " in said
    assert notice in said


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_rows_tools_go_to_the_template(load, folder, tokenizer, tmp_path, suffix):
    rows = [{"input": "Rain?", "output": "no", "tools": tools} for tools in (TOOLS[:1], TOOLS[1:])]
    path = tmp_path / f"tools.{suffix}"
    if suffix == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            lines = [["Rain?", "no", json.dumps(row["tools"])] for row in rows]
            csv.writer(file).writerows([["input", "output", "tools"], *lines])
    train = load(rows if suffix == "jsonl" else path, WITH_TOOLS).train
    asked = [say("user", "Rain?")]
    texts = [rendering(folder, asked, tools=r["tools"], chat_template=WITH_TOOLS) for r in rows]
    assert train.tokens.tolist() == [id_ for text in texts for id_ in ids_of(tokenizer, text)]


def test_a_rows_tools_are_seen_under_a_template_without_them(load, tokenizer):
    flat = [each["function"] for each in TOOLS]
    train = load([{"input": "Rain?", "output": "no", "tools": flat}]).train
    assert all(json.dumps(each) in tokenizer.decode(train.tokens.tolist()) for each in flat)


def test_a_tools_column_without_schemas_is_named_and_a_broken_one_is_refused(load):
    row = {"input": "Nail?", "output": "1"}
    [notice] = load([row | {"tools": []}, row | {"tools": "hammer, saw"}]).notices
    assert "line 2: the column 'tools' holds no JSON schemas" in notice
    with pytest.raises(InputError, match="line 1: the column 'tools' is not valid JSON"):
        load([row | {"tools": '[{"name": "saw"'}])


def test_a_row_that_the_template_refuses_is_named_among_thousands(load):
    template = "{{ messages[0].content | replace('1500', '') or raise_exception('not that') }}"
    with pytest.raises(InputError, match="line 1501: the chat template failed: not that"):
        load([{"input": str(number), "output": 1} for number in range(2000)], template)


def test_a_folders_only_table_is_read_as_a_file_is(load, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/questions.csv").write_text("input,output\nBond?,007\n")
    assert load(tmp_path / "set").train.example(0).answer == "007"


PEAK_GROWTH = """
import json, resource, sys
from pathlib import Path
from samestep._data import load_splits
from samestep._text import Text

text = Text(Path(sys.argv[1]))
data = {"train": [{"data_path": sys.argv[2]}], "validation": []}
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
train = load_splits(data, text, max_prompt_tokens=100, seed=0, locate=Path).train
mebibytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10
print(json.dumps([mebibytes, *(str(train.example(at).answer) for at in range(len(train)))]))
"""


def test_memory_follows_what_is_kept(folder, run_script, tmp_path):
    """Of 200 MB of rows, only the first and the last are kept. 4 MB have to be tokenised."""
    lengths = [1, *[20_000] * 40, *[400_000] * 100, 1]
    with (tmp_path / "rows.jsonl").open("w") as file:
        for at, length in enumerate(lengths):
            print(json.dumps({"input": "a b. " * length, "output": at}), file=file)
    mebibytes, *answers = run_script(PEAK_GROWTH, folder, tmp_path / "rows.jsonl")
    assert answers == ["0", "141"]
    assert mebibytes < 160
