"""Compare FairHops with PyG's SIGN, and propagation via another node type with AddMetaPaths."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch_geometric.transforms as T
from torch_geometric.data import HeteroData

from benchmarks import harness, workloads
from benchmarks.harness import (
    format_ms,
    format_ratio,
    print_header,
    print_row,
    time_call,
    time_interleaved,
)
from pyg_fair_impute import (
    FairHops,
    FeaturePropagation,
    GlobalMean,
    MaskFeatures,
    NeighborMean,
    RegressionPropagation,
)


def compare_with_sign(graphs, device):
    print_header(
        "Two hops, in ms", "Graph", "`SIGN`", "`FairHops`", "Speed-up", "With nothing to match"
    )
    for name, graph in graphs.items():
        data = graph.clone().to(device)
        single_group = data.clone().update({"sens": torch.zeros_like(data.sens)})
        calls = (T.SIGN(2), data), (FairHops(2), data), (FairHops(2), single_group)
        sign_ms, fair_ms, single_group_ms = time_interleaved(*(partial(*call) for call in calls))
        print_row(
            name,
            format_ms(sign_ms),
            format_ms(fair_ms),
            format_ratio(sign_ms / fair_ms),
            format_ms(single_group_ms),
        )


def report_bipartite_graph():
    """Impute half of the Twitch accounts' ages on the bipartite graph of users and tags."""
    with np.load(Path(workloads.DATA_ROOT, "twitch", "ENGB.npz")) as file:
        age = torch.tensor(file["days"]).float().log1p()
        tags = torch.tensor(file["tags"]).long()
    data = HeteroData(user={"x": age}, tag={"num_nodes": int(tags[1].max()) + 1})
    data["user", "has", "tag"].edge_index = tags.contiguous()
    data = T.ToUndirected()(MaskFeatures(0.5, seed=0)(data))
    missing_mask = data["user"].missing_mask
    add_meta_paths = T.AddMetaPaths([[("user", "tag"), ("tag", "user")]], drop_orig_edge_types=True)
    user_graph = add_meta_paths(data.clone())
    print_header("A bipartite graph", "Imputer", "Edges", "Error in deviations", "ms")
    imputers = GlobalMean(), NeighborMean(), FeaturePropagation(), RegressionPropagation()
    for label, graph, imputer in (
        *(("", data, imputer) for imputer in imputers),
        (" after `AddMetaPaths`", user_graph, FeaturePropagation()),
    ):
        error = (imputer(graph)["user"].x - age)[missing_mask].square().mean().sqrt() / age.std()
        duration = format_ms(1000 * time_call(partial(imputer, graph)))
        print_row(
            f"`{type(imputer).__name__}`{label}", f"{graph.num_edges:,}", f"{error:.3f}", duration
        )


if __name__ == "__main__":
    builders = workloads.STANDARD | {"Twitch FR": workloads.LABELED["Twitch FR"]}
    device = harness.create_parser(__doc__).parse_args().device
    compare_with_sign({name: build_graph() for name, build_graph in builders.items()}, device)
    report_bipartite_graph()
