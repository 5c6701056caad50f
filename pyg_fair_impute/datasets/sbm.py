"""A synthetic graph with two groups."""

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyg_fair_impute.data import checks
from pyg_fair_impute.datasets.splits import create_split_masks


def two_group_sbm(
    num_nodes: int = 1000,
    group_fraction: float = 0.5,
    intra: float | None = None,
    inter: float | None = None,
    num_features: int = 10,
    seed: int = 0,
) -> Data:
    """Sample a stochastic block model whose two blocks are the groups.

    Each feature is normal with unit variance within a group. The groups' means differ by 1 in
    the first column, and by steadily less in the later ones. ``y`` says whether a noisy sum of
    the features is above its median, so a model that predicts it well treats the groups
    differently. Time and memory grow with the number of edges.

    Args:
        num_nodes: The number of nodes.
        group_fraction: The fraction of the nodes in group 1.
        intra: The probability of an edge between two nodes of one group. The default is
            ``40 / num_nodes`` (at most 1), which keeps the degrees the same at any size.
        inter: The same between the groups. The default is ``10 / num_nodes`` (at most 1).
        num_features: The number of columns of ``x``.
        seed: The seed. No global generator is used.

    Returns:
        A graph with ``x``, ``edge_index`` (sorted, symmetric, no self-loops), ``y``, ``sens`` and
        masks that split the nodes 50/25/25 within each label.

    Example:
        >>> data = two_group_sbm(200, group_fraction=0.3)
        >>> data.x.shape, int(data.sens.sum())
        (torch.Size([200, 10]), 60)
    """
    num_nodes = checks.check_integer("num_nodes", num_nodes, 2)
    num_features = checks.check_integer("num_features", num_features, 1)
    seed = checks.check_integer("seed", seed, 0)
    group_fraction = _check_fraction("group_fraction", group_fraction)
    intra = _check_fraction("intra", min(1, 40 / num_nodes) if intra is None else intra)
    inter = _check_fraction("inter", min(1, 10 / num_nodes) if inter is None else inter)
    group_size = round(group_fraction * num_nodes)
    if not 0 < group_size < num_nodes:
        raise ValueError(
            "One group would be empty. Move group_fraction towards 0.5, or add nodes "
            f"(got {group_fraction} of {num_nodes} nodes)"
        )

    # The edges have a separate generator, so `x` and `y` do not depend on `intra` and `inter`.
    rng, edge_rng = np.random.default_rng(seed).spawn(2)
    sens = (rng.permutation(num_nodes) < group_size).astype(np.int64)
    gaps = np.linspace(1, 0, num_features, endpoint=False)
    x = rng.standard_normal((num_nodes, num_features)) + np.outer(sens - 0.5, gaps)
    score = x.sum(1) / np.sqrt(num_features) + rng.normal(0, 0.5, num_nodes)
    y = torch.from_numpy(score > np.median(score)).long()

    groups = np.flatnonzero(sens == 0), np.flatnonzero(sens == 1)
    blocks = [_sample_pairs(*groups, inter, edge_rng)]
    for members in groups:
        pairs = _sample_pairs(members, members, intra, edge_rng)
        blocks.append(pairs[:, pairs[0] < pairs[1]])  # one draw for each unordered pair
    return Data(
        x=torch.from_numpy(x).float(),
        edge_index=to_undirected(torch.from_numpy(np.hstack(blocks)), num_nodes=num_nodes),
        y=y,
        sens=torch.from_numpy(sens),
        **create_split_masks(y, rng),
    )


def _check_fraction(name: str, value: float) -> float:
    return checks.check_number(name, value, lambda fraction: 0 <= fraction <= 1, "from 0 to 1")


def _sample_pairs(
    rows: np.ndarray, cols: np.ndarray, probability: float, rng: np.random.Generator
) -> np.ndarray:
    """Sample each pair of `rows` × `cols` independently, without enumerating all the pairs."""
    num_pairs = len(rows) * len(cols)
    num_sampled = rng.binomial(num_pairs, probability)
    pair_index = rng.choice(num_pairs, num_sampled, replace=False, shuffle=False)
    row, col = np.divmod(pair_index, len(cols))
    return np.stack([rows[row], cols[col]])
