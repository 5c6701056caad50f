"""A diffusion run for a fixed number of steps, as in PyG and the paper."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, FixedIteration, Problem
from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.linalg import Progress
from pyg_fair_impute.methods.diffusion.averaging import Diffusion

EMPTY_COLUMNS = StateKey[Tensor]("mask of columns with no known value")


def iterate_diffusion(
    problem: Problem, diffusion: Diffusion, step_count: int, progress: Progress
) -> Estimate:
    """Apply ``step_count`` steps of ``diffusion``, starting from zero on the missing entries."""
    iteration = _DiffusionIteration(problem, diffusion, step_count, progress)
    x = iteration.start
    for _ in iteration.iter_steps():
        x = iteration.apply_step(x)
    x = iteration.finalize_result(x)
    return _IteratedEstimate(
        problem,
        x,
        iteration.free,
        owned=True,
        leave_one_out=partial(diffusion.estimate_known_entries, problem, x),
        iteration=iteration,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _IteratedEstimate(Estimate):
    iteration: FixedIteration

    def get_dynamics(self) -> FixedIteration:
        return self.iteration


class _DiffusionIteration(FixedIteration):
    def __init__(
        self, problem: Problem, diffusion: Diffusion, step_count: int, progress: Progress
    ) -> None:
        dtype = problem.x.dtype if diffusion.adjacency.fits_float32 else torch.float64
        self.start = problem.filled(0).to(dtype)
        self.free = diffusion.get_free_mask(problem.missing)
        self._problem = problem
        self._diffusion = diffusion
        self._step_count = step_count
        self._progress = progress
        self._damping = diffusion.compute_damping(problem.missing, dtype)

    def iter_steps(self) -> Iterator[int]:
        return self._progress.track_items(range(self._step_count))

    def apply_step(self, x: Tensor) -> Tensor:
        return self._diffusion.apply_step(x, self.start, self._problem.missing, self._damping)

    def finalize_result(self, x: Tensor) -> Tensor:
        problem = self._problem
        graphs = problem.graphs
        is_empty = problem.memory.learn_value(EMPTY_COLUMNS, lambda: problem.known.size == 0)
        x = torch.where(graphs.spread(is_empty), graphs.spread(problem.mean.to(x.dtype)), x)
        return torch.where(self.free, x.to(problem.x.dtype), problem.x)

    def compute_weights(self) -> Tensor:
        diffusion = self._diffusion
        missing = self._problem.missing
        damping = diffusion.compute_damping(missing, torch.float64).masked_fill_(missing, 1)
        if diffusion.symmetric:
            return damping
        stiffness = diffusion.compute_unreachable_stiffness(self._problem.graphs)
        return damping / torch.where(diffusion.has_edge, diffusion.adjacency.degree, stiffness)
