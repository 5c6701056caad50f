import csv
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyg_fair_impute.cli import main
from pyg_fair_impute.cli.csv_file import CsvFile

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/applicants.csv"
SAMPLE_CSV = """\
id,sex,age,job,car,pay
007,f,30,clerk,TRUE,10.50
008,f,,cook,,12.25
009,m,41,,FALSE,
010,m,52,clerk,TRUE,20.00
011,f,29,clerk,TRUE,
012,m,,cook,TRUE,17.75
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(text, *options):
        """Run the command on ``text`` as in.csv, and return the content of out.csv."""
        Path("in.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        main(["in.csv", "out.csv", *map(str, options)])
        return Path("out.csv").read_bytes().decode(errors="replace")

    return run_command


def parse_cells(text):
    return [cell for row in csv.reader(io.StringIO(text)) for cell in row]


def parse_frame(text):
    return pd.read_csv(io.StringIO(text))


def test_example_meets_epsilon_and_preserves_known_cells(run_command, capsys):
    text = EXAMPLE_PATH.read_text()
    output = run_command(text, "--sens", "SEX", "--epsilon", "0.1", "--html", "audit.html")
    assert all(
        old in ("", new) for old, new in zip(parse_cells(text), parse_cells(output), strict=True)
    )
    original, filled = (
        parse_frame(content).drop(columns="applicant") for content in (text, output)
    )
    assert filled.notna().all(axis=None)
    for name in original.columns[original.isna().any()]:
        if original[name].dtype.kind == "f":
            gap = np.ptp(filled.groupby("sex")[name].mean()) / original[name].std(ddof=0)
        else:
            frequencies = pd.crosstab(filled["sex"], filled[name], normalize="index")
            gap = frequencies.diff().abs().max(axis=None)
            assert set(filled[name]) <= set(original[name])
        assert gap <= 0.1 + 0.01
    assert re.search("Skipped applicant.*an id", capsys.readouterr().out)
    assert "female" in Path("audit.html").read_text()


def test_summary_names_the_columns_that_epsilon_moved(run_command, capsys):
    rng = np.random.default_rng(0)
    sex = np.arange(200) % 2
    table = pd.DataFrame({"pay": rng.normal(sex), "age": rng.normal(size=200)}).round(3)
    table = table.mask(rng.random(table.shape) < 0.5)
    text = table.assign(sex=sex).to_csv(index=False)

    reference = parse_frame(run_command(text, "--sens", "sex", "--epsilon", 1000))
    assert "Epsilon moved no column" in capsys.readouterr().out
    change = parse_frame(run_command(text, "--sens", "sex", "--epsilon", 0.3)) - reference
    assert not change["age"].any()
    reported = re.search(r"moved 1 column, .*: pay \((.*) dev\.\)\.", capsys.readouterr().out)
    # Nothing predicts pay, so its residual deviation is about its standard deviation.
    expected = np.sqrt(np.square(change["pay"][table["pay"].isna()]).mean()) / table["pay"].std()
    assert float(reported[1]) == pytest.approx(expected, rel=0.1)


def test_default_epsilon_does_not_use_groups_that_differ_by_chance(run_command, capsys):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"pay": rng.normal(size=200).round(3)}).mask(rng.random((200, 1)) < 0.3)
    first, second = (
        parse_frame(run_command(table.assign(sex=sex).to_csv(index=False), "--sens", "sex"))
        for sex in rng.integers(2, size=(2, 200))
    )
    assert first["pay"].equals(second["pay"])
    assert capsys.readouterr().out.count("Epsilon moved no column") == 2


@pytest.mark.slow
def test_command_runs_as_module(tmp_path):
    (tmp_path / "in.csv").write_text("a;b\n1;x\n;x\n3;\n")
    process = subprocess.run(
        [sys.executable, "-m", "pyg_fair_impute", "in.csv", "out.csv"],
        cwd=tmp_path,
        capture_output=True,
    )
    assert process.returncode == 0
    assert b"Warning" not in process.stderr
    assert (tmp_path / "out.csv").read_text() == "a;b\n1;x\n2;x\n3;x\n"


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.translate(str.maketrans(",.", ";,")),
        lambda text: text.replace(",", ", "),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", ",\n").rstrip(),
        lambda text: "Staff, 2024\n\n" + text + "\n,,,,,\nSource: payroll\n",
        lambda text: "Staff,,,,,\n" + text.replace("010,", "id,sex,age,job,car,pay\n010,"),
        lambda text: text.replace("clerk", '"clerk, ""senior""\nor not"'),
        lambda text: text.replace("009,m", '"009","M"').replace("sex", " Sex "),
        lambda text: re.sub(r"(\d+\.\d+)", r"$\1", text),
    ],
)
def test_imputed_values_do_not_depend_on_csv_dialect(run_command, reformat):
    options = "--sens", "sex", "--keep", "id"
    assert run_command(reformat(SAMPLE_CSV), *options) == reformat(
        run_command(SAMPLE_CSV, *options)
    )


@pytest.mark.parametrize("marker", ["NA", "?", "n/a", "NULL", "NaN", '""'])
def test_default_markers_are_missing_values(run_command, marker):
    assert run_command(re.sub(r",(?=[,\n])", f",{marker}", SAMPLE_CSV)) == run_command(SAMPLE_CSV)


@pytest.mark.parametrize(
    ("column", "options", "expected"),
    [
        (["0.0", "25.5", "25.5"], ["--missing", "a=0"], "25.5"),
        (["-999", "-1.50", "-2.50"], ["--missing", "-999"], "-2.00"),
        (["-", "3", "５"], [], "4"),
        (["None", "Some", "Some"], [], "None"),
        (["NA", "EU", "EU"], ["--not-missing", "a=NA"], "NA"),
        (["", "red", "Red ", "RED.", "red", "blue", "blue", "blue"], [], "red"),
        (["", "00101", "00340", "00340"], [], "00340"),
        (["", "101", "340", "340"], ["--categorical", "a"], "340"),
        (["", *["101", "340", "340"] * 7], [], "340"),
        (["", '"1,000"', '"2,000.0"'], [], "1500"),
        (["", "10 %", "20 %"], [], "15 %"),
        (["", "2024-01-01", "2024-01-05"], [], "2024-01-03"),
        (["", "13/01/2024", "15/01/2024"], [], "14/01/2024"),
        (["", "01/02/2024", "03/02/2024"], ["--date-order", "dmy"], "02/02/2024"),
    ],
)
def test_imputed_value_has_column_format(run_command, column, options, expected):
    text = "a,b\n" + "".join(f"{cell},0\n" for cell in column)
    assert run_command(text, *options) == text.replace(f"\n{column[0]},", f"\n{expected},", 1)


def test_summary_lists_skipped_columns(run_command, capsys):
    table = pd.DataFrame({"row": range(30), "name": [f"N{i}" for i in range(30)], "empty": ""})
    table = table.assign(
        pay=[*range(29), "lots"], age=[None, *[20] * 29], sex=["?", *"fm" * 14, "f"]
    )
    assert parse_frame(run_command(table.to_csv(index=False), "--sens", "sex"))["age"][0] == 20
    stdout = capsys.readouterr().out
    for pattern in "row.*id", "name.*id", "empty.*30 missing", "pay.*'lots'.*line 31.*--missing":
        assert re.search(f"Skipped {pattern}", stdout)
    assert "Skipped sex, with 1 missing cell" in stdout


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (SAMPLE_CSV, ["--sens", "gender"], "no column 'gender'.*--sens.*'sex'"),
        (SAMPLE_CSV, ["--missing", "bmi=0"], "no column 'bmi'.*--missing"),
        ("a,b\n", [], "no rows"),
        ("", [], "is empty"),
        ("a,b\nkg,cm\n1,2\n3,4\n", [], "Line 2.*units"),
        ("1.5,2\n3,4\n,5\n", [], "holds values"),
        ("a,b;c\n1,2;3\n", [], "--sep"),
        ("a;b\n1.234;1\n;2\n", [], "'a', 1.234.*--decimal"),
        ("a,b\n01/02/2024,1\n,2\n", [], "--date-order"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", [], "Line 3.*3 cells"),
        ('a,b\n1,2\n3,"4\n5,6\n', [], "quote from line 3"),
        ("a,b\n1,é\n".encode("cp1252"), [], "--encoding"),
        ("n,a,b\nx,1,2\ny,3,\nx,1,5\nTotal,5,7\n", [], "Line 5.*totals"),
        ("s,a\nf,1\nf,\n", ["--sens", "s"], "from 2 to 64 groups"),
    ],
)
def test_invalid_input_exits_with_cause_and_no_output(run_command, text, options, message):
    with pytest.raises(SystemExit, match=message):
        run_command(text, *options)
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def test_output_has_input_encoding(run_command):
    run_command("a,b\né,1\n,2\n".encode("cp1252"), "--encoding", "cp1252")
    assert Path("out.csv").read_text("cp1252") == "a,b\né,1\né,2\n"


def test_suggested_epsilon_is_feasible(run_command):
    rows = "sex,a,b\nf,0,0\nf,0,1\nf,,2\nm,10,3\nm,10,4\n"
    with pytest.raises(SystemExit, match=r"column 'a'.*--epsilon 1.334 "):
        run_command(rows, "--sens", "sex", "--epsilon", "0.1")
    assert parse_cells(run_command(rows, "--sens", "sex", "--epsilon", "1.334"))[10] == "10"


def test_misspelled_group_is_reported_instead_of_larger_epsilon(run_command):
    rows = "sex,a\n" + "female,1\nfemale,\nmale,3\nmale,\nmale,1\nfemale,3\n" * 8 + "femal,9\n"
    with pytest.raises(SystemExit, match=r"group 'femal'.*misspelling") as exc_info:
        run_command(rows, "--sens", "sex", "--epsilon", "0.1")
    assert "or more" not in str(exc_info.value)
    assert ",\n" not in run_command(rows, "--sens", "sex", "--epsilon", "0.1", "--missing", "femal")


@pytest.mark.parametrize(
    "options", [["in.csv"], ["link.csv"], ["out.csv", "--sens", "sex", "--html", "./in.csv"]]
)
def test_input_is_never_overwritten(run_command, options):
    run_command(SAMPLE_CSV)
    Path("link.csv").hardlink_to("in.csv")
    with pytest.raises(SystemExit, match="would overwrite"):
        main(["in.csv", *options])
    assert Path("in.csv").read_text() == SAMPLE_CSV


def test_write_error_preserves_previous_output(run_command, monkeypatch):
    previous_output = run_command(SAMPLE_CSV)

    def raise_disk_full(*_):
        yield "partial"
        raise OSError("No space left")

    monkeypatch.setattr(CsvFile, "iter_output_text", raise_disk_full)
    with pytest.raises(SystemExit, match="No space"):
        run_command(SAMPLE_CSV)
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]
    assert Path("out.csv").read_text() == previous_output


@pytest.mark.parametrize(
    ("header", "id_format"), [("Target;Source\n", "u{}"), ("", "u{}"), ("from;to\n", "{}")]
)
def test_edges_determine_imputed_values(run_command, header, id_format):
    dorm = np.random.default_rng(0).choice(list("ABC"), 45)
    pairs = np.argwhere(np.triu(dorm[:, None] == dorm, 1))
    Path("e.csv").write_text(
        header + "".join(f"{id_format.format(a)};{id_format.format(b)}\n" for a, b in pairs)
    )
    text = "user,dorm\n" + "".join(f"u{i},{label * (i > 9)}\n" for i, label in enumerate(dorm))
    assert parse_frame(run_command(text, "--edges", "e.csv"))["dorm"].tolist() == dorm.tolist()
    Path("e.csv").write_text("source,target\nu1,u2\nu3,u99\n")
    with pytest.raises(SystemExit, match=r"Line 3 of e\.csv has the id 'u99'.*'user'"):
        run_command(text, "--edges", "e.csv")
