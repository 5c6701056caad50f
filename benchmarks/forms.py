"""Time each input format relative to a sorted ``edge_index``, and many small graphs."""

from functools import partial

import torch
import torch_geometric
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import add_self_loops

from benchmarks import harness, peers, workloads
from benchmarks.harness import format_ms, format_ratio, print_header, print_row, time_interleaved
from pyg_fair_impute import FeaturePropagation


def iter_format_changes(data):
    """Yield each input format's name, and the attributes of ``data`` that it replaces."""
    edge_index = data.edge_index
    num_nodes = data.num_nodes
    x = data.x
    ones = torch.ones(edge_index.size(1), device=x.device)
    shuffled = edge_index[:, torch.randperm(len(ones), generator=torch.Generator().manual_seed(0))]
    coo = torch.sparse_coo_tensor(edge_index, ones, (num_nodes, num_nodes)).coalesce()
    yield "int32", {"edge_index": edge_index.int()}
    yield "`EdgeIndex`", {"edge_index": torch_geometric.EdgeIndex(edge_index)}
    yield "Sorted by column", {"edge_index": edge_index.flip(0)}
    yield "Shuffled", {"edge_index": shuffled}
    yield "One direction", {"edge_index": edge_index[:, edge_index[0] < edge_index[1]]}
    yield (
        "A tenth repeated",
        {"edge_index": torch.cat([edge_index, shuffled[:, : len(ones) // 10]], 1)},
    )
    yield "Self-loops appended", {"edge_index": add_self_loops(edge_index)[0]}
    yield "Weighted", {"edge_weight": 1 + edge_index.sum(0) % 7 * ones}
    yield (
        "Weighted, shuffled",
        {"edge_index": shuffled, "edge_weight": 1 + shuffled.sum(0) % 7 * ones},
    )
    matrices = {"COO": coo, "CSR": coo.to_sparse_csr(), "CSC": coo.to_sparse_csc()}
    if torch_geometric.typing.WITH_TORCH_SPARSE:
        from torch_sparse import SparseTensor

        matrices["`SparseTensor`"] = SparseTensor.from_edge_index(
            edge_index, sparse_sizes=(num_nodes, num_nodes)
        )
    if num_nodes <= 5000:
        matrices["dense"] = coo.to_dense()
    for layout, adj_t in matrices.items():
        yield f"`adj_t`, {layout}", {"edge_index": None, "adj_t": adj_t}
    for dtype in torch.float64, torch.float16, torch.bfloat16:
        yield f"`x` {str(dtype).removeprefix('torch.')}", {"x": x.to(dtype)}
    yield "`x` non-contiguous", {"x": x.t().contiguous().t()}
    yield "`x` sparse", {"x": x.nan_to_num(0).to_sparse()}
    yield "`x` integer", {"x": (1000 * x).nan_to_num(0).long()}
    yield "Integer mask", {"missing_mask": data.missing_mask.long()}
    yield "Groups as floats", {"sens": data.sens.float()}
    yield "Groups as strings", {"sens": [f"group {group}" for group in data.sens.tolist()]}


def iter_variants(data):
    """Yield each input format's name, and ``data`` in that format."""
    for name, changes in iter_format_changes(data):
        yield name, Data(**(data.to_dict() | changes))
    nodes = {key: data[key] for key in ("x", "missing_mask", "sens")}
    yield "`HeteroData`", HeteroData(a=nodes, a__to__a={"edge_index": data.edge_index})
    yield "`Batch` of one", Batch.from_data_list([data])


def report_format_cost(device):
    imputer = FeaturePropagation(epsilon=0.025)
    columns = {}
    for graph_name in "German", "Credit":
        data = workloads.mask_graph(workloads.STANDARD[graph_name](), 0.5, device=device)
        columns[graph_name] = {}
        for name, variant in iter_variants(data):
            baseline_ms, variant_ms = time_interleaved(
                partial(imputer, data), partial(imputer, variant), seconds_each=0.6
            )
            columns[graph_name][name] = format_ratio(variant_ms / baseline_ms)
    print_header("Time over that with a sorted `edge_index`", "Form", *columns)
    for name in columns["German"]:
        print_row(name, *(column.get(name, "") for column in columns.values()))


def report_small_graphs(device):
    print_header("Graphs of 30 nodes", "Call", "Baseline", "Baseline ms", "Ours ms", "Speed-up")
    graphs = [
        workloads.mask_graph(workloads.build_tiny_graph(seed), 0.5, device=device, seed=seed)
        for seed in range(1000)
    ]
    imputer = FeaturePropagation()
    pyg_calls = [peers.prepare_pyg(graph) for graph in graphs[:50]]
    pyg_ms, our_ms = time_interleaved(
        lambda: [call() for call in pyg_calls], lambda: list(map(imputer, graphs[:50]))
    )
    print_row(
        "One graph",
        "PyG",
        format_ms(pyg_ms / 50),
        format_ms(our_ms / 50),
        format_ratio(pyg_ms / our_ms),
    )
    batch = Batch.from_data_list(graphs)
    for epsilon in None, 0:
        imputer = FeaturePropagation(epsilon=epsilon, infeasible="closest")
        loop_ms, our_ms = time_interleaved(
            lambda imputer=imputer: list(map(imputer, graphs)), partial(imputer, batch)
        )
        print_row(
            f"`Batch` of 1,000, ε = {epsilon}",
            "Our loop",
            format_ms(loop_ms),
            format_ms(our_ms),
            format_ratio(loop_ms / our_ms),
        )


if __name__ == "__main__":
    device = harness.create_parser(__doc__).parse_args().device
    report_format_cost(device)
    report_small_graphs(device)
