"""Random two-group problems, and the theorems' terms written out with dense float64 matrices."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from torch_geometric.data import Data

from pyg_fair_impute import FeaturePropagation, GlobalMean, GraphRegularization, NeighborMean

NO_GROUP = 2


@dataclass
class Case:
    """A one-column problem. ``x`` holds the known values and the missing entries' start values."""

    weights: np.ndarray
    x: np.ndarray
    known: np.ndarray
    sens: np.ndarray

    @classmethod
    def from_edges(cls, edges, x, known_nodes, q_nodes):
        """Return an unweighted case. The nodes outside ``q_nodes`` are in group R."""
        weights = np.zeros((len(x), len(x)))
        for i, j in edges:
            weights[i, j] = weights[j, i] = 1
        node = np.arange(len(x))
        return cls(
            weights, np.array(x, float), np.isin(node, known_nodes), 1 - np.isin(node, q_nodes)
        )

    @property
    def data(self):
        row, col = self.weights.nonzero()
        return Data(
            x=torch.tensor(np.where(self.known, self.x, np.nan))[:, None],
            edge_index=torch.tensor(np.stack([row, col])),
            edge_weight=torch.tensor(self.weights[row, col]),
            sens=torch.tensor(self.sens),
        )

    @property
    def contrast(self):
        """The vector whose product with x is the gap between the group means."""
        q, r = self.sens == 0, self.sens == 1
        return q / q.sum() - r / r.sum()

    @property
    def degree(self):
        """The weighted degrees, with 1 for an isolated node so that they can be divisors."""
        total = self.weights.sum(1)
        return np.where(total > 0, total, 1)

    @property
    def normalized(self):
        return self.weights / np.sqrt(np.outer(self.degree, self.degree))

    def compute_damping(self, imputer):
        """Return the diagonal of B."""
        return np.where(self.known, imputer.beta if type(imputer) is GraphRegularization else 0, 1)

    def compute_scale(self, imputer):
        """Return the divisor of x in Theorem 2."""
        return self.degree ** (0.5 if getattr(imputer, "normalization", "") == "sym" else 0)

    def compute_transition(self, imputer):
        """Return the row-stochastic matrix T."""
        rows = []
        for node, weights in enumerate(self.weights):
            if type(imputer) is GlobalMean:
                row = self.known
            elif type(imputer) is NeighborMean:
                row = weights * self.known if weights @ self.known else self.known
            else:
                row = weights if weights.any() else np.arange(len(weights)) == node
            rows.append(row / row.sum())
        return np.array(rows)

    def compute_factor(self, imputer):
        """Return the signed contraction coefficient a."""
        step_matrix = self.compute_damping(imputer)[:, None] * self.compute_transition(imputer)
        q, r = self.sens == 0, self.sens == 1
        return 1 - step_matrix[q][:, r].sum(1).mean() - step_matrix[r][:, q].sum(1).mean()

    def compute_iterates(self, imputer, num_steps):
        damping = self.compute_damping(imputer)
        transition = self.compute_transition(imputer)
        values = [self.x / self.compute_scale(imputer)]
        for _ in range(num_steps):
            values.append(damping * (transition @ values[-1]) + (1 - damping) * values[0])
        return np.array(values)

    def compute_spread(self, x):
        """Return σ, the largest distance of a node from its group's mean."""
        means = [x[self.sens == group].mean() for group in (0, 1)]
        return max(abs(x[self.sens != 1 - g] - means[g]).max() for g in (0, 1))


@st.composite
def draw_case(draw, known_in_every_component=False, ungrouped=False):
    """Draw a weighted graph with self-loops and several components.

    Args:
        known_in_every_component: Every component has a known node.
        ungrouped: Some nodes may be in neither group.
    """
    num_nodes = draw(st.integers(2, 10))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    component = rng.integers(draw(st.integers(1, 3)), size=num_nodes)
    has_edge = (rng.random((num_nodes, num_nodes)) < draw(st.sampled_from([0.6, 0.3, 1]))) & (
        component == component[:, None]
    )
    weights = np.triu(
        has_edge * 10 ** rng.uniform(-2, 1, (num_nodes, num_nodes)), draw(st.integers(0, 1))
    )
    weights = np.maximum(weights, weights.T)

    sens = rng.permutation([0, 1, *rng.integers(3 if ungrouped else 2, size=num_nodes - 2)])
    known = rng.random(num_nodes) < draw(st.sampled_from([0.5, 0.2, 0.8]))
    known[rng.integers(num_nodes)] = True
    if known_in_every_component:
        reachable = np.linalg.matrix_power((weights > 0) | np.eye(num_nodes, dtype=bool), num_nodes)
        for node in range(num_nodes):
            known[node] |= not (reachable[node] & known).any()
    # The bounds are tight, and so can fail, only where a group's values lie close together.
    noise = draw(st.sampled_from([0, 0.01, 1])) * rng.normal(size=num_nodes)
    return Case(weights, rng.normal(0, 3, size=3)[sens] + noise, known, sens)


normalizations = st.sampled_from(["rw", "sym"])
betas = st.floats(0.01, 0.99)
_group_options = {"unknown_group": st.just(NO_GROUP)}
propagations = st.builds(FeaturePropagation, normalization=normalizations, **_group_options)
regularizations = st.builds(
    GraphRegularization, normalization=normalizations, beta=betas, **_group_options
)
iterative_imputers = propagations | regularizations
mean_imputers = st.builds(GlobalMean, **_group_options) | st.builds(NeighborMean, **_group_options)
paper_imputers = iterative_imputers | mean_imputers
