"""Time inputs whose cost could grow faster than their size."""

from functools import partial

import torch
from torch_geometric.data import Batch, Data

from benchmarks.harness import format_ms, format_ratio, print_header, print_row, time_interleaved
from pyg_fair_impute import FeaturePropagation, GlobalMean, SimilarityGraph, theory


def build_random_graph(num_nodes, column_count=16, group_count=2):
    x = torch.randn(num_nodes, column_count).masked_fill(
        torch.rand(num_nodes, column_count) < 0.4, torch.nan
    )
    x[:group_count] = 0.5
    edge_index = torch.randint(num_nodes, (2, 5 * num_nodes))
    return Data(x=x, edge_index=edge_index, sens=torch.arange(num_nodes) % group_count)


def main():
    torch.manual_seed(0)
    small_graphs = [build_random_graph(20) for _ in range(5000)]
    large_graph = build_random_graph(640, group_count=64)
    inputs = (
        Batch.from_data_list(small_graphs),
        large_graph,
        Batch.from_data_list([*small_graphs, large_graph]),
    )
    print_header("Growth", "Call", "Against", "ms", "Ratio")
    for projection in "match", "once":
        imputer = FeaturePropagation(epsilon=0.01, infeasible="closest", projection=projection)
        small_ms, large_ms, both_ms = time_interleaved(*(partial(imputer, data) for data in inputs))
        name = f'`"{projection}"` on 5,000 small graphs and one with 64 groups'
        print_row(
            name, "The two apart", format_ms(both_ms), format_ratio(both_ms / (small_ms + large_ms))
        )

    similarity_graph = SimilarityGraph(max_neighbors=10)
    tables = [build_random_graph(300, column_count) for column_count in (750, 3000)]
    filled = [GlobalMean()(table) for table in tables]
    calls = {
        "SimilarityGraph": (similarity_graph, tables),
        "total_variation_bounds": (theory.total_variation_bounds, filled),
    }
    for name, (call, table_pair) in calls.items():
        narrow_ms, wide_ms = time_interleaved(*(partial(call, table) for table in table_pair))
        print_row(
            f"`{name}` on 300 × 3,000",
            "300 × 750",
            format_ms(wide_ms),
            format_ratio(wide_ms / narrow_ms),
        )
    batch = Batch.from_data_list(small_graphs[:1000])
    loop_ms, batch_ms = time_interleaved(
        lambda: [similarity_graph(data) for data in small_graphs[:1000]],
        partial(similarity_graph, batch),
    )
    print_row(
        "`SimilarityGraph` on a `Batch` of 1,000",
        "A loop",
        format_ms(batch_ms),
        f"{batch_ms / loop_ms:.2f}×",
    )


if __name__ == "__main__":
    main()
