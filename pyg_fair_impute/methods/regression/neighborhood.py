"""Predictors of an entry from the known entries within two hops, excluding the entry itself.

A known entry is thus predicted exactly as a missing one is, and serves as training data for the
weights of the predictors.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.linalg import Adjacency


class NeighborhoodSums(NamedTuple):
    """Weighted sums [N, C] over the known entries near each entry.

    Each count is the total weight of its sum, scaled so that a typical neighbour counts as 1.

    Attributes:
        plain_sum, plain_count: Over the neighbours, by edge weight.
        one_hop_sum, one_hop_count: The same, with each neighbour divided by its degree.
        two_hop_sum, two_hop_count: That product applied twice, without the entry's own term.
        normalized_scale: [N, 1], that of the ``Neighborhood``.
    """

    plain_sum: Tensor
    plain_count: Tensor
    one_hop_sum: Tensor
    one_hop_count: Tensor
    two_hop_sum: Tensor
    two_hop_count: Tensor
    normalized_scale: Tensor

    @property
    def is_within_two_hops(self) -> Tensor:
        """Whether any known entry is within two hops of the entry."""
        return self.one_hop_count + self.two_hop_count > 0


@dataclass(frozen=True, eq=False)
class Neighborhood:
    """A graph without its self-loops, and the positive factors [N, 1] that normalize its sums.

    Attributes:
        inverse_degree: A node's weight as a neighbour. A hub resembles its neighbours less than a
            leaf does.
        edge_scale: The edge weight of a typical neighbour: the weighted mean of the edge weights.
        normalized_scale: The same, with each edge weight times that neighbour's ``inverse_degree``.
            It is also the weight of the node itself in its two-hop sum.
    """

    adjacency: Adjacency
    inverse_degree: Tensor
    edge_scale: Tensor
    normalized_scale: Tensor

    @classmethod
    def from_adjacency(cls, adjacency: Adjacency, dtype: torch.dtype) -> "Neighborhood":
        """Build the neighbourhood in ``dtype``, or in float64 if the edges have weights."""
        adjacency = adjacency.remove_self_loops()
        if adjacency.weight is None:
            squared = adjacency
        else:
            # Squared weights may exceed the range of float32.
            dtype = torch.float64
            squared = Adjacency(adjacency.rowptr, adjacency.col, adjacency.weight.double().square())
        inverse_degree = adjacency.inverse_degree.to(dtype)
        edge_scale = squared.degree.to(dtype) * inverse_degree
        normalized_scale = (squared @ inverse_degree) * inverse_degree
        return cls(
            adjacency,
            inverse_degree,
            edge_scale.where(edge_scale > 0, 1),
            normalized_scale.where(normalized_scale > 0, 1),
        )

    def compute_sums(self, z: Tensor, known_mask: Tensor) -> NeighborhoodSums:
        """Return the sums of ``z`` and their counts, in the dtype of ``z``.

        Args:
            z: [N, C], centred values, with zero on the missing entries.
            known_mask: [N, C], 1 on the known entries and 0 elsewhere.
        """
        self_weight = self.normalized_scale * (self.adjacency.degree > 0)
        plain_sum, one_hop_sum, two_hop_sum = self._sum_neighbors(z, self_weight)
        plain_count, one_hop_count, two_hop_count = self._sum_neighbors(known_mask, self_weight)
        sums = NeighborhoodSums(
            plain_sum,
            plain_count,
            one_hop_sum,
            one_hop_count,
            two_hop_sum,
            two_hop_count,
            self.normalized_scale,
        )
        return NeighborhoodSums._make(matrix.to(z.dtype) for matrix in sums)

    def _sum_neighbors(self, values: Tensor, self_weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the plain, one-hop and two-hop sums of ``values``."""
        values = values.to(self.inverse_degree.dtype).contiguous()
        one_hop = self.adjacency @ (values * self.inverse_degree)
        two_hop = self.adjacency @ (one_hop * self.inverse_degree)
        two_hop.addcmul_(values, self_weight, value=-1)
        plain = (self.adjacency @ values) / self.edge_scale
        return plain, one_hop / self.normalized_scale, two_hop / self.normalized_scale


def compute_neighbor_predictors(*matrices: Tensor) -> list[Tensor]:
    """Return the predictors, from rows of the ``matrices`` of a ``NeighborhoodSums``.

    The means are shrunk by both a weak and a strong prior, so that a linear combination of them can
    depend on the number of known neighbours.
    """
    sums = NeighborhoodSums(*matrices)
    weak_prior_mean = sums.two_hop_sum / (sums.two_hop_count + 0.01)
    strong_prior_mean = sums.two_hop_sum / (sums.two_hop_count + 1)
    return [
        sums.one_hop_sum.add(weak_prior_mean, alpha=0.1) / (sums.one_hop_count + 0.1),
        sums.one_hop_sum.add(strong_prior_mean, alpha=4) / (sums.one_hop_count + 4),
        sums.one_hop_sum / (sums.one_hop_count + 2),
        sums.one_hop_sum * sums.normalized_scale,
        sums.plain_sum.add(weak_prior_mean, alpha=0.5) / (sums.plain_count + 0.5),
        weak_prior_mean,
        strong_prior_mean,
    ]
