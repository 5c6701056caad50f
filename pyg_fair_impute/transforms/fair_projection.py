from dataclasses import field, replace
from typing import Literal

import torch

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.data import checks
from pyg_fair_impute.pipeline import PipelineConfig, Tags
from pyg_fair_impute.transforms.constrained import ATTR_DESCRIPTION, ConstrainedTransform
from pyg_fair_impute.transforms.options import bind_check, declare_attr, declare_option


class FairProjection(ConstrainedTransform):
    """Corrects an already filled ``x``, so that its group means differ by at most ε.

    It can follow any imputer, PyG's too once ``missing_mask`` is set. Prefer an imputer's own
    ``epsilon=``, which also knows how far off each estimate may be. Here the filled values are
    taken as exact: ``"match"`` gives each the nearest known value, and moves them further only
    where ε binds. So filled values that are smoother than real ones stay so.

    Example:
        >>> data = Data(x=torch.tensor([0.0, 2.0, 6.0, 8.0]), sens=torch.tensor([0, 0, 1, 1]))
        >>> FairProjection(0.0, entries="all", projection="once")(data).x
        tensor([3., 5., 3., 5.])
        >>> data.missing_mask = torch.tensor([False, True, True, False])
        >>> FairProjection(0.0)(data).x
        tensor([0., 8., 0., 8.])
    """

    epsilon: checks.PerColumn | None = field(
        kw_only=False, metadata=ConstrainedTransform.__dataclass_fields__["epsilon"].metadata
    )
    attr: str = declare_attr(ATTR_DESCRIPTION)
    entries: Literal["missing", "all"] = declare_option(
        "missing",
        '``"missing"`` moves only the entries marked in ``missing_mask``; ``"all"`` moves known '
        "entries as well.",
        bind_check(checks.check_choice, "missing", "all"),
    )

    def get_tags(self) -> Tags:
        return Tags.for_filled_input(type(self).__name__)

    def build_config(self) -> PipelineConfig:
        # A column with no known entry is already filled, so its mean may be anything.
        return replace(super().build_config(), fill_value=0.0)

    def solve(self, problem: Problem) -> Estimate:
        moves_known = self.entries == "all"
        free = torch.ones_like(problem.missing) if moves_known else problem.missing
        scores = tuple(
            CategoryScores.from_filled(feature, feature.x, feature.missing | moves_known)
            for feature in problem.categories
        )
        return Estimate(problem, problem.x, free, scores=scores)
