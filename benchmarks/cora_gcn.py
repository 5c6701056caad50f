"""Measure a GCN's test accuracy on Cora's largest component, with 99.5% of entries missing."""

from statistics import fmean, stdev

import torch
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.transforms import LargestConnectedComponents
from torch_geometric.utils import index_to_mask

from benchmarks import harness, workloads
from benchmarks.harness import print_header, print_row
from pyg_fair_impute import (
    ConfidencePropagation,
    FeaturePropagation,
    MaskFeatures,
    RegressionPropagation,
)
from pyg_fair_impute.evaluation import Recipe, train

IMPUTERS = {
    "`FeaturePropagation`": FeaturePropagation(fill_value=0),
    "`ConfidencePropagation`": ConfidencePropagation(fill_value=0),
    "`ConfidencePropagation(beta=0)`": ConfidencePropagation(fill_value=0, beta=0),
    "`RegressionPropagation`": RegressionPropagation(fill_value=0),
}
MASK_KINDS = "uniform", "structural"
GCN = Recipe("gcn", standardize=False)


def split_nodes(data, seed):
    """Split off 1,500 nodes: 20 of each class for training, and the rest for validation.

    All other nodes are test nodes.
    """
    order = torch.randperm(data.num_nodes, generator=torch.Generator().manual_seed(seed))
    candidates = order[:1500]
    num_nodes = data.num_nodes
    train_index = torch.cat(
        [candidates[data.y[candidates] == label][:20] for label in data.y.unique()]
    )
    train_mask = index_to_mask(train_index, num_nodes)
    test_mask = index_to_mask(order[1500:], num_nodes)
    masks = {
        "train_mask": train_mask,
        "val_mask": ~(train_mask | test_mask),
        "test_mask": test_mask,
    }
    return Data(x=data.x, edge_index=data.edge_index, y=data.y, **masks)


def measure_accuracy(data, imputer, kind, seed):
    data = imputer(MaskFeatures(0.995, kind=kind, seed=seed)(split_nodes(data, seed)))
    # Most columns have only zeros left, and the model learns nothing from them.
    data.x = data.x[:, data.x.any(0)]
    data.missing_mask = None
    return 100 * train(data, GCN, seed).accuracy()


def load_largest_component():
    return LargestConnectedComponents()(Planetoid(workloads.DATA_ROOT, "Cora")[0])


if __name__ == "__main__":
    parser = harness.create_parser(__doc__)
    parser.add_argument("--seeds", default=10, type=int)
    args = parser.parse_args()
    cora = load_largest_component().to(args.device)
    print_header(f"Test accuracy in %: mean ± std over {args.seeds} seeds", "Imputer", *MASK_KINDS)
    for name, imputer in IMPUTERS.items():
        accuracies = [
            [measure_accuracy(cora, imputer, kind, seed) for seed in range(args.seeds)]
            for kind in MASK_KINDS
        ]
        print_row(name, *(f"{fmean(scores):.1f} ± {stdev(scores):.1f}" for scores in accuracies))
