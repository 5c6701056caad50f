"""The paper's projection: the point within ε at which the imputer's objective is lowest."""

from dataclasses import replace

import torch
from torch import Tensor

from pyg_fair_impute.constraints.base import Correction, IdentityCorrection, Projection
from pyg_fair_impute.constraints.energy.active_set import compute_multipliers
from pyg_fair_impute.constraints.energy.correction import (
    DirectionalCorrection,
    PrecomputedCorrection,
)
from pyg_fair_impute.constraints.group_means import GroupMeans
from pyg_fair_impute.constraints.shift.projection import ShiftProjection, compute_nearest_shift
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import FixedIteration, Hessian
from pyg_fair_impute.core.tolerance import compute_direction_tol, tighten_direction_tol
from pyg_fair_impute.errors import ConvergenceError
from pyg_fair_impute.linalg import allocate_tensor, iter_column_blocks, select_needed_columns

_MAX_REFINEMENTS = 4


class EnergyProjection(ShiftProjection):
    """Selects by the estimate's dynamics. With none, nothing was filled, and a shift is exact."""

    description = (
        "finds the smoothest fair point, as in the paper, with no ``bounds``. It takes a solve "
        "for each group but one, and can move a weakly linked node very far."
    )
    uses_energy_norm = True

    @classmethod
    def from_means(cls, means: GroupMeans, tie_breaker: TieBreaker) -> Projection:
        dynamics = means.estimate.get_dynamics()
        if isinstance(dynamics, FixedIteration):
            return _ProjectedIteration(means, tie_breaker, dynamics)
        return (
            cls(means, tie_breaker)
            if dynamics is None
            else _ConstrainedMinimum(means, tie_breaker, dynamics)
        )


class _ProjectedIteration(Projection):
    """Projects after each of a fixed number of steps."""

    def __init__(
        self, means: GroupMeans, tie_breaker: TieBreaker, iteration: FixedIteration
    ) -> None:
        super().__init__(means, tie_breaker)
        self._iteration = iteration

    def is_identity(self, epsilon: Tensor) -> bool:
        # An earlier step may exceed ε even if the last does not.
        return bool(epsilon.isinf().all())

    def compute_correction(self, epsilon: Tensor) -> tuple[Correction, Tensor]:
        means, iteration = self.means, self._iteration
        x, weights = iteration.start, iteration.compute_weights()
        for _ in iteration.iter_steps():
            estimate = replace(means.estimate, x=iteration.apply_step(x))
            shift = compute_nearest_shift(replace(means, estimate=estimate), epsilon, weights)
            x = shift.apply(estimate, means.groups)
        x = iteration.finalize_result(x)
        return PrecomputedCorrection(epsilon, x), means.compute_max_shift(x)


class _ConstrainedMinimum(Projection):
    """The limit of the projected iteration: ``estimate − H⁻¹Cν``, where C averages each group.

    Since ``Σν = 0``, it solves for one direction fewer than there are groups.
    """

    def __init__(self, means: GroupMeans, tie_breaker: TieBreaker, hessian: Hessian) -> None:
        super().__init__(means, tie_breaker)
        self._hessian = hessian
        self._columns: Tensor | None = None

    def compute_correction(self, epsilon: Tensor) -> tuple[Correction, Tensor]:
        means, hessian = self.means, self._hessian
        max_shift = torch.zeros_like(means.gap)
        if not (is_violated := means.exceeds_epsilon(epsilon)).any():
            return IdentityCorrection(None), max_shift
        if self._columns is None:
            self._columns = select_needed_columns(is_violated.any(0))
            self._solve_directions(self._columns, self._estimate_tol(epsilon, is_violated))
        columns = self._columns
        for _ in range(_MAX_REFINEMENTS):
            coefficients = self._compute_coefficients(columns, epsilon, is_violated)
            error = (coefficients.detach().abs() * self._error_bounds).sum(0)
            excess_factor = float((error / hessian.allowed_error[:, columns]).nan_to_num(0).max())
            if excess_factor <= 1:
                break
            self._solve_directions(columns, tighten_direction_tol(self._tol, excess_factor))
        else:
            raise ConvergenceError("The fairness correction did not converge: raise tol")
        correction = DirectionalCorrection(
            epsilon, self._directions, coefficients, columns, hessian.is_shared
        )
        with torch.no_grad():
            for block, shift in correction.iter_shifts(means.groups):
                max_shift[:, block] = means.groups.graphs.summarize(shift).magnitude
        return correction, max_shift

    def _estimate_tol(self, epsilon: Tensor, is_violated: Tensor) -> float:
        """Estimate the tolerance from the Euclidean shift, which is never the larger one."""
        _, shift = ShiftProjection(self.means, self.tie_breaker).compute_correction(
            epsilon.detach()
        )
        relative_error = float((self._hessian.allowed_error / shift)[is_violated].min())
        return compute_direction_tol(relative_error, self.means.groups.count - 1)

    def _solve_directions(self, columns: Tensor, tol: float) -> None:
        """Solve for the directions, their error bounds and their effect on the group means."""
        means, groups, device = self.means, self.means.groups, columns.device
        columns = columns[:1] if self._hessian.is_shared else columns
        is_present = ~groups.absent.transpose(1, 2)
        identity = torch.eye(groups.count, device=device, dtype=torch.float64)
        group_count = is_present.sum(2, keepdim=True).clamp(min=1).double()
        contrasts = (identity - 1 / group_count) * is_present
        rhs_by_cell = groups.reshape_by_cell(contrasts[:, :, :-1] / means.sizes).to(means.x.dtype)

        # Each pair of a direction and a column is one more column to the solver.
        pairs = torch.cartesian_prod(torch.arange(groups.count - 1, device=device), columns)
        directions = allocate_tensor((len(means.x), len(pairs)), means.x.dtype, device)
        error_bounds, effects = [], []
        for block in iter_column_blocks(len(means.x), len(pairs), device):
            rhs = groups.cells.spread(rhs_by_cell[:, pairs[block, 0]])
            direction, error_bound = self._hessian.apply_inverse(rhs, pairs[block, 1], tol)
            directions[:, block] = direction
            error_bounds.append(error_bound)
            effects.append(groups.compute_means(direction))
        self._tol = tol
        self._directions = directions.split(len(columns), 1)
        self._error_bounds = torch.stack(torch.cat(error_bounds, 1).split(len(columns), 1))
        effect = torch.stack(torch.cat(effects, 2).split(len(columns), 2), 3).transpose(1, 2)
        # The directions sum to zero, which gives the last one's effect.
        self._coupling = torch.cat([effect, -effect.sum(3, keepdim=True)], 3)

    def _compute_coefficients(
        self, columns: Tensor, epsilon: Tensor, is_violated: Tensor
    ) -> Tensor:
        """Return the multiple [directions, graphs, columns] of each direction to subtract."""
        means = self.means
        graph, position = is_violated[:, columns].nonzero().unbind(1)
        column = columns[position]
        nu = compute_multipliers(
            self._coupling[graph, 0 if self._hessian.is_shared else position],
            means.values[graph, :, column],
            epsilon[graph, column],
            ~means.groups.absent[graph, :, 0],
            means.slack[graph, column] / 4,
        )
        coefficients = nu.new_zeros(len(is_violated), len(columns), nu.size(1) - 1)
        return coefficients.index_put((graph, position), nu[:, :-1] - nu[:, -1:]).permute(2, 0, 1)
