"""NIFTY's comparison of five encoders, and its sweep over λ."""

from pyg_fair_impute.evaluation.papers import experiments, plots, tables
from pyg_fair_impute.evaluation.papers.run import CUTS, GRAPH_TITLES, REAL_DATASETS, Run


def run_experiments(run: Run) -> None:
    lambda_rows_by_graph = {}
    for name in run.get_graph_names(*REAL_DATASETS):
        rows = experiments.run_nifty_sweep(run, name)
        lambda_rows = experiments.run_lambda_sweep(run, name)
        lambda_rows_by_graph[GRAPH_TITLES[name]] = lambda_rows
        run.write_report(
            f"nifty-{name}",
            f"## NIFTY: {GRAPH_TITLES[name]}",
            f"{tables.describe_sweep(rows)} {tables.LEGEND}",
            *(
                f"{tables.CUT_TITLES[cut]}\n\n{tables.format_encoder_table(rows, name, cut)}"
                for cut in CUTS
            ),
            f"NIFTY-GIN against λ. {tables.describe_sweep(lambda_rows)}",
            tables.format_encoder_table(lambda_rows, name, "argmax", first_heading="λ"),
        )
    plots.plot_lambda_sweep(lambda_rows_by_graph).savefig(run.output_directory / "lambda.png")
