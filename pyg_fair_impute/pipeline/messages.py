"""The errors for an ε that cannot be met, and for a solve that does not converge."""

from decimal import ROUND_CEILING, Context

from pyg_fair_impute.constraints.feasibility import Feasibility, InfeasibilityCause
from pyg_fair_impute.data import Features
from pyg_fair_impute.data.epsilon import Epsilon, to_epsilon_option
from pyg_fair_impute.errors import ConvergenceError, InfeasibleError
from pyg_fair_impute.linalg import NotConvergedError

_MAX_VALUES_SHOWN = 8
_EXPLANATIONS = {
    InfeasibilityCause.NOTHING_MISSING: "nothing is missing, and the known values differ by group",
    InfeasibilityCause.COMPLETE_GROUPS: "groups with nothing missing differ in their known values",
    InfeasibilityCause.BOUNDS: "bounds stop the missing entries from moving far enough: widen them",
    InfeasibilityCause.KNOWN_RANGE: (
        "too few entries are missing for values in the known range to close the gap"
    ),
    InfeasibilityCause.ROUNDING: (
        "the values lie too far from zero for their dtype to hold the correction: subtract an "
        "offset, or use a wider dtype"
    ),
    InfeasibilityCause.MAX_SHIFT: (
        "the few free entries would have to move by more than max_shift={:g} times the column's "
        "range: raise max_shift if that is acceptable"
    ),
}


def explain_cause(cause: InfeasibilityCause, max_shift: float) -> str:
    return _EXPLANATIONS[cause].format(max_shift)


def build_infeasible_error(
    feasibility: Feasibility, features: Features, epsilon: Epsilon, max_shift: float
) -> InfeasibleError:
    """Return the error that names the columns, their causes, and the ε that would succeed."""
    columns = feasibility.unmet.any(0).nonzero()[:, 0]
    feasible = epsilon.compute_feasible_epsilon(feasibility.epsilon, feasibility.unmet)
    min_epsilon = feasible[columns].tolist()
    shown = ", ".join(format_rounded_up(value) for value in min_epsilon[:_MAX_VALUES_SHOWN])
    ellipsis = ", …" if len(min_epsilon) > _MAX_VALUES_SHOWN else ""
    lines = [
        f"epsilon cannot be met in {features.locate_columns(feasibility.unmet)}. "
        f"The smallest that can be met: {shown}{ellipsis}."
    ]
    for cause in _EXPLANATIONS:
        if (column_mask := (feasibility.cause == cause).any(0)).any():
            explanation = explain_cause(cause, max_shift)
            lines.append(f"In {features.format_columns(column_mask)}, {explanation}.")
    if not features.has_mask and not features.missing.any():
        attr, mask = features.nodes.attr, features.nodes.get_key("missing_mask")
        lines.append(f"If another imputer has filled {attr}, mark what it filled in data.{mask}.")
    suggestion = "epsilon='observed' to keep the gap that the known values have, or "
    if epsilon.requested[columns].isnan().all():
        suggestion = ""
    lines.append(
        f"Pass {suggestion}infeasible='closest' to get the smallest gap there. Or exempt such a "
        "column with inf in a per-column epsilon, or impute without epsilon and let known values "
        "move too with FairProjection(epsilon, entries='all'). This error's feasible_epsilon also "
        "succeeds."
    )
    global_columns = (columns + features.columns.start).tolist()
    return InfeasibleError(
        "\n".join(lines), global_columns, min_epsilon, to_epsilon_option(feasible)
    )


def build_convergence_error(
    error: NotConvergedError, features: Features, remedy: str
) -> ConvergenceError:
    return ConvergenceError(
        f"Could not prove an error within tol={error.options.tol:g} in "
        f"{features.format_columns(error.columns)}{features.nodes.format_location()}, with "
        f"max_iter={error.options.max_iter}. Known values reach some nodes only over very long "
        "paths or very weak edges: raise max_iter or tol, drop the edges whose weight is nearly "
        f"zero, or {remedy}"
    )


def format_rounded_up(value: float) -> str:
    """Format four digits, rounded up so that the value succeeds when it is passed back."""
    return f"{float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(value))):g}"
