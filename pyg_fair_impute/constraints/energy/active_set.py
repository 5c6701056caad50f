"""The Lagrange multipliers of the ε constraint, where moving one group's mean moves the others'."""

import torch
from torch import Tensor

from pyg_fair_impute.errors import ConvergenceError

# Keeps the system nonsingular where groups have no free entry.
_RIDGE = 1e-13


def compute_multipliers(
    coupling: Tensor, means: Tensor, epsilon: Tensor, is_present: Tensor, tolerance: Tensor
) -> Tensor:
    """Find ν with ``Σν = 0`` so that ``means − coupling ν`` lies in a band of width ε.

    A group with ν > 0 ends on the top of the band, and one with ν < 0 on the bottom. Starting from
    the two extreme groups, each iteration activates the group furthest outside, or deactivates one
    whose ν has reached zero. Every problem of the batch must start with a gap above its ε.

    Args:
        coupling: [B, groups, groups].
        means, is_present: [B, groups].
        epsilon, tolerance: [B].
    """
    scale = coupling.detach().abs().amax((1, 2)).clamp(min=torch.finfo(coupling.dtype).tiny)
    coupling = coupling / scale[:, None, None]
    epsilon = epsilon[:, None]
    with torch.no_grad():
        side = _find_active_set(coupling, means, epsilon, is_present, tolerance[:, None])
    return _solve_active_set(coupling, means, epsilon, side)[0] / scale[:, None]


def _find_active_set(
    coupling: Tensor, means: Tensor, epsilon: Tensor, is_present: Tensor, tolerance: Tensor
) -> Tensor:
    """Return 1 for the groups on the top of the band, −1 for those on the bottom, and else 0."""
    side, nu = torch.zeros_like(means), torch.zeros_like(means)
    side.scatter_(1, means.masked_fill(~is_present, -torch.inf).argmax(1, keepdim=True), 1.0)
    side.scatter_(1, means.masked_fill(~is_present, torch.inf).argmin(1, keepdim=True), -1.0)
    for _ in range(20 * means.size(1)):
        target_nu, level = _solve_active_set(coupling, means, epsilon, side)
        step_lengths = torch.where(side * target_nu < 0, nu / (nu - target_nu), 1)
        step_length, blocking_group = step_lengths.min(1, keepdim=True)
        is_blocked = step_length < 1
        nu = torch.lerp(nu, target_nu, step_length)

        offset = means - (coupling @ nu[:, :, None])[:, :, 0] - (level + epsilon / 2)
        violations = (offset.abs() - epsilon / 2).masked_fill((side != 0) | ~is_present, -torch.inf)
        violation, violating_group = violations.max(1, keepdim=True)
        is_changing = is_blocked | (violation > tolerance)
        if not is_changing.any():
            return side
        group = torch.where(is_blocked, blocking_group, violating_group)
        new_side = offset.gather(1, violating_group).sign() * ~is_blocked
        side.scatter_(1, group, torch.where(is_changing, new_side, side.gather(1, group)))
        nu *= side != 0
    raise ConvergenceError("The fairness correction did not converge: use projection='once'")


def _solve_active_set(
    coupling: Tensor, means: Tensor, epsilon: Tensor, side: Tensor
) -> tuple[Tensor, Tensor]:
    """Return ν and the band's level, with each active group exactly on its side of the band."""
    active = side.abs()
    block = coupling * active[:, :, None] * active[:, None]
    block = block + torch.diag_embed(1 - active + _RIDGE)
    last_row = torch.nn.functional.pad(active, (0, 1))[:, None]
    matrix = torch.cat([torch.cat([block, active[:, :, None]], 2), last_row], 1)
    # Uncentred means near 1e6 would lose their digits in the solve.
    center = (means.detach() * active).sum(1, keepdim=True) / active.sum(1, keepdim=True)
    rhs = (means - center - epsilon * (side > 0)) * active
    solution = torch.linalg.solve(matrix, torch.nn.functional.pad(rhs, (0, 1)))
    return solution[:, :-1], solution[:, -1:] + center
