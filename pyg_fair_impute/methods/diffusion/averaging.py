"""The averaging step that defines the paper's imputers, and that its theorems analyse."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyg_fair_impute.core import Problem
from pyg_fair_impute.linalg import Adjacency, Segments, select_entries
from pyg_fair_impute.linalg.tensors import cache_on_owner


class Averaging:
    """The step ``z = B T x + (I − B) X``, where T averages and B is a diagonal damping matrix.

    Both may depend on which entries of a column are ``missing``.
    """

    def compute_damping(self, missing: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the diagonal of B for each column."""
        return missing.to(dtype)

    def compute_average(self, x: Tensor, missing: Tensor) -> Tensor:
        """Return ``T x``, in a shape that broadcasts to that of ``missing``."""
        raise NotImplementedError

    def apply_step(self, x: Tensor, start: Tensor, missing: Tensor, damping: Tensor) -> Tensor:
        """Return ``z``, where ``start`` is X and ``damping`` is the diagonal of B."""
        return torch.lerp(start, self.compute_average(x, missing), damping)


@dataclass(frozen=True, eq=False)
class KnownMean(Averaging):
    """The step whose T averages the known neighbours.

    For a node with no known neighbour, or if ``adjacency`` is None, T averages all known entries.
    """

    graphs: Segments
    adjacency: Adjacency | None

    def compute_average(self, x: Tensor, missing: Tensor) -> Tensor:
        known = self.graphs.summarize(x.expand_as(missing), skip=missing)
        # A column with no known value is filled with a constant, as if all nodes were averaged.
        all_node_mean = self.graphs.sum(x) / self.graphs.sizes[:, None]
        global_mean = self.graphs.spread(known.mean.where(known.size > 0, all_node_mean))
        if self.adjacency is None:
            return global_mean
        return compute_known_neighbor_mean(self.adjacency, x, missing, global_mean)


def compute_known_neighbor_mean(
    adjacency: Adjacency, x: Tensor, missing: Tensor, fallback: Tensor
) -> Tensor:
    """Return the weighted mean of each entry's known neighbours, or ``fallback`` if it has none.

    ``fallback`` and the result have the dtype of ``x``.
    """
    # Float32 sums accumulate rounding error on nodes with many neighbours.
    totals = adjacency @ select_entries(missing, x.new_zeros(1, 1), x).double()
    weights = adjacency @ (~missing).view(torch.uint8).double()
    mean = totals / weights.clamp(min=torch.finfo(torch.float64).tiny)
    return select_entries(weights > 0, mean.to(x.dtype), fallback)


@dataclass(frozen=True, eq=False)
class Diffusion(Averaging):
    """The step whose T is ``D⁻¹A``, or ``D^-½ A D^-½`` if ``symmetric``.

    B is 1 on missing entries and ``beta`` on known ones.
    """

    adjacency: Adjacency
    beta: float = 0.0
    symmetric: bool = False

    @cached_property
    def has_edge(self) -> Tensor:
        """The mask [N, 1] of the nodes that have an edge. The others keep their values."""
        return self.adjacency.degree > 0

    @cached_property
    def sqrt_degree(self) -> Tensor:
        """``D^½`` [N, 1]. Dividing ``x`` by it turns the symmetric step into a random walk's."""
        return self.adjacency.inverse_degree.rsqrt()

    def get_free_mask(self, missing: Tensor) -> Tensor:
        """Return the mask of the entries in which the result may differ from the input."""
        return missing | self.has_edge if self.beta else missing

    def compute_damping(self, missing: Tensor, dtype: torch.dtype) -> Tensor:
        has_edge = self.has_edge.to(dtype)
        return torch.where(missing, has_edge, self.beta * has_edge)

    def compute_average(self, x: Tensor, missing: Tensor) -> Tensor:
        scale = self._get_degree_scale(x.dtype)
        return (self.adjacency @ (x * scale if self.symmetric else x)).mul_(scale)

    def estimate_known_entries(self, problem: Problem, x: Tensor) -> Tensor:
        """Return each entry's estimate from its neighbours in the solved ``x``, or else the mean.

        It approximates leaving the entry out, which would also change its missing neighbours.
        """
        others = Diffusion(self.adjacency.remove_self_loops(), symmetric=self.symmetric)
        dtype = x.dtype if others.adjacency.fits_float32 else torch.float64
        estimates = others.compute_average(x.detach().to(dtype), problem.missing)
        if others.has_edge.all():
            return estimates
        return estimates.where(others.has_edge, problem.graphs.spread(problem.mean.to(dtype)))

    @cache_on_owner
    def _get_degree_scale(self, dtype: torch.dtype) -> Tensor:
        return (1 / self.sqrt_degree if self.symmetric else self.adjacency.inverse_degree).to(dtype)

    def compute_unreachable_stiffness(self, graphs: Segments) -> Tensor:
        """Return the weight [N or 1, 1] of the penalty that ties unreachable entries to the mean.

        It is 1 if ``symmetric``, and otherwise the mean degree of the graph's non-isolated nodes.
        """
        degree = self.adjacency.degree
        if self.symmetric:
            return degree.new_ones(1, 1)
        total = graphs.sum(degree)
        return graphs.spread(total.where(total > 0, 1) / graphs.sum(self.has_edge).clamp(min=1))
