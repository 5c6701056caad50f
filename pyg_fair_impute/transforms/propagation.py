"""The base of ``FeaturePropagation`` and ``GraphRegularization``."""

from abc import abstractmethod
from dataclasses import replace
from typing import Literal

from pyg_fair_impute.constraints.registry import PROJECTIONS
from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.data import checks
from pyg_fair_impute.methods.diffusion.averaging import Diffusion
from pyg_fair_impute.methods.diffusion.converged import solve_diffusion
from pyg_fair_impute.methods.diffusion.fixed_steps import iterate_diffusion
from pyg_fair_impute.pipeline import Tags
from pyg_fair_impute.transforms.options import bind_check, declare_option, declare_projection
from pyg_fair_impute.transforms.solving import SolvingImputer


class Propagation(SolvingImputer):
    """An imputer whose estimate is a diffusion over the edges."""

    normalization: Literal["rw", "sym"] = declare_option(
        "rw",
        '``"rw"`` averages neighbours with ``D⁻¹A``. It stays within the range of the known '
        'values, and follows a change of unit. ``"sym"`` uses ``D^-½ A D^-½``, as PyG and '
        "the paper do.",
        bind_check(checks.check_choice, "rw", "sym"),
    )
    projection: str = declare_projection(has_dynamics=True)
    num_iterations: int | None = declare_option(
        None,
        "Run exactly this many steps from zero, instead of solving to convergence. They are "
        "differentiated one by one, so the memory for gradients grows with them.",
        bind_check(checks.check_integer, 1),
    )

    mixes_columns = False

    @property
    @abstractmethod
    def smoothing(self) -> float:
        """The fraction of a known entry that each step replaces.

        :meta private:
        """

    def get_tags(self) -> Tags:
        return replace(
            super().get_tags(),
            smooths_known_entries=self.smoothing > 0,
            convergence_remedy="set num_iterations",
        )

    def solve(self, problem: Problem) -> Estimate:
        diffusion = Diffusion(problem.adjacency, self.smoothing, self.normalization == "sym")
        options = self._build_solver_options(problem)
        if self.num_iterations is not None:
            return iterate_diffusion(problem, diffusion, self.num_iterations, options.progress)
        has_energy_projection = (
            problem.constrained and PROJECTIONS[self.projection].uses_energy_norm
        )
        return solve_diffusion(problem, diffusion, options, has_energy_projection)
