"""Time one GCN epoch on Credit, against the same layers on a plain edge_index."""

import time
from functools import partial

import torch
from torch.nn.functional import dropout
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import ToSparseTensor

from benchmarks.harness import create_parser, format_ms, format_ratio, print_header, print_row
from benchmarks.workloads import DATA_ROOT
from pyg_fair_impute.datasets import CreditDefaulter
from pyg_fair_impute.evaluation import train


class PlainGCN(torch.nn.Module):
    """The baseline: two `GCNConv` layers with torch's dropout, and no `PreparedGraph`."""

    def __init__(self, in_channels, out_channels, cached=False):
        super().__init__()
        self.first = GCNConv(in_channels, 64, cached=cached)
        self.second = GCNConv(64, out_channels, cached=cached)

    def forward(self, x, edge_index):
        hidden = dropout(self.first(x, edge_index).relu(), 0.5, self.training)
        return self.second(hidden, edge_index)


def measure_epoch_ms(data, model, epochs):
    """Return the milliseconds per training step and validation pass, with setup amortized."""
    train(data, model, max_epochs=1)  # A first run may compile kernels.
    clock = time.process_time if data.x.is_cpu else time.perf_counter
    start = clock()
    epochs_run = train(data, model, max_epochs=epochs).epochs
    return 1000 * (clock() - start) / epochs_run


def main():
    args = create_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    data = CreditDefaulter(DATA_ROOT)[0].to(args.device)
    prepared_ms = measure_epoch_ms(data, "gcn", 50)
    print_header("A GCN epoch on Credit, one thread", "Model", "ms", "Against ours")
    print_row('`"gcn"`', format_ms(prepared_ms), "")
    sparse_data = ToSparseTensor(layout=torch.sparse_csr)(data)
    for name, graph, model, epochs in [
        ("`GCNConv` on `edge_index`", data, PlainGCN, 2),
        (
            "`GCNConv(cached=True)` on a CSR `adj_t`",
            sparse_data,
            partial(PlainGCN, cached=True),
            15,
        ),
    ]:
        baseline_ms = measure_epoch_ms(graph, model, epochs)
        print_row(name, format_ms(baseline_ms), format_ratio(baseline_ms / prepared_ms))


if __name__ == "__main__":
    main()
