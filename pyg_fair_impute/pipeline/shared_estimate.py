"""One estimate for many values of ε, as the audit and ``sweep`` need."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from pyg_fair_impute.constraints.feasibility import Feasibility
from pyg_fair_impute.core.state import Mode
from pyg_fair_impute.data import Features
from pyg_fair_impute.data.checks import PerColumn
from pyg_fair_impute.data.epsilon import Epsilon, read_epsilon
from pyg_fair_impute.linalg import Adjacency, HeteroAdjacency
from pyg_fair_impute.pipeline.config import PipelineConfig
from pyg_fair_impute.pipeline.constrain import apply_constraint
from pyg_fair_impute.pipeline.estimate import compute_estimate
from pyg_fair_impute.pipeline.read import read_inputs
from pyg_fair_impute.pipeline.run import cast_result


class SharedEstimate:
    """The result of the pipeline's first two steps. It ignores ``config.epsilon``."""

    def __init__(
        self,
        config: PipelineConfig,
        features: Features,
        edges: Adjacency | HeteroAdjacency | None = None,
    ) -> None:
        self._epsilon_unit = config.epsilon_unit
        self._inputs = read_inputs(replace(config, epsilon=inf), features, edges=edges)
        self.estimate = replace(compute_estimate(self._inputs), owned=False)

    @property
    def is_fitted(self) -> bool:
        return self._inputs.problem.memory.mode is Mode.SERVE

    def read_epsilon(self, value: PerColumn | None) -> Epsilon:
        inputs = self._inputs
        categories = inputs.problem.categories
        return read_epsilon(inputs.features, inputs.groups, value, self._epsilon_unit, categories)

    def apply_epsilon(self, value: PerColumn | None) -> tuple[Tensor, Feasibility]:
        """Return the result for this ε. A fitted transform offers only its own ε, or None."""
        groups = None if value is None else self._inputs.groups
        inputs = replace(self._inputs, groups=groups, epsilon=self.read_epsilon(value))
        x, feasibility = apply_constraint(inputs, self.estimate)
        return cast_result(inputs, x), feasibility

    def pair_with_reference(self, value: PerColumn, result: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ``result`` of ``apply_epsilon(value)``, and that with no node in a group.

        In a call, the reference is the result of an ε that is too large to bind. A fit stores no
        such result, so there it is what a node in no group is served.
        """
        inputs = replace(self._inputs, epsilon=self.read_epsilon(value))
        groups, estimate = inputs.groups, self.estimate
        assert groups is not None
        no_groups = replace(groups, index=torch.full_like(groups.index, groups.count))
        while True:
            reference = apply_constraint(replace(inputs, groups=no_groups), estimate)[0]
            # If only one of them refined the estimate, they would differ where ε does not bind.
            refined = None
            if not self.is_fitted:
                refined = estimate.refine_for_range(result.to(reference.dtype))
                refined = refined or estimate.refine_for_range(reference)
            if refined is None:
                return cast_result(inputs, result), cast_result(inputs, reference)
            estimate = refined
            result = apply_constraint(inputs, estimate)[0]
