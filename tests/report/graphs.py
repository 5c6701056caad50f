import torch
from torch_geometric.data import Data


def make_graph(num_nodes=120, num_columns=4, num_groups=2, rates=(0.3, 0.6)):
    """Return a ring whose groups differ in mean and missing rate, and its true features."""
    generator = torch.Generator().manual_seed(0)
    node = torch.arange(num_nodes)
    sens = node % num_groups
    truth = torch.randn(num_nodes, num_columns, generator=generator, dtype=torch.float64)
    truth += sens[:, None] * torch.linspace(1, 3, num_columns)
    missing = torch.rand(truth.shape, generator=generator) < torch.tensor(rates)[sens % 2, None]
    edge_index = torch.stack([node.repeat(2), torch.cat([node.roll(1), node.roll(num_groups)])])
    return Data(x=truth.masked_fill(missing, torch.nan), edge_index=edge_index, sens=sens), truth
