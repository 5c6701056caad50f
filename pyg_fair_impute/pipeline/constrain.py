"""Step 3: correcting the estimate so that it meets ε and the bounds."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from pyg_fair_impute.constraints.base import FittedCorrection, FittedIdentity
from pyg_fair_impute.constraints.box import clip_estimate
from pyg_fair_impute.constraints.categorical.fitted import FittedCategoricalCorrection
from pyg_fair_impute.constraints.constraint import Corrections
from pyg_fair_impute.constraints.feasibility import Feasibility, InfeasibilityCause
from pyg_fair_impute.core import Estimate
from pyg_fair_impute.core.category_scores import write_categories
from pyg_fair_impute.core.state import Mode, StateKey
from pyg_fair_impute.data.epsilon import EPSILON
from pyg_fair_impute.pipeline.inputs import Inputs, guard_numerics
from pyg_fair_impute.pipeline.known_scores import score_known_rows
from pyg_fair_impute.pipeline.messages import build_infeasible_error

NUMERIC_CORRECTION = StateKey[FittedCorrection]("correction of the numeric columns")
CATEGORICAL_CORRECTION = StateKey[FittedCategoricalCorrection]("correction of the categories")
# ``TieBreaker.uses_identity``, which is False for fits of version 1.
HASHES_IDENTITY = StateKey[bool]("rule for breaking ties")


def apply_constraint(inputs: Inputs, estimate: Estimate) -> tuple[Tensor, Feasibility]:
    """Return the corrected matrix, in the estimate's dtype, and the ε that it meets.

    A fit also stores the correction, and a fitted transform applies the stored one.
    """
    mode = inputs.problem.memory.mode
    if mode is Mode.SERVE:
        return _apply_fitted_corrections(inputs, estimate), _assume_feasible(inputs)
    if mode is Mode.FIT:
        estimate = replace(estimate, owned=False)  # ``freeze`` compares it with the result.
    with guard_numerics(inputs):
        while True:
            x, corrections = _apply_corrections(inputs, estimate)
            # The promised error is relative to the result's range, which is only known now.
            if (refined := estimate.refine_for_range(x)) is None:
                break
            estimate = refined
        if mode is Mode.FIT:
            _store_corrections(inputs, estimate, corrections, x)
    return x, _assume_feasible(inputs) if corrections is None else corrections.feasibility


def require_feasible(inputs: Inputs, feasibility: Feasibility) -> None:
    """Raise an ``InfeasibleError`` if a column misses ε and the options forbid that."""
    if inputs.infeasible == "closest":
        return
    if inputs.infeasible == "skip_complete":
        cause = feasibility.cause
        feasibility = replace(
            feasibility, cause=cause * (cause != InfeasibilityCause.NOTHING_MISSING)
        )
    if feasibility.unmet.any():
        max_shift = inputs.constraint.max_shift
        raise build_infeasible_error(feasibility, inputs.features, inputs.epsilon, max_shift)


def _assume_feasible(inputs: Inputs) -> Feasibility:
    return Feasibility.create_feasible(
        inputs.epsilon.limits.expand(inputs.problem.graphs.count, -1)
    )


def _apply_corrections(inputs: Inputs, estimate: Estimate) -> tuple[Tensor, Corrections | None]:
    """Return the result and its corrections, of which there are none without groups."""
    if inputs.groups is None:
        best_codes = [(scores, scores.best_codes) for scores in estimate.scores]
        return write_categories(clip_estimate(estimate, inputs.constraint.box), best_codes), None
    corrections = inputs.constraint.compute_corrections(
        estimate, inputs.groups, inputs.epsilon.limits
    )
    require_feasible(inputs, corrections.feasibility)
    x = corrections.numeric.apply(estimate, inputs.groups)
    return corrections.categorical.apply(x), corrections


def _store_corrections(
    inputs: Inputs, estimate: Estimate, corrections: Corrections | None, result: Tensor
) -> None:
    state, groups, tie_breaker = inputs.problem.memory, inputs.groups, inputs.constraint.tie_breaker
    state.record_value(HASHES_IDENTITY, lambda: tie_breaker.uses_identity)
    if corrections is None or groups is None:
        state.record_value(CATEGORICAL_CORRECTION, FittedCategoricalCorrection)
        state.record_value(NUMERIC_CORRECTION, FittedIdentity)
        return
    numeric, categorical, feasibility = corrections
    state.record_value(
        CATEGORICAL_CORRECTION,
        partial(categorical.freeze, estimate, partial(score_known_rows, inputs)),
    )
    state.record_value(
        NUMERIC_CORRECTION, partial(numeric.freeze, estimate, groups, result, inputs.epsilon.limits)
    )
    if feasibility.unmet.any():
        state.replace_value(EPSILON, inputs.epsilon._replace(limits=feasibility.epsilon))


def _apply_fitted_corrections(inputs: Inputs, estimate: Estimate) -> Tensor:
    state, groups, box = inputs.problem.memory, inputs.groups, inputs.constraint.box
    tie_breaker = inputs.constraint.tie_breaker.mask_unseen_labels(inputs.problem.categories)
    if not state.get_value(HASHES_IDENTITY):
        tie_breaker = replace(tie_breaker, uses_identity=False)
    if groups is None:
        x = clip_estimate(estimate, box)
    else:
        x = state.get_value(NUMERIC_CORRECTION).apply(estimate, groups, box, tie_breaker)
    return state.get_value(CATEGORICAL_CORRECTION).apply(x, estimate, groups, tie_breaker)
