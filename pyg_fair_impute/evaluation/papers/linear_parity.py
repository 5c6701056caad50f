"""The effect of a shift to ε = 0 on a linear model, on each real graph at 50% missing."""

from pyg_fair_impute.evaluation.papers import experiments, tables
from pyg_fair_impute.evaluation.papers.run import CUTS, GRAPH_TITLES, REAL_DATASETS, Run


def run_experiments(run: Run) -> None:
    for name in run.get_graph_names(*REAL_DATASETS):
        rows = experiments.run_parity_sweep(run, name)
        run.write_report(
            f"parity-{name}",
            f"## A linear model at 50% missing: {GRAPH_TITLES[name]}",
            tables.describe_sweep(rows),
            *(
                f"{tables.CUT_TITLES[cut]}\n\n{tables.format_real_table(rows, '', cut)}"
                for cut in CUTS
            ),
        )
