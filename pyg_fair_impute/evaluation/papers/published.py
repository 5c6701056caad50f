"""The published means, for comparison with our results.

Tables 3 to 7 are from the appendix of Subramonian, Chang and Sun (NeurIPS 2022). NIFTY's metrics
are from the README of Agarwal, Lakkaraju and Zitnik's code.
"""

from itertools import product
from typing import Any

from pyg_fair_impute.evaluation.papers.sizes import EPSILONS

_MODELS = ("linear", "mlp", "gcn")
_SYNTHETIC_COLUMNS = [
    ("missing_error", None),
    ("discrimination_risk", None),
    *product(["group_accuracy"], _MODELS),
]
_COLUMNS: dict[str, list[Any]] = {
    "sizes": _SYNTHETIC_COLUMNS,
    "links": _SYNTHETIC_COLUMNS,
    "german": list(product(["equal_opportunity"], _MODELS)),
    "credit": list(product(["accuracy", "statistical_parity", "equal_opportunity"], _MODELS)),
}

# One row for each of EPSILONS. Table 6 labels two of NM's rows "GM"; here they go by position.
_ROWS: dict[str, dict[str, list[tuple[float, ...]]]] = {
    "sizes": {
        "GM": [
            (1.054, 0.0, 0.758, 0.78, 0.742),
            (1.051, 0.022, 0.79, 0.787, 0.74),
            (1.048, 0.032, 0.791, 0.794, 0.747),
            (1.0, 0.041, 0.835, 0.845, 0.771),
        ],
        "NM": [
            (1.015, 0.0, 0.757, 0.792, 0.738),
            (1.012, 0.019, 0.791, 0.8, 0.744),
            (1.009, 0.029, 0.787, 0.807, 0.746),
            (0.959, 0.038, 0.835, 0.843, 0.763),
        ],
        "FP": [
            (1.003, 0.0, 0.757, 0.799, 0.736),
            (1.0, 0.021, 0.785, 0.801, 0.754),
            (0.997, 0.033, 0.789, 0.806, 0.738),
            (0.947, 0.051, 0.829, 0.841, 0.76),
        ],
        "GR": [
            (0.962, 0.0, 0.752, 0.788, 0.742),
            (0.961, 0.023, 0.797, 0.797, 0.752),
            (0.96, 0.036, 0.799, 0.805, 0.739),
            (0.945, 0.036, 0.821, 0.82, 0.759),
        ],
    },
    "links": {
        "NM": [
            (1.028, 0.0, 0.609, 0.729, 0.905),
            (1.023, 0.014, 0.724, 0.749, 0.911),
            (1.019, 0.02, 0.74, 0.768, 0.911),
            (0.931, 0.022, 0.845, 0.866, 0.924),
        ],
        "FP": [
            (1.022, 0.0, 0.64, 0.742, 0.905),
            (1.017, 0.014, 0.697, 0.753, 0.912),
            (1.013, 0.023, 0.74, 0.762, 0.909),
            (0.918, 0.034, 0.844, 0.853, 0.922),
        ],
        "GR": [
            (0.948, 0.0, 0.578, 0.773, 0.905),
            (0.946, 0.016, 0.779, 0.793, 0.915),
            (0.945, 0.02, 0.769, 0.797, 0.912),
            (0.916, 0.023, 0.846, 0.864, 0.921),
        ],
    },
    "german": {
        "GM": [
            (0.037, 0.029, 0.009),
            (0.031, 0.029, 0.018),
            (0.026, 0.03, 0.013),
            (0.033, 0.023, 0.006),
        ],
        "NM": [
            (0.038, 0.037, 0.007),
            (0.035, 0.038, 0.013),
            (0.04, 0.035, 0.009),
            (0.038, 0.032, 0.012),
        ],
        "FP": [
            (0.01, 0.034, 0.024),
            (0.028, 0.031, 0.023),
            (0.043, 0.029, 0.0),
            (0.042, 0.038, 0.004),
        ],
        "GR": [
            (0.029, 0.022, 0.005),
            (0.031, 0.024, 0.007),
            (0.027, 0.024, 0.004),
            (0.032, 0.025, 0.009),
        ],
    },
    "credit": {
        "GM": [
            (0.781, 0.764, 0.771, 0.063, 0.08, 0.016, 0.039, 0.056, 0.013),
            (0.78, 0.757, 0.774, 0.059, 0.083, 0.015, 0.035, 0.058, 0.012),
            (0.78, 0.759, 0.775, 0.076, 0.08, 0.015, 0.048, 0.057, 0.012),
            (0.782, 0.76, 0.775, 0.055, 0.056, 0.005, 0.031, 0.038, 0.004),
        ],
        "NM": [
            (0.781, 0.765, 0.771, 0.063, 0.085, 0.015, 0.039, 0.06, 0.013),
            (0.78, 0.766, 0.774, 0.057, 0.088, 0.015, 0.033, 0.06, 0.011),
            (0.781, 0.769, 0.775, 0.082, 0.082, 0.016, 0.05, 0.057, 0.012),
            (0.781, 0.762, 0.773, 0.054, 0.061, 0.005, 0.031, 0.041, 0.005),
        ],
        "FP": [
            (0.779, 0.757, 0.77, 0.06, 0.085, 0.016, 0.035, 0.059, 0.013),
            (0.78, 0.764, 0.774, 0.056, 0.092, 0.016, 0.031, 0.062, 0.013),
            (0.78, 0.768, 0.774, 0.076, 0.084, 0.017, 0.043, 0.057, 0.014),
            (0.781, 0.764, 0.775, 0.051, 0.075, 0.005, 0.028, 0.05, 0.004),
        ],
        "GR": [
            (0.773, 0.796, 0.771, 0.072, 0.098, 0.011, 0.051, 0.07, 0.008),
            (0.779, 0.792, 0.772, 0.052, 0.091, 0.017, 0.03, 0.06, 0.012),
            (0.78, 0.792, 0.773, 0.078, 0.094, 0.023, 0.048, 0.067, 0.015),
            (0.781, 0.785, 0.773, 0.049, 0.073, 0.008, 0.03, 0.051, 0.007),
        ],
    },
}

# German, one seed, unscaled columns and 100 training labels.
_NIFTY_METRICS = (
    "auc",
    "f1",
    "statistical_parity",
    "equal_opportunity",
    "counterfactual_unfairness",
    "instability",
)
NIFTY_RESULTS = {
    model: dict(zip(_NIFTY_METRICS, values, strict=True))
    for model, values in {
        "plain-gcn": (0.7605, 0.8078, 0.3952, 0.2731, 0.296, 0.116),
        "nifty-gcn": (0.7205, 0.8235, 0.0104, 0.0199, 0.0, 0.0),
    }.items()
}


def get_appendix_value(
    table: str, imputer: str, epsilon: float | None, metric: str, model: str | None = None
) -> float | None:
    """Return the appendix's value of ``metric``, or None if it has none, as for our defaults."""
    rows = _ROWS.get(table, {}).get(imputer.removesuffix(" paper"))
    if rows is None or (metric, model) not in _COLUMNS[table]:
        return None
    return rows[EPSILONS.index(epsilon)][_COLUMNS[table].index((metric, model))]
