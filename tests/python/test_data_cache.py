"""A large dataset's prompts are prepared once, on several cores, and are the same as ever."""

import json

import pytest
from tiny_tokenizer import write_tokenizer

from samestep import InputError
from samestep._core.paths import find_path
from samestep._data import load_splits, prompts, sources, workers
from samestep._run.identity.rows import digest_rows
from samestep._text import Text

ROWS = [{"input": f"{i % 37} {'?' * (i % 37)}", "output": str(i)} for i in range(60)]
ROWS[7] |= {"tools": "none", "level": 3}


@pytest.fixture
def load(tmp_path):
    write_tokenizer(tmp_path / "model")

    def load(rows=ROWS, limit=30, template="default", **entry):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
        entry |= {"data_path": str(path), "split_validation_size": 5}
        text = Text(tmp_path / "model", template)
        data = {"train": [entry], "validation": []}
        splits = load_splits(data, text, max_prompt_tokens=limit, seed=1, locate=find_path)
        return splits.notices, [
            (
                digest_rows(x),
                x.tokens.tolist(),
                x.offsets.tolist(),
                [*map(x.example, range(len(x)))],
            )
            for x in (splits.train, splits.validation)
        ]

    return load


@pytest.fixture
def as_large(monkeypatch):
    return lambda: monkeypatch.setattr(sources, "_CACHED_BYTES", 0)


def test_a_restart_reads_and_encodes_no_row(load, as_large, monkeypatch, token_cache):
    plain = load(repeat=2)
    assert len(plain[0]) >= 3 and not token_cache.exists()
    as_large()
    assert load(repeat=2) == plain
    for damaged in ("*.npy", "rows"):
        for path in token_cache.rglob(damaged):
            path.write_bytes(path.read_bytes()[:-1])
        assert load(repeat=2) == plain
    monkeypatch.delattr(sources.Source, "_read")
    monkeypatch.delattr(prompts, "_encode_batch")
    assert load(repeat=2) == plain


@pytest.mark.parametrize(
    "change",
    [{"rows": ROWS[1:]}, {"limit": 20}, {"template": None}, {"seed": 5}, {"input_key": "output"}],
    ids=lambda change: next(iter(change)),
)
def test_nothing_stale_is_read(load, as_large, change):
    wanted = load(**change)
    as_large()
    assert load() != wanted == load(**change)


def test_children_encode_as_one_process_does(load, monkeypatch):
    alone = load()
    monkeypatch.setattr(workers, "_BATCH_ROWS", 6)
    monkeypatch.setattr(workers, "_BATCHES_ALONE", 1)
    assert load() == alone
    failing = "{{ raise_exception('no') if messages[0].content.startswith('30 ') else 'a' }}"
    with pytest.raises(InputError, match="line 31: the chat template failed"):
        load(template=failing)


def test_another_users_cache_is_not_used(load, as_large, monkeypatch, token_cache, capsys):
    plain = load()
    as_large()
    monkeypatch.setattr("os.getuid", lambda: 12345)
    assert load() == plain and not [*token_cache.rglob("*.npy")]
    assert "belongs to another user" in capsys.readouterr().err
