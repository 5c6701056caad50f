"""Applying ``--epsilon``, and diagnosing a value that is infeasible."""

from copy import copy
from math import inf

import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_fair_impute.cli.table import NO_GROUP
from pyg_fair_impute.data import get_node_sets, read_features, read_groups
from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.errors import InfeasibleError
from pyg_fair_impute.pipeline.messages import format_rounded_up
from pyg_fair_impute.report.subject import AuditSubject
from pyg_fair_impute.transforms.global_mean import GlobalMean
from pyg_fair_impute.transforms.imputer import Imputer

# A group is small if it has fewer rows than this, and at most this fraction of the largest group's.
_SMALL_GROUP_ROW_COUNT = 30
_SMALL_GROUP_FRACTION = 0.1


def impute_with_epsilon(
    data: Data, imputer: Imputer, epsilon: float | str, groups: pd.Series
) -> tuple[Tensor, AuditSubject]:
    """Return the imputed ``x`` under ``epsilon``, and the input for its audit.

    A numeric ``epsilon`` does not apply to a complete column, which has no value to correct.
    """
    column_epsilons = [
        epsilon if has_missing or epsilon == "observed" else inf
        for has_missing in data.x.isnan().any(0).tolist()
    ]
    options = {"epsilon": column_epsilons, "epsilon_unit": "std", "unknown_group": NO_GROUP}
    # Feasibility does not depend on the imputer, so it is checked with the fastest one.
    if epsilon != "observed":
        _require_feasible(data, GlobalMean(**options), groups)  # type: ignore[arg-type]
    imputer = imputer.with_options(**options)
    (nodes,) = get_node_sets(data)
    subject = AuditSubject(
        imputer, read_features(nodes), read_groups(nodes, "sens", NO_GROUP), None
    )
    return subject.shared_estimate.apply_epsilon(imputer.epsilon)[0], subject


def find_small_groups(groups: pd.Series) -> pd.Series:
    """Return the sizes, indexed by label, of the groups that are small enough to be typos."""
    sizes = groups[groups != NO_GROUP].value_counts()
    return sizes[(sizes < _SMALL_GROUP_ROW_COUNT) & (sizes <= _SMALL_GROUP_FRACTION * sizes.max())]


def format_groups(sizes: pd.Series) -> str:
    return f"the {format_list('group', sizes.index.tolist())}, with {sizes.sum():,} of the rows"


def _require_feasible(data: Data, imputer: Imputer, groups: pd.Series) -> None:
    """Raise ``ValueError`` if ε is infeasible, naming the small groups if they are the cause."""
    error = _find_infeasibility(data, imputer)
    if error is None:
        return
    min_epsilon = max(error.min_epsilon)
    columns = format_list("column", [data.feature_names[index] for index in error.columns])
    small_groups = find_small_groups(groups)
    if len(small_groups):
        without_small_groups = copy(data)
        without_small_groups.sens = groups.mask(groups.isin(small_groups.index), NO_GROUP).tolist()
        remaining_error = _find_infeasibility(without_small_groups, imputer)
        if remaining_error is None or max(remaining_error.min_epsilon) < 0.99 * min_epsilon:
            raise ValueError(
                f"--epsilon cannot be met in {columns} because of {format_groups(small_groups)}. "
                "If that is a misspelling, correct it. Otherwise merge it with another group, or "
                f"put its rows in no group with --missing {small_groups.index[0]!r}"
            )
    raise ValueError(
        f"Too few cells are missing in {columns} to reduce the gap that far: pass --epsilon "
        f"{format_rounded_up(min_epsilon)} or more, or --epsilon observed to keep the gaps of the "
        "known cells"
    )


@torch.no_grad()
def _find_infeasibility(data: Data, imputer: Imputer) -> InfeasibleError | None:
    """Return the ``InfeasibleError`` that ``imputer(data)`` raises, or None."""
    try:
        imputer(data)
    except InfeasibleError as error:
        return error
    return None
