"""The checked inputs for one set of nodes, which the later steps work from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.constraints.constraint import Constraint
from pyg_fair_impute.core import Estimate, Groups, Problem
from pyg_fair_impute.core.sub_batches import SubBatch
from pyg_fair_impute.data import Features
from pyg_fair_impute.data.epsilon import Epsilon
from pyg_fair_impute.linalg import NotConvergedError
from pyg_fair_impute.pipeline.config import Tags
from pyg_fair_impute.pipeline.messages import build_convergence_error


@dataclass(frozen=True, eq=False, kw_only=True)
class Inputs:
    """Everything that a result depends on.

    Attributes:
        groups: None if there is no ε to meet.
        free: For an input that is already filled, replaces the mask that ``solve`` returns.
    """

    features: Features
    problem: Problem
    solve: Callable[[Problem], Estimate]
    tags: Tags
    groups: Groups | None
    epsilon: Epsilon
    constraint: Constraint
    infeasible: str
    free: Tensor | None = None

    def select_sub_batch(self, sub_batch: SubBatch) -> "Inputs":
        """Return the inputs of some graphs. Infeasibility is raised later, for the whole batch."""
        graph_mask, box = sub_batch.graph_mask, self.constraint.box
        limits = self.epsilon.limits.expand(len(graph_mask), -1)[graph_mask]
        if box is not None:
            box = Box(box.low[graph_mask], box.high[graph_mask])
        tie_breaker = self.constraint.tie_breaker.select_nodes(sub_batch.node_mask)
        return replace(
            self,
            problem=sub_batch.problem,
            groups=sub_batch.groups,
            epsilon=self.epsilon._replace(limits=limits),
            constraint=replace(self.constraint, box=box, tie_breaker=tie_breaker),
            infeasible="closest",
            free=None if self.free is None else self.free[sub_batch.node_mask],
        )


@contextmanager
def guard_numerics(inputs: Inputs) -> Iterator[None]:
    """Disable autocast, and turn a failed solve into a ``ConvergenceError`` that names columns."""
    device = inputs.problem.x.device.type
    has_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    try:
        with torch.autocast(device, enabled=False) if has_autocast else nullcontext():
            yield
    except NotConvergedError as error:
        remedy = inputs.tags.convergence_remedy
        if inputs.groups is not None and inputs.constraint.projection.uses_energy_norm:
            remedy = "use projection='once'"
        raise build_convergence_error(error, inputs.features, remedy) from None
