"""What a transform tells the pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.data import Sens
from pyg_fair_impute.data.bounds import Bounds
from pyg_fair_impute.data.checks import PerColumn
from pyg_fair_impute.data.relations import Relations


@dataclass(frozen=True, kw_only=True)
class Tags:
    """The properties of a transform's ``solve`` that the pipeline depends on.

    Attributes:
        name: The transform's name in error messages.
        uses_graph, needs_graph, mixes_columns: As on ``Imputer``.
        fills_pass_through_nodes: Whether nodes of other types are given to it as rows to fill.
        scores_categories: Whether it returns ``Estimate.scores``, and needs no 0/1 columns.
        requires_filled_input: Whether its estimate is the input, which must then have no NaN.
        smooths_known_entries: Whether its known entries are estimates too.
        tie_tol: The error of its estimates, as a fraction of a column's percentile range. A fitted
            correction treats estimates that differ by less as tied.
        convergence_remedy: The last remedy that a ``ConvergenceError`` suggests.
        pickle_only_state: What a fit holds that ``Fitted.save`` cannot write, if anything.
    """

    name: str
    uses_graph: bool = True
    needs_graph: bool = True
    mixes_columns: bool = True
    fills_pass_through_nodes: bool = False
    scores_categories: bool = False
    requires_filled_input: bool = False
    smooths_known_entries: bool = False
    tie_tol: float = 0.0
    convergence_remedy: str = "use NeighborMean"
    pickle_only_state: str | None = None

    @classmethod
    def for_filled_input(cls, name: str) -> "Tags":
        """Return the tags of a transform that corrects what an unknown imputer has filled."""
        return cls(
            name=name,
            uses_graph=False,
            mixes_columns=False,
            scores_categories=True,
            requires_filled_input=True,
            tie_tol=1e-3,
        )


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    """A transform's ``solve`` and tags, and its checked options under the names of ``Imputer``."""

    solve: Callable[[Problem], Estimate]
    tags: Tags
    epsilon: PerColumn | None
    epsilon_unit: str
    projection: str
    sens: Sens
    unknown_group: Any
    bounds: Bounds | None
    max_shift: float
    infeasible: str
    fill_value: PerColumn | None = None
    edge_weight: str | None = None
    relations: Relations | None = None
