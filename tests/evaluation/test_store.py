import json
from pathlib import Path

import pytest

from pyg_fair_impute.evaluation import read_sweep, summarize
from pyg_fair_impute.evaluation.store import open_store

# Written by release 0.1.0. Never regenerate it: every later release must still open it.
VERSION_1_PATH = Path(__file__).parents[1] / "stored/sweep_version_1.jsonl"
HEADER, FIRST_ROW, *_ = VERSION_1_PATH.read_bytes().splitlines(keepends=True)
SETTINGS = json.loads(HEADER)["settings"]


def test_reads_version_1_file():
    rows = read_sweep(VERSION_1_PATH)
    assert len(rows) == 8
    assert rows.attrs["settings"]["epsilons"] == [None, 0.0]
    first_row = rows.iloc[0]
    assert (first_row.dataset, first_row.rate, first_row.imputer) == (
        "sbm",
        "0: 0.2, 1: 0.6",
        "mean",
    )
    assert (first_row.model, first_row.cut, first_row.seed, first_row.rate_1) == (
        "linear",
        "argmax",
        0,
        0.6,
    )
    assert first_row.auc == json.loads(FIRST_ROW)["auc"]
    assert rows.epsilon.isna().tolist() == [True, False] * 4
    assert summarize(rows).failed.tolist() == [0, 0, 0, 2]


def test_file_with_only_a_truncated_row_reads_as_empty(tmp_path):
    (tmp_path / "rows").write_bytes(HEADER + FIRST_ROW[:-1])
    assert read_sweep(tmp_path / "rows").seed.tolist() == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name,age\nann,30\n", "not a sweep's file"),
        (b"my notes, with no newline", "not a sweep's file"),
        (b"\xff\xfe\n[1]\n", "not a sweep's file"),
        (HEADER.replace(b'"version": 1', b'"version": 2'), "upgrade"),
        (HEADER + FIRST_ROW[:40] + b"\n" + FIRST_ROW, "damaged.*line 2"),
        (HEADER + FIRST_ROW + FIRST_ROW, "doubled.*line 3"),
    ],
    ids=["csv", "text", "binary", "newer_version", "corrupt_row", "duplicate_row"],
)
def test_invalid_file_raises_and_is_not_modified(content, message, tmp_path):
    path = tmp_path / "rows"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_sweep(path)
    with pytest.raises(ValueError, match=message), open_store(path, SETTINGS):
        pass
    assert path.read_bytes() == content


def test_concurrent_writer_raises(tmp_path):
    path = tmp_path / "rows"
    with open_store(path, SETTINGS) as store:
        store.append_row(json.loads(FIRST_ROW))
        with pytest.raises(ValueError, match="Another sweep"), open_store(path, SETTINGS):
            pass
        assert len(read_sweep(path)) == 1
