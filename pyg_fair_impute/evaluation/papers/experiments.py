"""The sweeps that produce each table and figure."""

from itertools import product
from typing import Any

import pandas as pd

from pyg_fair_impute import FeaturePropagation, GlobalMean, GraphRegularization, NeighborMean
from pyg_fair_impute.data import get_node_sets, read_groups
from pyg_fair_impute.evaluation.grid import Transform
from pyg_fair_impute.evaluation.papers.run import CUTS, USER_GRAPH, Run
from pyg_fair_impute.evaluation.papers.sizes import LEVELS, NiftySize
from pyg_fair_impute.evaluation.recipe import Recipe
from pyg_fair_impute.evaluation.synthetic import Synthetic

APPENDIX_MODELS = ("linear", "mlp", "gcn")
# The paper has 36 pairs, and does not say which.
HEATMAP_RATES = (0.1, 0.26, 0.42, 0.58, 0.74, 0.9)

# The paper is about means, so every row has a linear projection. "default" is our default solve.
_SHIFT_OPTIONS: dict[str, Any] = {"projection": "once"}
# The paper does not limit the size of a correction.
_UNLIMITED_SHIFT: dict[str, Any] = {"max_shift": float("inf")}
_PAPER_OPTIONS = {
    "normalization": "sym",
    "num_iterations": 40,
    "projection": "each_step",
    **_UNLIMITED_SHIFT,
}


def build_imputers(run: Run) -> dict[str, Transform]:
    """Return the imputers to compare, including the user's.

    Each propagation appears twice: with the paper's procedure, and with our default solver.
    """
    return {
        "GM": GlobalMean(**_SHIFT_OPTIONS, **_UNLIMITED_SHIFT),
        "NM": NeighborMean(**_SHIFT_OPTIONS, **_UNLIMITED_SHIFT),
        "FP paper": FeaturePropagation(**_PAPER_OPTIONS),
        "FP default": FeaturePropagation(**_SHIFT_OPTIONS),
        "GR paper": GraphRegularization(**_PAPER_OPTIONS),
        "GR default": GraphRegularization(**_SHIFT_OPTIONS),
        **run.imputers,
    }


def run_synthetic_sweep(run: Run, name: str) -> pd.DataFrame:
    """Return the rows of Table 3 if ``name`` is ``"sizes"``, or of Table 4 if ``"links"``."""
    table = run.size.tables[name]
    methods = build_imputers(run)
    if name == "links":
        del methods["GM"]
    return run.run_sweep(
        f"table-{name}",
        _build_synthetic_graphs(run, name, table.settings),
        methods,
        epsilons=table.epsilons,
        models=APPENDIX_MODELS,
        seeds=range(table.seed_count),
        max_epochs=table.max_epochs,
        target="groups",
    )


def run_real_sweep(run: Run, name: str) -> pd.DataFrame:
    """Return the rows of Tables 5 to 7 for the graph ``name``."""
    table = run.size.tables["german" if name == USER_GRAPH else name]
    data = run.load_graph(name)
    rate_pairs: Any = table.settings
    labels = read_groups(get_node_sets(data)[0], "sens").labels
    if len(labels) != 2:
        raise ValueError(
            "The paper's missing rates are for two groups: merge them, or call sweep with other "
            f"rates (got {len(labels)})"
        )
    return run.run_sweep(
        f"table-{name}",
        {name: data},
        build_imputers(run),
        rates=[dict(zip(labels, pair, strict=True)) for pair in rate_pairs],
        epsilons=table.epsilons,
        models=APPENDIX_MODELS,
        cuts=CUTS,
        seeds=range(table.seed_count),
        max_epochs=table.max_epochs,
    )


def run_figure_sweep(run: Run, name: str) -> pd.DataFrame:
    """Return risk and α against ``"rates"``, ``"sizes"`` or ``"links"``, with graph settings."""
    rates: list[Any] = [0.5]
    if name == "rates":
        graphs = _build_synthetic_graphs(run, "sizes", (0.5,))
        rates = [{0: rate_r, 1: rate_q} for rate_r, rate_q in product(HEATMAP_RATES, repeat=2)]
    else:
        graphs = _build_synthetic_graphs(
            run, name, LEVELS if name == "sizes" else product(LEVELS, repeat=2)
        )
    seeds = range(run.size.figure_seed_count)
    rows = run.run_sweep(
        f"figures-{name}", graphs, build_imputers(run), rates=rates, models=(), seeds=seeds
    )
    settings = pd.DataFrame([vars(graph) for graph in graphs.values()], index=list(graphs))
    rows = rows.join(settings, on="dataset")
    return rows.assign(ratio=(rows.inter / rows.intra).round(6))


def run_nifty_sweep(run: Run, name: str) -> pd.DataFrame:
    """Return the rows that compare each encoder with and without NIFTY on the graph ``name``."""
    config = _get_nifty_size(run, name)
    models = [f"{family}-{encoder}" for encoder in config.encoders for family in ("plain", "nifty")]
    return _sweep_complete_graph(run, name, "nifty", ["gcn", *models], config.seed_count)


def run_lambda_sweep(run: Run, name: str) -> pd.DataFrame:
    """Return the rows of NIFTY-GIN for each λ on the graph ``name``."""
    config = _get_nifty_size(run, name)
    models = {
        str(weight): Recipe("nifty-gin", similarity_weight=weight) for weight in config.lambdas
    }
    rows = _sweep_complete_graph(run, name, "lambda", models, config.lambda_seed_count)
    return rows.assign(similarity_weight=rows.model.astype(float))


def _get_nifty_size(run: Run, name: str) -> NiftySize:
    return run.size.nifty["german" if name == USER_GRAPH else name]


def _sweep_complete_graph(
    run: Run, name: str, prefix: str, models: Any, seed_count: int
) -> pd.DataFrame:
    """Run a sweep with no missing values on the graph ``name``, with its group column in ``x``."""
    return run.run_sweep(
        f"{prefix}-{name}",
        {name: run.load_graph(name, include_sens=True)},
        {"none": None},
        rates=[0],
        models=models,
        cuts=CUTS,
        seeds=range(seed_count),
        max_epochs=_get_nifty_size(run, name).max_epochs,
    )


def _build_synthetic_graphs(run: Run, name: str, settings: Any) -> dict[str, Synthetic]:
    """Return a graph for each group fraction (``"sizes"``) or pair of link rates (``"links"``)."""
    num_nodes = run.size.sbm_node_count
    if name == "sizes":
        return {f"Q {fraction}": Synthetic(num_nodes, fraction, 0.5, 0.5) for fraction in settings}
    return {
        f"inter {inter}, intra {intra}": Synthetic(num_nodes, 0.5, intra, inter)
        for inter, intra in settings
    }


def run_parity_sweep(run: Run, name: str) -> pd.DataFrame:
    """Return a linear model's rows with and without ε = 0, at 50% missing under ``"once"``."""
    return run.run_sweep(
        f"parity-{name}",
        {name: run.load_graph(name)},
        {"FP default": FeaturePropagation(**_SHIFT_OPTIONS), **run.imputers},
        epsilons=(None, 0.0),
        cuts=CUTS,
        seeds=range(run.size.parity_seed_count),
    )
