import json
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
from tiny_tokenizer import ASSISTANT, BOS, EOS, SYSTEM, USER, write_tokenizer

from samestep._data import Example, load_splits
from samestep._errors import InputError
from samestep._run.identity.rows import digest_rows
from samestep._text import Text

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k"
ROW = {"input": "2+2", "output": "4"}


def say(role, content):
    return {"role": role, "content": content}


def numbered(count):
    return [{"input": f"q{i}", "output": i} for i in range(count)]


def answers(prompts):
    return [prompts.example(i).answer for i in range(len(prompts))]


def ids(prompts, i):
    return prompts.tokens[prompts.offsets[i] : prompts.offsets[i + 1]].tolist()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return Text(folder)


@pytest.fixture
def load(tmp_path, text):
    """Loads `rows`, if given, as the first training set, with the other arguments as its keys."""

    def locate(name):
        return tmp_path / name if (tmp_path / name).exists() else None

    def load(rows=None, *, more=(), validation=(), limit=1000, run_seed=0, **entry):
        if isinstance(rows, int):  # How many to generate.
            entry["rows"] = rows
        elif rows is not None:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            entry["data_path"] = "rows.jsonl"
        data = {"train": [entry, *more], "validation": list(validation)}
        return load_splits(data, text, max_prompt_tokens=limit, seed=run_seed, locate=locate)

    return load


def test_a_question_is_templated_for_the_model_and_stays_a_string_for_rewards(load):
    train, validation, notices = load([ROW, {"input": "x", "output": 7}])
    assert (len(train), validation, notices) == (2, None, [])
    assert (train.tokens.dtype, train.offsets.dtype) == (np.int32, np.int64)
    assert train.offsets.tolist() == [0, 7, 12]
    assert ids(train, 0) == [BOS, USER, *b"2+2", EOS, ASSISTANT]
    assert train.example(0) == Example("2+2", "4", ROW, "math")


def test_prompt_files_are_format_strings_and_questions_are_not(load, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbf{}\r\n\\boxed{{}}")
    (tmp_path / "system.txt").write_text("Be {brief}")
    rows = [{"input": "{0} {{x}}", "output": "1"}]
    train = load(rows, prompt_file="prompt.txt", system_prompt_file="system.txt").train
    asked = b"{0} {{x}}\n\\boxed{}"
    assert train.example(0).prompt == asked.decode()
    assert ids(train, 0) == [BOS, SYSTEM, *b"Be {brief}", EOS, USER, *asked, EOS, ASSISTANT]


@pytest.mark.parametrize("prompt", ["no field", "{} {}", "{} \\boxed{}", "{question}", "{} }"])
def test_a_bad_prompt_file_is_refused(load, tmp_path, prompt):
    (tmp_path / "prompt.txt").write_text(prompt)
    with pytest.raises(InputError, match=r"prompt\.txt: a prompt file needs one \{\}"):
        load([ROW], prompt_file="prompt.txt")


def test_a_final_assistant_message_is_the_answer(load, tmp_path):
    (tmp_path / "prompt.txt").write_text("{}?")
    (tmp_path / "system.txt").write_text("default")
    parts = [{"type": "text", "text": "b"}]
    rows = [
        {"messages": [say("user", "a"), say("assistant", "1")]},
        {"messages": [say("system", "own"), say("user", parts)], "output": "2"},
    ]
    train = load(rows, prompt_file="prompt.txt", system_prompt_file="system.txt").train
    assert train.example(0).prompt == [say("system", "default"), say("user", "a?")]
    assert train.example(1).prompt == [say("system", "own"), say("user", "b?")]
    assert train.example(0).columns["messages"] == rows[0]["messages"]
    assert answers(train) == ["1", "2"]


def test_headers_match_in_any_case_and_cells_stay_strings(load, tmp_path):
    (tmp_path / "rows.csv").write_text("My Question;ANSWER\nBond?;007\n")
    train = load(data_path="rows.csv", input_key="my_question", output_key="answer").train
    columns = {"My Question": "Bond?", "ANSWER": "007"}
    assert train.example(0) == Example("Bond?", "007", columns, "math")


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "1"}]},
        {"Messages": [{"Role": "User", "Content": "a"}, {"ROLE": "assistant", "content": 1}]},
        {"messages": [say("human", "a"), say("gpt", "1")]},
    ],
)
def test_other_spellings_of_a_conversation_give_the_same_data(load, row):
    clean = load([{"messages": [say("user", "a"), say("assistant", "1")]}]).train
    train = load([row]).train
    assert (ids(train, 0), str(train.example(0).answer)) == (ids(clean, 0), "1")


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        ("q;2,5", "decimal comma"),
        ("q;0,125", "decimal comma"),
        ("q;1.200,5", "decimal comma"),
        ("q;1 200", "grouped thousands"),
        ("q;(7)", "minus sign"),
        ("q;7-", "minus sign"),
        ("q;#DIV/0!", "a cell's error"),
        ("[{'role': 'user', 'content': 'q'}];1", "written out as text"),
    ],
)
def test_a_doubtful_row_is_kept_as_it_is_and_named(load, tmp_path, cells, doubt):
    plain = "Total of 1 and 2?;1,200\nq;(1,2)\nq;-2.5\n"
    (tmp_path / "rows.csv").write_text(f"input;output\n{plain}{cells}\n{cells}\n")
    train, _, (notice,) = load(data_path="rows.csv", split_validation_size=1, seed=1)
    assert "rows.csv, line 5 and 1 more: " in notice
    assert doubt in notice
    assert cells.split(";")[1] in answers(train)


def test_a_column_that_is_spelt_in_two_ways_is_named(load):
    (notice,) = load([ROW | {"level": 1}, ROW | {"Level": 2}], env_name="python").notices
    assert "line 2: rewards get 'Level' and 'level' as two columns" in notice
    assert load([ROW | {"n": 1, "N": 2}], env_name="python").notices == []


def test_rows_may_differ_in_columns_and_lack_answers_for_python_rewards(load):
    train = load([{"input": "a"}, {}, {"input": "b", "tests": [1, "x"]}], env_name="python").train
    assert train.example(0) == Example("a", None, {"input": "a", "tests": None}, "python")
    assert train.example(1).columns == {"input": "b", "tests": [1, "x"]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, r"there is no column 'input' .* one of \['text'\]"),
        ({"input": " ", "output": "1"}, "the question in column 'input' is empty"),
        ({"input": "a"}, "there is no column 'output'"),
        ({"input": "a", "output": float("nan")}, "the answer in column 'output' is empty"),
        ({"input": "a", "output": [1]}, "the answer in column 'output' holds a list"),
        ({"messages": ["a"]}, "write each message as"),
        ({"messages": [say("assistant", "1")]}, "the conversation has no question"),
        ({"messages": [say("usr", "1")]}, r"the conversation .* its roles are \['usr'\]"),
        ({"messages": [say("user", " ")]}, "the last user message has no content"),
        ({"messages": json.dumps([say("user", "a")])}, "the messages are written out as text"),
        ({"messages": [say("user", [{"type": "image"}])]}, "a message's content .* type 'image'"),
        ({"input": "a", "output": "1", "images": ["cat.PNG"]}, "column 'images' holds an image"),
        ({"input": "a", "output": "1", "image": {"bytes": ""}}, "column 'image' holds an image"),
        ({"input": "\ud83d", "output": "1"}, "the prompt holds half a surrogate pair"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(load, row, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: {message}"):
        load([ROW, row, ROW])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, "neither data_path nor dataset_name"),
        ({"data_path": "data/gone.jsonl"}, "there is no file data/gone.jsonl"),
        ({"rows": []}, "has no rows"),
        ({"rows": [ROW], "prompt_file": "gone.txt"}, "prompt_file: there is no file"),
        ({"rows": [ROW], "env_name": "python", "output_key": "outptu"}, "no row has an answer"),
        ({"rows": [ROW], "split_validation_size": 0.5}, "leave some to train on"),
        ({"rows": [ROW], "limit": 6}, "longer than 6 tokens; the shortest has 7"),
    ],
)
def test_a_bad_entry_is_refused(load, entry, message):
    with pytest.raises(InputError, match=message):
        load(**entry)


def test_fault_length_overlong_prompts_are_skipped_and_counted_at_load(load):
    rows = [{"input": "x" * length, "output": length} for length in (6, 7, 1, 50)]
    train, _, (notice,) = load(rows, limit=10)
    assert answers(train) == [6, 1]
    assert train.offsets.tolist() == [0, 10, 15]
    assert "Skipped 2 of 4 prompts" in notice
    assert "The longest has 54" in notice
    assert notice.endswith("rows.jsonl, line 4.")


def test_a_prompt_of_megabytes_is_skipped_without_being_encoded(load):
    unencodable = "\ud83d" + "x" * 2**20
    train, _, (notice,) = load([ROW, {"input": unencodable, "output": 1}])
    assert (len(train), ids(train, 0)) == (1, ids(load([ROW]).train, 0))
    assert "The longest has over 1,048,576 characters" in notice
    with pytest.raises(InputError, match="line 1: the prompt holds half a surrogate"):
        load([{"input": unencodable, "output": 1}], limit=10_000)


@pytest.mark.parametrize("size", [0.1, 7])
def test_the_validation_rows_are_those_that_nemo_holds_out(load, size):
    rows = numbered(45)
    theirs = datasets.Dataset.from_list(rows).train_test_split(test_size=size, seed=3)
    for seeds in ({"run_seed": 3}, {"run_seed": 4, "seed": 3}):
        train, validation, _ = load(rows, split_validation_size=size, **seeds)
        assert answers(validation) == list(theirs["test"]["output"])
        assert answers(train) == sorted(theirs["train"]["output"])


def test_datasets_join_and_repeats_never_reach_the_held_out_rows(load, tmp_path):
    (tmp_path / "other.csv").write_text("input,output\nz,last\n")
    other = {"data_path": "other.csv", "env_name": "python", "repeat": 2}
    train, validation, _ = load(
        numbered(3), split_validation_size=1, repeat=2, more=[other], validation=[other]
    )
    assert answers(train) == [0, 1, 0, 1, "last", "last"]
    assert answers(validation) == [2, "last", "last"]
    assert [bytes(ids(train, i)[2:-2]) for i in range(6)] == [b"q0", b"q1"] * 2 + [b"z"] * 2
    assert [example.env_name for example in train.representatives()] == ["math", "python"]


def test_the_fingerprint_follows_the_raw_rows_and_not_their_tokens(load, tmp_path):
    def fingerprint(row, **entry):
        return digest_rows(load([row], **entry).train)

    (tmp_path / "system.txt").write_text("Be brief")
    assert fingerprint(ROW) == fingerprint(ROW, system_prompt_file="system.txt")
    assert fingerprint(ROW) == fingerprint(dict(reversed(ROW.items())))
    changes = {}, {"input": "2+3"}, {"output": "5"}, {"level": 1}
    assert len({fingerprint(ROW | change) for change in changes}) == 4
    assert fingerprint(ROW)[:16] == "f1ad196ca44d34e1"  # Checkpoints hold it.


DAPO_ROW = {"prompt": [say("user", "q")], "reward_model": {"ground_truth": "7"}}
NAMED = {
    "GSM8K": (("openai/gsm8k", "main", "train"), {"question": "q", "answer": "3+4\n#### 7"}),
    "OpenMathInstruct-2": (
        ("nvidia/OpenMathInstruct-2", None, "train_1M"),
        {"problem": "q", "expected_answer": "7"},
    ),
    "DeepScaler": (
        ("agentica-org/DeepScaleR-Preview-Dataset", None, "train"),
        {"problem": "q", "answer": "7"},
    ),
    "AIME2024": (("HuggingFaceH4/aime_2024", None, "train"), {"problem": "q", "answer": "7"}),
    "DAPOMath17K": (("BytedTsinghua-SIA/DAPO-Math-17k", None, "train"), DAPO_ROW),
    "DAPOMathAIME2024": (("BytedTsinghua-SIA/AIME-2024", None, "train"), DAPO_ROW),
}


@pytest.mark.parametrize("name", NAMED)
def test_named_datasets_come_from_the_hub_or_a_local_copy(load, monkeypatch, name):
    request, row = NAMED[name]
    hub = {request: datasets.Dataset.from_list([row])}
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: hub[*names, split])
    for train in (load(dataset_name=name).train, load([row], dataset_name=name).train):
        assert ids(train, 0) == [BOS, USER, *b"q", EOS, ASSISTANT]
        assert (train.example(0).answer, train.example(0).columns) == ("7", row)


def test_a_folder_is_read_by_split(load, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    datasets.Dataset.from_list(numbered(3)).to_parquet(tmp_path / "set/data/train-0.parquet")
    assert answers(load(data_path="set", split="train[:2]").train) == [0, 1]
    with pytest.raises(InputError, match=r"set \(split test\) cannot be loaded"):
        load(data_path="set", split="test")
    (tmp_path / "set/test.csv").write_text("input,output\nBond?,007\n")
    assert answers(load(data_path="set", split="test").train) == ["007"]


def test_memory_stays_near_the_tokens_and_rows(load, tmp_path):
    rows = "".join(json.dumps({"input": f"{i:060}", "output": i}) + "\n" for i in range(2000))
    (tmp_path / "many.jsonl").write_text(rows)
    tracemalloc.start()
    try:
        train = load(data_path="many.jsonl").train
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.5 * (train.tokens.nbytes + len(rows))


@pytest.mark.skipif(not GSM8K.is_dir(), reason="the GSM8K sample is not beside this checkout")
def test_gsm8k(load):
    train = load(dataset_name="GSM8K", data_path=str(GSM8K / "test.jsonl")).train
    assert len(train) == 1319
    assert answers(train)[:3] == ["18", "3", "70000"]


def test_messages_are_what_the_template_gets(load, tmp_path, text):
    (tmp_path / "system.txt").write_text("Be brief")
    train = load([{"input": "a"}], env_name="agent", system_prompt_file="system.txt").train
    assert train.messages(0) == [say("system", "Be brief"), say("user", "a")]
    assert text.encode_prompts([train.messages(0)]) == [ids(train, 0)]
    assert train.example(0).answer is None


def questions(prompts):
    return [prompts.example(i).prompt for i in range(len(prompts))]


@pytest.mark.parametrize("seed", range(5))
def test_a_held_out_question_is_never_trained_on_however_it_is_repeated(load, tmp_path, seed):
    retyped = [{"input": f" Q{i} ", "output": i} for i in range(12)]
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, numbered(13))))
    train, validation, notices = load(
        numbered(12) * 3 + retyped,
        split_validation_size=7,
        seed=seed,
        more=[{"data_path": "more.jsonl"}],
    )
    held_out = set(questions(validation))
    assert len(held_out) == len(validation) == 7
    assert held_out.isdisjoint(question.strip().lower() for question in questions(train))
    assert len(train) == 5 * 4 + 6
    assert "Left out 21 rows that repeat a held-out question" in notices[0]


def test_rows_with_one_prompt_are_split_by_their_other_columns(load):
    rows = [{"input": "Guess.", "secret": i} for i in range(6)] * 2
    train, validation, _ = load(rows, env_name="agent", split_validation_size=2)
    secrets = [{x.example(i).columns["secret"] for i in range(len(x))} for x in (train, validation)]
    assert (len(train), len(validation), secrets[0] & secrets[1]) == (8, 2, set())


def test_a_validation_file_that_overlaps_training_is_named(load):
    *_, notices = load(numbered(3), validation=[{"data_path": "rows.jsonl"}])
    assert "3 of the 3 validation prompts are in the training data" in notices[0]


def test_generated_puzzles_have_distinct_seeds_that_more_rows_extend(load):
    def seeds(prompts):
        return [prompts.example(i).columns["seed"] for i in range(len(prompts))]

    entry = {"dataset_name": "sliding_puzzle", "env_name": "sliding_puzzle_game", "rows": 50}
    train, validation, _ = load(more=[entry], validation=[entry], **entry)
    longer, other = load(**entry | {"rows": 51}).train, load(run_seed=1, **entry).train
    assert len({*seeds(train), *seeds(validation), *seeds(other)}) == 200
    assert seeds(longer)[:50] == seeds(train)[:50]
    assert len({*map(digest_rows, (longer, other, load(**entry).train))}) == 3


def gym_row(given, **more):
    return {"responses_create_params": {"input": given, **more}}


def test_gym_rows_stay_as_they_are_and_are_fingerprinted_whole(load):
    rows = [gym_row("a") | {"truth": None}, gym_row([say("user", "b")]) | {"id": 1}]
    train = load(rows, env_name="nemo_gym").train
    assert [train.example(i).columns for i in range(2)] == rows
    assert ids(train, 0) == [BOS, USER, *b"a", EOS, ASSISTANT]
    rows[0]["responses_create_params"]["tools"] = []
    assert digest_rows(load(rows, env_name="nemo_gym").train) != digest_rows(train)


def test_a_gym_rows_items_become_a_conversation(load):
    items = [
        say("developer", "Be brief"),
        say("user", [{"type": "input_text", "text": "Rain?"}]),
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "name": "look", "arguments": "{}", "call_id": "1"},
        {"type": "function_call_output", "output": "wet", "call_id": "1"},
    ]
    train = load([gym_row(items, instructions="Help"), gym_row([])], env_name="nemo_gym").train
    assert train.messages(0) == [
        *(say("system", "Help\nBe brief"), say("user", "Rain?")),
        *(say("assistant", "look({})"), say("user", "wet")),
    ]
    assert [message["role"] for message in train.messages(1)] == ["user"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW, "the columns .'input', 'output'"),
        ({"responses_create_params": "{}"}, "'{}' there"),
        ({"responses_create_params": {"messages": []}}, "no input among .'messages'"),
        (gym_row(7), "7 there"),
        (gym_row(["a"]), "write 'a' in input as"),
        (gym_row([say("human", "a")]), "the role 'human' is not"),
        (gym_row([say("user", [{"type": "input_image"}])]), "Only text"),
        (gym_row("a", temperature=float("nan")), "cannot be sent"),
        (gym_row("a") | {"truth": "\ud83d"}, "cannot be sent"),
    ],
)
def test_a_bad_gym_row_is_refused_at_its_line(load, row, message):
    with pytest.raises(InputError, match=rf"rows.jsonl, line 2: .*{message}"):
        load([gym_row("a"), row], env_name="nemo_gym")


GYM = GSM8K.parent / "gym"


@pytest.mark.skipif(not GYM.is_dir(), reason="NeMo Gym's rows are not in ../shared")
@pytest.mark.parametrize("name", ["workplace_assistant", "example_single_tool_call"])
def test_gyms_own_rows_load(load, name):
    path = GYM / f"{name}.jsonl"
    train = load(data_path=str(path), dataset_name="NemoGymDataset", env_name="nemo_gym").train
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [train.example(i).columns for i in range(len(train))] == rows
