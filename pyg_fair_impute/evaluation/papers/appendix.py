"""Tables 3 to 7 and Figures 2 to 12 of the fair-imputation paper's appendix."""

from pyg_fair_impute.evaluation.papers import experiments, plots, tables
from pyg_fair_impute.evaluation.papers.run import CUTS, USER_GRAPH, Run

_TABLE_TITLES = {
    "sizes": "Table 3: synthetic graphs, over the groups' sizes",
    "links": "Table 4: synthetic graphs, over the link rates",
    "german": "Table 5: German",
    "credit": "Tables 6 and 7: Credit",
    USER_GRAPH: "Your graph, as in Table 5",
}
_IMPUTER_NAMES = {
    "FP": "feature propagation",
    "GR": "graph regularization",
    "NM": "neighbour mean",
    "GM": "global mean",
}
# Figure numbers in the paper. The global mean ignores the edges, so it has no link-rate figure.
_FIGURE_NUMBERS = {
    "rates": {"FP": 2, "GR": 5, "NM": 8, "GM": 11},
    "sizes": {"FP": 3, "GR": 6, "NM": 9, "GM": 12},
    "links": {"FP": 4, "GR": 7, "NM": 10},
}


def draw_figures(run: Run) -> None:
    """Save Figures 2 to 12, and the same plots for each of the user's imputers."""
    for variable, figure_numbers in _FIGURE_NUMBERS.items():
        rows = experiments.run_figure_sweep(run, variable)
        plot_specs = [
            (
                f"figure-{number}",
                f"Figure {number}: {_IMPUTER_NAMES[abbreviation]}",
                rows.imputer.isin(
                    [abbreviation, f"{abbreviation} paper", f"{abbreviation} default"]
                ),
            )
            for abbreviation, number in figure_numbers.items()
        ]
        plot_specs += [
            (f"figure-own-{index}-{variable}", name, rows.imputer == name)
            for index, name in enumerate(run.imputers, 1)
        ]
        for file_stem, title, row_mask in plot_specs:
            if variable == "rates":
                figure = plots.plot_heatmaps(rows[row_mask], title)
            else:
                figure = plots.plot_curves(rows[row_mask], variable, title)
            figure.savefig(run.output_directory / f"{file_stem}.png")


def write_table(run: Run, name: str) -> None:
    """Run the sweep of the table ``name``, and write it as Markdown."""
    if name in ("sizes", "links"):
        rows = experiments.run_synthetic_sweep(run, name)
        body = [tables.format_synthetic_table(rows, name)]
    else:
        rows = experiments.run_real_sweep(run, name)
        body = [
            f"{tables.CUT_TITLES[cut]}\n\n{tables.format_real_table(rows, name, cut)}"
            for cut in CUTS
        ]
        body.append("The linear model at each pair of missing rates:")
        body.append(tables.format_real_table(rows[rows.model == "linear"], "", "argmax", by="rate"))
    run.write_report(
        f"table-{name}",
        f"## {_TABLE_TITLES[name]}",
        f"{tables.describe_sweep(rows)} {tables.LEGEND}",
        *body,
    )


def run_experiments(run: Run) -> None:
    draw_figures(run)
    for name in ("sizes", "links", *run.get_graph_names("german", "credit")):
        write_table(run, name)
