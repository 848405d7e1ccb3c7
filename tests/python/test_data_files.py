import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from samestep._data.files import read_rows
from samestep._errors import InputError

ROWS = [{"q": 'Café, "x";\ny', "a": "007"}, {"q": "2+2", "a": "4"}]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)
JSONL = f"{FIRST}\n{SECOND}\n"
CELL = '"Café, ""x"";\ny"'
CSV = f"q,a\n{CELL},007\n2+2,4\n"

SAVED = {
    "plain.jsonl": JSONL,
    "blank-lines.jsonl": f"\n{FIRST}\n  \n{SECOND}",
    "joined.jsonl": f"\ufeff{FIRST}\n\ufeff{SECOND}\n",
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "indented.json": json.dumps(ROWS, indent=2),
    "json.txt": JSONL,
    "plain.CSV": CSV,
    "semicolons.csv": f"sep=;\nq;a\n{CELL};007\n;\n2+2;4\n",
    "titled.csv": f"Homework, week 1\n\n{CSV}",
    "spaced.csv": f"q, a\n{CELL}, 007\n2+2, 4\n",
    "indexed.csv": f",q,a,\n0,{CELL},007,\n1,2+2,4,\n",
    "joined.csv": f"q,a\n{CELL},007\nq,a\n2+2,4\n",
    "plain.tsv": f"q\ta\n{CELL}\t007\n2+2\t4\n",
    "table.txt": f"q\ta\n{CELL}\t007\n2+2\t4\n",
}
ENCODINGS = {
    "utf-8": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(path):
    return list(read_rows(path, ["q"]).rows)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, encoding):
    path = tmp_path / (name + ".gz" * (encoding == "gzip"))
    path.write_bytes(ENCODINGS[encoding](SAVED[name]))
    assert [row for _, row in read(path)] == ROWS


def test_parquet(tmp_path):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    (tmp_path / "rows.parquet.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read(path) == read(tmp_path / "rows.parquet.gz") == [(1, ROWS[0]), (2, ROWS[1])]


@pytest.mark.parametrize(
    ("name", "lines"),
    [("blank-lines.jsonl", [2, 4]), ("indented.json", [2, 6]), ("titled.csv", [4, 6])],
)
def test_rows_know_their_lines(tmp_path, name, lines):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert [line for line, _ in read(tmp_path / name)] == lines


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("lines", [1, 2047, 4095])  # The longer two end where a read may end.
def test_a_bad_byte_is_found_on_its_line_among_carriage_returns(tmp_path, pack, lines):
    (tmp_path / "mac.csv").write_bytes(pack(b"q\r" + b"a\r" * lines + b"\xe9a\r"))
    with pytest.raises(InputError, match=f"line {lines + 2}: not UTF-8"):
        read(tmp_path / "mac.csv")


def test_a_long_cell_is_read(tmp_path):
    (tmp_path / "long.csv").write_text("q\n" + "x" * 200_000)
    assert read(tmp_path / "long.csv") == [(2, {"q": "x" * 200_000})]


REFUSED = {
    "cut.jsonl": (b'{"q": 1}\n{"q": 2,\n{"q": 3}\n', "line 2: not valid JSON"),
    "quotes.json": (b"[\n{\n'q': 1}]", "line 3: not valid JSON"),
    "cut.json": (b'[{"q": 1},\n{"q": 2}', "line 2: the array never closes"),
    "strings.jsonl": (b'{"q": 1}\n"2+2"\n', "line 2: write each row as"),
    "deep.jsonl": (b'{"q": ' + b"[" * 100_000, "line 1: the row nests more than"),
    "latin.csv": ("q\na\nCafé\n".encode("cp1252"), "line 3: not UTF-8"),
    "comma.csv": (b"q,a,\n1,2\nwell, what?,3\n", "line 3: 3 cells under 2 headings"),
    "quote.csv": (b'q,a\n1,2\n"open,3\n4,5\n', "line 3: unexpected end of data"),
    "twice.csv": (b"q,a,a\n1,2,3\n", "line 1: two columns are called 'a'"),
    "headless.csv": (b"2+2,4\n", "no header names the column 'q'"),
    "digits.jsonl": (b'{"q": ' + b"9" * 5000 + b"}", "line 1: a number is too long"),
    "rows.jsonl.xz": (lzma.compress(JSONL.encode()), "not by gzip"),
    "half.jsonl": (JSONL.encode("utf-16")[:-1] + b"\xdc", "cannot be read"),
    "book.xlsx": (b"PK\x03\x04rest", "Save it as CSV"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "cannot be read"),
    "text.parquet": (JSONL.encode(), "cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name):
    content, message = REFUSED[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)
