"""Rows for SFT and DPO: their shapes, what is skipped, and the cache of their tokens."""

import json

import pytest
from tiny_tokenizer import CHAT_TEMPLATE, write_tokenizer

from samestep import InputError
from samestep._data import workers
from samestep._data.demonstrations import tokenising
from samestep._recipe import load
from samestep._run.preparation import load_data, load_text

Q, A, B = (
    {"role": role, "content": text}
    for role, text in (("user", "q"), ("assistant", "a"), ("assistant", "b"))
)
ASKED = "<|bos|><|user|>q$<|assistant|>"


@pytest.fixture
def read(tmp_path):
    write_tokenizer(tmp_path / "model")

    def read(objective, rows, *overrides, file="rows.jsonl"):
        lines = rows if isinstance(rows, str) else "".join(json.dumps(x) + "\n" for x in rows)
        (tmp_path / file).write_text(lines)
        path = tmp_path / "recipe.yaml"
        policy = {"model_name": str(tmp_path / "model")}
        path.write_text(
            json.dumps({objective: {}, "policy": policy, "data": {"train": {"data_path": file}}})
        )
        recipe = load(path, overrides)
        read.text = load_text(recipe)
        return load_data(recipe, read.text)

    return read


def shown(read, splits, index=0):
    """Each sequence, with [ ] around what is trained on and $ for EOS."""

    def token(id_):
        text = read.text.decode([max(id_, ~id_)], keep_special=True).replace("<|endoftext|>", "$")
        return f"[{text}]" if id_ < 0 else text

    return ["".join(map(token, ids)).replace("][", "") for ids in splits.train.sequences(index)]


SFT_SHAPES = [
    ({"messages": [Q, A]}, f"{ASKED}[a$]"),
    ({"messages": [Q, A], "prompt": "other", "answer": "7"}, f"{ASKED}[a$]"),
    ({"messages": [Q, A, Q]}, f"{ASKED}[a$]"),
    ({"messages": [Q, A, Q, B]}, f"{ASKED}[a$]<|user|>q$<|assistant|>[b$]"),
    ({"messages": [B, Q, A]}, "<|bos|><|assistant|>b$<|user|>q$<|assistant|>[a$]"),
    ({"prompt": [Q, A, Q], "completion": [B]}, f"{ASKED}a$<|user|>q$<|assistant|>[b$]"),
    ({"prompt": "q", "completion": "a"}, f"{ASKED}[a$]"),
    ({"Question": "q", "Answer": 7}, f"{ASKED}[7$]"),
    (
        {"instruction": "q", "input": "r", "output": "a", "text": "all of it"},
        "<|bos|><|user|>q\n\nr$<|assistant|>[a$]",
    ),
    (
        {
            "system": "s",
            "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}],
        },
        "<|bos|><|system|>s$<|user|>q$<|assistant|>[a$]",
    ),
    ({"text": "abc"}, "a[bc$]"),
]


@pytest.mark.parametrize(("row", "wanted"), SFT_SHAPES)
def test_the_shapes_of_sft_rows(read, row, wanted):
    assert shown(read, read("sft", [row])) == [wanted]


RANKED = [{"rank": 1, "completion": [B]}, {"rank": 0, "completion": [A]}]


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, ""),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, ""),
        ({"chosen": [Q, A], "rejected": [Q, B]}, ""),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, ""),
        ({"ask": "q", "x": "a", "y": "b"}, "prompt_key=ask chosen_key=x rejected_key=y"),
        ({"context": [Q], "completions": RANKED}, "dataset_name=PreferenceDataset"),
        (
            {"context": [Q], "response1": "b", "response2": "a", "overall_preference": 2},
            "dataset_name=HelpSteer3",
        ),
        (
            {"context": [Q], "response1": "a", "response2": "b", "overall_preference": -1},
            "dataset_name=HelpSteer3",
        ),
    ],
)
def test_the_shapes_of_dpo_rows(read, row, overrides):
    splits = read("dpo", [row], *(f"data.train.{each}" for each in overrides.split()))
    assert shown(read, splits) == [f"{ASKED}[a$]", f"{ASKED}[b$]"]


def test_plain_pairs_share_their_beginning(read):
    assert shown(read, read("dpo", [{"chosen": "q: a", "rejected": "q: b"}])) == [
        "q: [a$]",
        "q: [b$]",
    ]


def test_a_row_sets_the_templates_variables(read, tmp_path):
    (tmp_path / "moody.jinja").write_text("{{ mood }}:" + CHAT_TEMPLATE)
    settings = (
        f"policy.tokenizer.chat_template={tmp_path / 'moody.jinja'}",
        "policy.tokenizer.chat_template_kwargs={mood: calm}",
    )
    given = [{"mood": "glad"}, '{"mood": "sad"}', {"mood": None}, None, {"mood": "<|bos|>"}]
    rows = [{"messages": [Q, A], "chat_template_kwargs": each} for each in given]
    splits = read("sft", rows, *settings)
    for index, mood in enumerate(["glad", "sad", "calm", "calm", "<|bos|>"]):
        assert shown(read, splits, index) == [f"{mood}:{ASKED}[a$]"]
        assert splits.train.sequences(index)[0].count(257) == 1  # The row's is only text.
    pair = {"prompt": "q", "chosen": "a", "rejected": "b", "chat_template_kwargs": given[0]}
    assert shown(read, read("dpo", [pair], *settings))[1] == f"glad:{ASKED}[b$]"
    for wrong in ("no thinking", {"messages": []}, "{mood"):
        with pytest.raises(InputError, match=r"line 1: .*chat_template_kwargs"):
            read("sft", [rows[0] | {"chat_template_kwargs": wrong}], *settings)


def test_squad_and_the_prompt_files(read, tmp_path):
    row = {"context": "c", "question": "q", "answers": {"text": ["a", "b"]}}
    (tmp_path / "prompt.txt").write_text("<|bos|>{}?")
    splits = read(
        "sft", [row], "data.train.dataset_name=squad", "data.train.prompt_file=prompt.txt"
    )
    assert shown(read, splits) == ["<|bos|><|system|>c$<|user|><|bos|>q?$<|assistant|>[a$]"]
    assert splits.train.sequences(0)[0].count(257) == 2


def test_only_the_final_message_and_a_table(read):
    splits = read("sft", [{"messages": [Q, A, Q, B]}], "sft.only_unmask_final=true")
    assert shown(read, splits) == [f"{ASKED}a$<|user|>q$<|assistant|>[b$]"]
    assert shown(read, read("sft", "\ufeffprompt;completion\r\nq;a\r\n", file="rows.csv")) == [
        f"{ASKED}[a$]"
    ]


@pytest.mark.parametrize(
    ("objective", "row", "problem"),
    [
        ("sft", {"prompt": "q"}, "no column 'completion' .* Set output_key"),
        ("sft", {"prompt": "q", "completion": " "}, "the reply in column 'completion' is empty"),
        ("sft", {"ask": "q"}, "Set input_key"),
        ("sft", {"messages": [A]}, "no message of the assistant's follows a user's"),
        ("sft", {"messages": json.dumps([Q, A])}, "written out as text"),
        ("dpo", {"prompt": "q", "chosen": "a"}, "no column 'rejected'"),
        ("dpo", {"chosen": [Q, A], "rejected": [Q | {"content": "r"}, B]}, "begin differently"),
    ],
)
def test_a_bad_row_is_named(read, objective, row, problem):
    good = {"prompt": "q", "completion": "a", "chosen": "a", "rejected": "b"}
    with pytest.raises(InputError, match=rf"rows.jsonl, line 2: .*{problem}"):
        read(objective, [good, row])


def test_long_rows_and_ties_are_counted(read):
    rows = [{"prompt": "q", "chosen": "a", "rejected": x} for x in ("b", "b" * 9, "a", "b" * 2**21)]
    splits = read("dpo", rows, "policy.max_total_sequence_length=14")
    assert len(splits.train) == 1
    assert splits.notices[0].startswith("Skipped 2 of 4 rows for being longer than 14 tokens")
    assert splits.notices[0].endswith("line 4.")
    assert "prefer neither" in splits.notices[1] and splits.notices[1].endswith("line 3.")
    assert len(read("dpo", rows, "policy.max_total_sequence_length=15").train) == 2
    with pytest.raises(InputError, match="every row is longer than 3 tokens; the shortest has 7"):
        read("dpo", rows[:2], "policy.max_total_sequence_length=3")


def test_reasoning_that_the_template_drops_is_reported(read):
    rows = [{"messages": [Q, A | {"reasoning_content": "why"}]}, {"messages": [Q, A]}]
    [notice] = read("sft", rows).notices
    assert notice.startswith("1 rows have reasoning that the chat template leaves out")


def numbered(count):
    return [{"prompt": f"q{i // 2}", "completion": "a" * (i % 5 + 1)} for i in range(count)]


def test_a_held_out_question_is_not_trained_on(read):
    splits = read("sft", numbered(20), "data.train.split_validation_size=3")
    train, held_out = (
        {tuple(x for x in rows.sequences(i)[0] if x >= 0) for i in range(len(rows))}
        for rows in (splits.train, splits.validation)
    )
    assert (len(train), len(held_out)) == (7, 3) and not train & held_out


def everything(splits):
    return [splits.train.sequences(i) for i in range(len(splits.train))]


def test_rows_are_tokenised_once_unless_something_changes(read, monkeypatch, token_cache):
    batch, calls = tokenising.Tokeniser.batch, []
    monkeypatch.setattr(tokenising.Tokeniser, "batch", lambda *x: calls.append(1) or batch(*x))
    first = everything(read("sft", numbered(9)))
    assert everything(read("sft", numbered(9), "policy.max_total_sequence_length=99")) == first
    assert len(calls) == 1
    for name in ("tokens", "records"):
        [path] = token_cache.rglob(name)
        path.write_bytes(path.read_bytes()[:-4])
        assert everything(read("sft", numbered(9))) == first
    assert len(calls) == 3
    assert everything(read("sft", numbered(8))) == first[:8]
    assert everything(read("sft", numbered(9), "policy.tokenizer.chat_template=null")) != first
    assert everything(read("sft", numbered(9), "data.add_generation_prompt=false")) != first


def test_children_tokenise_as_one_process_does(read, monkeypatch):
    alone = everything(read("sft", numbered(50)))
    monkeypatch.setattr(workers, "_BATCH_ROWS", 4)
    monkeypatch.setattr(workers, "_BATCHES_ALONE", 1)
    assert everything(read("sft", numbered(51)))[:50] == alone
    with pytest.raises(InputError, match="line 6: there is no column"):
        read("sft", [*numbered(5), {"prompt": "q"}])


def test_a_cache_that_cannot_be_made_is_done_without(read, token_cache, capsys):
    token_cache.write_text("")
    assert shown(read, read("sft", [{"messages": [Q, A]}])) == [f"{ASKED}[a$]"]
    assert "Set HF_ASSETS_CACHE" in capsys.readouterr().err
