"""Means and standard deviations of a sweep's metrics over seeds."""

from collections.abc import Sequence

import pandas as pd

from pyg_fair_impute.evaluation.masked_graph import METRIC_COLUMNS


def summarize(
    rows: pd.DataFrame,
    by: Sequence[str] = ("dataset", "rate", "imputer", "epsilon", "model", "cut"),
) -> pd.DataFrame:
    """Return each metric's mean over seeds, and its standard deviation as ``<metric>_std``.

    Settings that are not in ``by`` are first averaged within each seed, as in the paper's tables.
    ``seeds`` counts the seeds, and ``failed`` the rows with an ``error``. If any row failed, the
    metrics are NaN: a mean over the remaining rows would be optimistically biased.

    Args:
        rows: The result of :func:`sweep` or :func:`read_sweep`.
        by: The columns to group by.

    Example:
        >>> rows = pd.DataFrame({"model": "mlp", "seed": [0, 1], "auc": [0.5, 1.0], "error": None})
        >>> summarize(rows, ["model"]).round(2)
          model   auc  auc_std  seeds  failed
        0   mlp  0.75     0.35      2       0
    """
    by = [by] if isinstance(by, str) else list(by)
    if not by or "seed" in by or not {*by, "seed", "error"} <= set(rows):
        raise ValueError(
            f"by must name columns of a sweep's rows, other than 'seed': choose among "
            f"{list(rows)} (got {by})"
        )
    metric_names = [name for name in METRIC_COLUMNS if name in rows and rows[name].notna().any()]
    runs = rows.assign(failed=rows.error.notna()).groupby([*by, "seed"], dropna=False, sort=False)
    per_seed = runs[metric_names].mean().assign(failed=runs.failed.sum()).reset_index()
    groups = per_seed.groupby(by, dropna=False, sort=False)
    failure_counts = groups.failed.sum()
    columns = {}
    for name in metric_names:
        columns[name] = groups[name].mean().where(failure_counts == 0)
        columns[f"{name}_std"] = groups[name].std().where(failure_counts == 0)
    return pd.DataFrame({**columns, "seeds": groups.size(), "failed": failure_counts}).reset_index()
