import re

import pandas as pd
import pytest

from pyg_fair_impute import GlobalMean
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.evaluation import read_sweep
from pyg_fair_impute.evaluation.papers import command, experiments, published, tables
from pyg_fair_impute.evaluation.papers.run import REAL_DATASETS, Run
from pyg_fair_impute.evaluation.papers.sizes import NiftySize, RunSize, TableSize

USER_MODULE_SOURCE = """
import torch
from pyg_fair_impute.datasets import two_group_sbm

graph = two_group_sbm(80, num_features=3)
graph.x = torch.cat([graph.x, graph.sens[:, None]], 1)

def fill_zeros(data):
    return data.update({"x": data.x.nan_to_num()})
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Return a function that runs the command at a tiny size, on synthetic graphs only."""
    pair_table = TableSize(((0.3, 0.7),), 2, (0.0, None), 1)
    size = RunSize(
        sbm_node_count=60,
        figure_seed_count=1,
        tables={"sizes": TableSize((0.5,), 2, (0.0, None), 1)}
        | dict.fromkeys(["links", "german", "credit"], pair_table),
        nifty=dict.fromkeys(REAL_DATASETS, NiftySize(("gcn",), 2, (0.0, 0.5), 1, 2)),
        parity_seed_count=1,
    )
    monkeypatch.setitem(command.SIZES, "quick", size)
    monkeypatch.setattr(experiments, "HEATMAP_RATES", (0.1, 0.5))
    monkeypatch.setattr(experiments, "LEVELS", (0.3, 0.7))
    for name in REAL_DATASETS:
        monkeypatch.setitem(REAL_DATASETS, name, lambda root, include_sens: [two_group_sbm(80)])
    (tmp_path / "user_module.py").write_text(USER_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        command.main(arguments)
        return tmp_path / "results" / "quick"

    return run_main


def read_table_row(path, prefix):
    """Return the cells of the first Markdown table row that starts with ``prefix``."""
    matches = [text for text in path.read_text("utf-8").splitlines() if text.startswith(prefix)]
    return [cell.strip() for cell in matches[0].split("|")[1:-1]]


@pytest.mark.slow
def test_appendix_gives_every_table_and_figure(run_command):
    output_directory = run_command("appendix", "--imputer", "user_module:fill_zeros")
    numbers = [re.fullmatch(r"figure-(\d+)", path.stem) for path in output_directory.glob("*.png")]
    assert sorted(int(match[1]) for match in numbers if match) == list(range(2, 13))
    assert len(list(output_directory.glob("figure-own-*.png"))) == 3

    rows = read_sweep(output_directory / "table-credit.jsonl")
    selected_rows = rows.query(
        "imputer == 'FP paper' and epsilon == 0 and model == 'mlp' and cut == 'argmax'"
    )
    cells = read_table_row(output_directory / "table-credit.md", "| mlp | FP paper | 0 |")
    parity = selected_rows.statistical_parity
    assert cells[6] == f"{parity.mean():.3f} ± {parity.std():.3f} [0.085]"
    assert cells[4] == f"{selected_rows.auc.mean():.3f} ± {selected_rows.auc.std():.3f}"
    assert "[" not in "".join(
        read_table_row(output_directory / "table-credit.md", "| mlp | FP default | 0 |")
    )
    assert rows.group_accuracy.isna().all()
    assert (
        read_table_row(
            output_directory / "table-sizes.md", "| user\\_module:fill\\_zeros | none |"
        )[2]
        == "1.000 ± 0.000"
    )
    assert read_table_row(output_directory / "table-links.md", "| GR paper | none |")[-1].endswith(
        "[0.921]"
    )

    fingerprint = rows.attrs["settings"]["imputers"]["FP paper"]
    for option in ("normalization='sym'", "num_iterations=40", "projection='each_step'"):
        assert option in fingerprint


@pytest.mark.slow
def test_nifty_gives_its_tables_and_the_lambda_sweep(run_command):
    output_directory = run_command("nifty")
    assert read_table_row(output_directory / "nifty-german.md", "| nifty-gcn |")[2].endswith(
        "[0.824]"
    )
    assert read_table_row(output_directory / "nifty-credit.md", "| nifty-gcn |")[-1] == "n/a"
    assert (output_directory / "lambda.png").stat().st_size > 5000


def test_graph_option_replaces_real_graphs(run_command):
    output_directory = run_command("nifty", "--graph", "user_module:graph")
    assert "±" in read_table_row(output_directory / "nifty-own.md", "| nifty-gcn |")[-1]
    run_command("parity", "--graph", "user_module:graph")
    assert read_table_row(output_directory / "parity-own.md", "| linear | FP default | 0 |")
    assert not list(output_directory.glob("*german*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parity", "--imputer", "user_module:absent"], "cannot be imported"),
        (["parity", "--graph", "user_module:fill_zeros"], "must name a Data"),
        (["nifty", "--imputer", "user_module:fill_zeros"], "impute nothing"),
    ],
)
def test_invalid_arguments_exit_with_error_message(arguments, message, run_command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_command(*arguments)
    assert exit_info.value.code
    assert message in capsys.readouterr().err


def test_published_value_lookup():
    assert published.get_appendix_value("sizes", "GM", None, "missing_error") == 1
    assert published.get_appendix_value("german", "NM", 0.025, "equal_opportunity", "gcn") == 0.013
    assert (
        published.get_appendix_value("credit", "GR paper", 0.05, "equal_opportunity", "linear")
        == 0.048
    )
    assert published.get_appendix_value("german", "NM", 0.0, "accuracy", "gcn") is None


def test_table_escapes_names_and_marks_failed_rows(tmp_path):
    run = Run(command.SIZES["quick"], tmp_path, tmp_path)
    graphs, imputers = {"g": two_group_sbm(80)}, {"<b>a|b": GlobalMean()}
    rows = run.run_sweep(
        "rows", graphs, imputers, rates=[0], epsilons=[0], seeds=[0], progress=False
    )
    assert pd.notna(rows.error[0])
    last_line = tables.format_real_table(rows, "", "argmax").splitlines()[-1]
    assert last_line == r"| linear | \<b\>a\|b | 0 |" + " failed |" * 5
    assert "Failed: 1" in tables.describe_sweep(rows)
