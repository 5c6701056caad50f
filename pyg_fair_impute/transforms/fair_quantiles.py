from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_fair_impute.data import NodeSet, Sens, checks, read_features, read_groups
from pyg_fair_impute.data.categories import decode_categories
from pyg_fair_impute.data.sens import learn_sets_with_groups
from pyg_fair_impute.pipeline import Inputs, Tags, run_pipeline
from pyg_fair_impute.pipeline.equalization import build_equalization_inputs
from pyg_fair_impute.pipeline.read import build_tie_breaker
from pyg_fair_impute.transforms.base import FittableTransform
from pyg_fair_impute.transforms.options import (
    declare_attr,
    declare_option,
    declare_seed,
    declare_sens,
    declare_unknown_group,
)


def _check_columns(_: str, value: Any) -> list[int]:
    value = checks.to_builtin(value)
    columns = value if isinstance(value, Sequence) else [value]
    return sorted({checks.check_integer("Each of columns", column, 0) for column in columns})


class FairQuantiles(FittableTransform):
    """Gives all groups the same distribution in each column, and not only the same mean.

    It is ``projection="match"`` at ε = 0 with every entry free, so it follows an imputer and moves
    known entries too. Within its group each node keeps its rank, and takes the value that this
    rank has among all groups together. Afterwards, in each column:

    - The group means are equal, to the dtype's rounding, so every ε is met.
    - At any threshold, the fraction of a group of n nodes that lies above it is within 1/n of the
      fraction that all groups together had.
    - Every value is one that the column had, but for one in each group that lies between two.

    The entries in ``missing_mask`` are first rounded to the column's known values, and all of that
    refers to the result. Otherwise one group's repeated values would move to another's estimates.

    A categorical column or a one-hot block is matched as a whole: every group gets the same
    frequency of each category, to within one node, and as few nodes as possible change theirs.

    Columns are matched one by one, so a combination of them can still differ by group.

    Example:
        >>> data = Data(x=torch.tensor([4.0, 6.0, 5.0, 0.0, 5.0, 10.0]), sens=[0, 0, 0, 1, 1, 1])
        >>> FairQuantiles()(data).x
        tensor([4., 6., 5., 4., 5., 6.])
    """

    columns: Sequence[int] | None = declare_option(
        None, "The indices of the columns to match. By default, all.", _check_columns
    )
    seed: int = declare_seed(
        "Breaks ties between equal values, such as those of a 0/1 column, of which only some may "
        "have to change. The global generator is not used."
    )
    sens: Sens = declare_sens()
    unknown_group: Any = declare_unknown_group(
        'The value that means "in no group". Such nodes keep their values.'
    )
    attr: str = declare_attr(
        "The node attribute to match, in place of ``x``. Fitted on a model's scores for the "
        "validation nodes, it gives parity at every threshold. Ties between scores are broken by "
        "the nodes' rows of ``x``, where the graphs have one."
    )

    def get_tags(self) -> Tags:
        return Tags.for_filled_input(type(self).__name__)

    def transform_nodes(self, node_sets: list[NodeSet]) -> None:
        run_pipeline(learn_sets_with_groups(node_sets, self.sens), self._read_inputs)

    def _read_inputs(self, nodes: NodeSet) -> Inputs:
        features, tags = read_features(nodes), self.get_tags()
        if self.columns and self.columns[-1] >= features.num_columns:
            raise ValueError(
                f"columns must be indices below {features.num_columns}, the width of "
                f"{nodes.description}: count from 0 (got {self.columns[-1]})"
            )
        features.require_filled()
        x, groups = features.x, read_groups(nodes, self.sens, self.unknown_group)
        # Equal scores have equal hashes, so the nodes' features have to break their ties.
        node_features = nodes.store.get("x") if self.attr != "x" else None
        extra_features = node_features if isinstance(node_features, Tensor) else None
        return build_equalization_inputs(
            features,
            x,
            groups,
            nodes.state,
            tags=tags,
            tie_breaker=build_tie_breaker(
                features, tags, None, seed=self.seed, extra_features=extra_features
            ),
            estimated=features.missing,
            columns=self.columns,
            categories=decode_categories(features, x, groups.index == groups.count, nodes.state),
        )
