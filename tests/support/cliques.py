"""A dense graph of cliques, and copies of it with missing entries and fewer edges."""

import torch
from torch_geometric.data import Data

CLIQUE_SIZE = 50


def sample_cliques(seed, node_count=3000):
    """Return cliques whose columns share a weak community effect and a strong node effect."""
    generator = torch.Generator().manual_seed(seed)
    community = torch.arange(node_count) // CLIQUE_SIZE
    community_effect, node_effect, *noise = torch.randn(6, node_count, generator=generator)
    factor = 0.6 * community_effect[community] + node_effect
    x = torch.stack(
        [
            factor + 0.3 * noise[0],
            factor.abs() + 0.3 * noise[1],
            (factor + 0.3 * noise[2] > 1).float(),
            0.6 * community_effect[community] + noise[3],
        ],
        1,
    )
    return Data(x=x, edge_index=(community[:, None] == community).triu(1).nonzero().t())


def mask_graph(complete, seed, whole_rows=False, edge_fraction=1):
    generator = torch.Generator().manual_seed(seed)
    mask_shape = complete.num_nodes, 1 if whole_rows else complete.num_features
    missing = torch.rand(mask_shape, generator=generator) < 0.3
    edge_index = complete.edge_index[:, complete.edge_index[0] < complete.edge_index[1]]
    is_kept = torch.rand(edge_index.size(1), generator=generator) < edge_fraction
    return Data(x=complete.x.masked_fill(missing, torch.nan), edge_index=edge_index[:, is_kept])
