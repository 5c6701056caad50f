"""The base of the imputers that solve linear systems."""

from dataclasses import replace

from pyg_fair_impute.core import Problem
from pyg_fair_impute.core.tolerance import compute_problem_tol
from pyg_fair_impute.data import checks
from pyg_fair_impute.linalg import Progress, SolverOptions
from pyg_fair_impute.pipeline import Tags
from pyg_fair_impute.transforms.imputer import Imputer
from pyg_fair_impute.transforms.options import bind_check, declare_option


class SolvingImputer(Imputer):
    """An imputer with the options of the linear solver."""

    tol: float = declare_option(
        1e-3,
        "The promised error: each column's root-mean-square distance from the exact answer, as a "
        "fraction of its percentile range, from the 5th to the 95th percentile of the known "
        "values. That is estimated from about 128 of them, and is their full range where the two "
        "are equal. Beside an outlier of about 10¹¹ times that range, float64 sets the limit.",
        bind_check(checks.check_number, lambda value: 0 < value < 1, "between 0 and 1"),
    )
    max_iter: int | None = declare_option(
        None,
        "The most iterations that one solve may take before a ``ConvergenceError``. By default "
        "the larger of 1,000 and ten times the number of nodes.",
        bind_check(checks.check_integer, 1),
    )
    progress: bool = declare_option(
        False,
        "Show a progress bar once a solve has taken half a second.",
        lambda _, value: bool(value),
        repr=False,
    )

    def get_tags(self) -> Tags:
        return replace(super().get_tags(), fills_pass_through_nodes=True)

    def _build_solver_options(self, problem: Problem) -> SolverOptions:
        return SolverOptions(
            compute_problem_tol(self.tol, problem),
            self.max_iter or max(1000, 10 * len(problem.x)),
            Progress(type(self).__name__ if self.progress else None),
        )
