"""The base of ``Imputer`` and ``FairProjection``: the options of the ε constraint."""

from abc import abstractmethod
from typing import Any, Literal

from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.constraints.registry import PROJECTIONS, get_projection_names
from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.data import NodeSet, Sens, checks, read_features, select_sets_with_groups
from pyg_fair_impute.data.bounds import Bounds, check_bounds
from pyg_fair_impute.data.epsilon import check_epsilon
from pyg_fair_impute.pipeline import Inputs, PipelineConfig, read_inputs, run_pipeline
from pyg_fair_impute.transforms.base import FittableTransform
from pyg_fair_impute.transforms.fitted import Fitted
from pyg_fair_impute.transforms.options import (
    bind_check,
    declare_option,
    declare_projection,
    declare_sens,
    declare_unknown_group,
)

ATTR_DESCRIPTION = (
    "The node attribute to fill. For any but ``x``, the mask is ``<attr>_missing_mask``, and the "
    "columns' names and categorical marks take the same prefix."
)


class ConstrainedTransform(FittableTransform):
    """A transform that runs the pipeline on its own ``solve``."""

    epsilon: checks.PerColumn | None = declare_option(
        None,
        "The most by which a column's group means may differ: one value, or one for each column, "
        "in order or as a dict by name, where the key ``...`` stands for the rest. "
        "Where it binds, a filled value depends on its node's group; elsewhere it does not. "
        '``"observed"`` is the gap among the known values plus two standard errors, so that '
        "imputing widens nothing beyond chance. It is 0 where only one group has known values. "
        "``inf`` exempts a column, and None all of them. For categories it bounds the gap in each "
        "one's frequency, up to one node in each group.",
        check_epsilon,
    )
    epsilon_unit: Literal["column", "std"] = declare_option(
        "column",
        """ε is in each ``"column"``'s own units, or in the ``"std"`` of its known values.""",
        bind_check(checks.check_choice, "column", "std"),
    )
    projection: str = declare_projection(has_dynamics=False)
    sens: Sens = declare_sens()
    unknown_group: Any = declare_unknown_group(
        'A value, NaN allowed, that means "in no group". Such nodes are imputed, and left out of '
        "the group means."
    )
    bounds: Bounds | None = declare_option(
        None,
        "The range that free entries stay in, whether or not ε binds: ``(low, high)``, each one "
        'number or one for each column, or ``"observed"`` for that of the known values. If the '
        "range holds no known value, matching gives the nearer bound. Clipping later breaks ε.",
        lambda _, value: check_bounds(value),
    )
    max_shift: float = declare_option(
        10.0,
        "A shift that moves an entry by more than this many times its column's range is "
        'infeasible. ``inf`` allows any. ``"match"`` stays within the range, and ignores it.',
        bind_check(checks.check_number, lambda value: value > 0, "a number above 0"),
    )
    infeasible: Literal["raise", "closest", "skip_complete"] = declare_option(
        "raise",
        'What to do with a column that cannot meet ε: ``"raise"`` an ``InfeasibleError``, or give '
        'it the ``"closest"`` risk that it can have. ``"skip_complete"`` raises too, except for a '
        "column with no missing entry. In such a column, numeric or categorical, a fit applies ε "
        "to the values that it fills for new nodes.",
        bind_check(checks.check_choice, "raise", "closest", "skip_complete"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if PROJECTIONS[self.projection].uses_energy_norm and self.bounds is not None:
            raise ValueError(
                f"bounds cannot be combined with projection={self.projection!r}: leave projection "
                "out"
            )

    @abstractmethod
    def solve(self, problem: Problem) -> Estimate:
        """Return the estimate, with no regard to ε or the groups."""

    def fit(self, data: Data | HeteroData) -> Fitted:
        if PROJECTIONS[self.projection].uses_energy_norm:
            alternatives = " or ".join(map(repr, get_projection_names(has_dynamics=False)))
            raise ValueError(
                f"projection={self.projection!r} cannot be fitted, since it moves each node by an "
                f"amount that depends on the whole graph: use {alternatives}"
            )
        return super().fit(data)

    def build_config(self) -> PipelineConfig:
        """Return what the pipeline needs to know of this transform.

        :meta private:
        """
        return PipelineConfig(
            solve=self.solve,
            tags=self.get_tags(),
            epsilon=self.epsilon,
            epsilon_unit=self.epsilon_unit,
            projection=self.projection,
            sens=self.sens,
            unknown_group=self.unknown_group,
            bounds=self.bounds,
            max_shift=self.max_shift,
            infeasible=self.infeasible,
        )

    def transform_nodes(self, node_sets: list[NodeSet]) -> None:
        config = self.build_config()
        # ε does not apply to node types without the groups, as long as one type has them.
        sets_with_groups = select_sets_with_groups(node_sets, self.sens)

        def read(nodes: NodeSet) -> Inputs:
            return read_inputs(config, read_features(nodes), has_groups=nodes in sets_with_groups)

        run_pipeline(node_sets, read)
