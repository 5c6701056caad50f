"""Graphs drawn from one distribution, for fitting on one and transforming another."""

from functools import partial

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyg_fair_impute import FeaturePropagation, MarkCategorical
from tests.support.imputers import ALL_IMPUTERS, EACH_STEP_IMPUTERS

FITTABLE_IMPUTERS = {
    name: make for name, make in ALL_IMPUTERS.items() if name not in EACH_STEP_IMPUTERS
}
FITTABLE_IMPUTERS["steps"] = partial(FeaturePropagation, num_iterations=3)
every_fittable_imputer = pytest.mark.parametrize(
    "make", FITTABLE_IMPUTERS.values(), ids=FITTABLE_IMPUTERS
)

NUMERIC_COLUMNS = slice(0, 3)
CODE_COLUMN = 3
ONE_HOT_COLUMNS = slice(4, 7)
COMMUNITY_SIZE = 10


def sample_population(num_nodes=400, seed=0, rates=(0.4, 0.6), groups=2, dtype=torch.float32):
    """Return a graph of disconnected communities of ten nodes, with ``truth`` as the full ``x``.

    The columns are normal, skewed and binary numbers, category codes and a one-hot block. All
    depend on the community and on the group.
    """
    generator = torch.Generator().manual_seed(seed)
    sample_normal = partial(torch.randn, generator=generator)
    nodes = torch.arange(num_nodes)
    community = nodes // COMMUNITY_SIZE
    sens = torch.randint(groups, (num_nodes,), generator=generator)
    latent = (
        sample_normal(num_nodes, 5)[community]
        + 0.5 * sample_normal(num_nodes, 5)
        + 0.3 * sens[:, None]
    )
    latent[:, 1] = (latent[:, 0] + latent[:, 1]) / 2
    codes, one_hot_codes = (
        torch.bucketize(latent[:, column].clone(), torch.tensor([0, 0.8])) for column in (3, 4)
    )
    columns = latent[:, 0], latent[:, 1].exp(), latent[:, 2] > 0.5, 100 + 10 * codes
    truth = torch.cat([torch.stack(columns, 1), torch.eye(3)[one_hot_codes]], 1).to(dtype)
    rate = torch.tensor(rates)[sens % 2, None]
    missing = (torch.rand(num_nodes, 5, generator=generator) < rate)[:, [0, 1, 2, 3, 4, 4, 4]]
    neighbors = COMMUNITY_SIZE * community + torch.randint(
        COMMUNITY_SIZE, (2, num_nodes), generator=generator
    )
    pairs = torch.stack([nodes.repeat(2), neighbors.flatten()])
    edge_index = to_undirected(pairs[:, pairs[0] != pairs[1]], num_nodes=num_nodes)
    data = Data(x=truth.masked_fill(missing, torch.nan), edge_index=edge_index, sens=sens)
    data.truth = truth
    return MarkCategorical([CODE_COLUMN, range(ONE_HOT_COLUMNS.start, ONE_HOT_COLUMNS.stop)])(data)


def compute_standardized_gaps(x, sens, train_node_count):
    """Return each column's or category's gap between groups 0 and 1, in standard errors."""
    codes = x[:, CODE_COLUMN, None] == torch.tensor([100, 110, 120], device=x.device)
    x = torch.cat([x[:, NUMERIC_COLUMNS], codes, x[:, ONE_HOT_COLUMNS]], 1).double()
    parts = [x[sens == group] for group in (0, 1)]
    variance = sum(part.var(0) * (1 / len(part) + 2 / train_node_count) for part in parts)
    return (parts[0].mean(0) - parts[1].mean(0)).abs() / variance.sqrt()
