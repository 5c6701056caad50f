"""Compile the CPU kernels into Numba's cache: ``python -m pyg_fair_impute.precompile``."""

from collections.abc import Iterator
from copy import copy
from itertools import product

import torch
from torch_geometric.data import Batch, Data

import pyg_fair_impute as fair
from pyg_fair_impute.linalg.backends.dispatch import MIN_KERNEL_ENTRIES
from pyg_fair_impute.linalg.blocks import SIMD_WIDTH

_NODE_COUNT = MIN_KERNEL_ENTRIES // 4
_DTYPES = torch.float32, torch.float64


def compile_kernels() -> None:
    """Compile every kernel for every signature, by running the imputers on sample graphs."""
    for data in _generate_graphs():
        # A small tol makes the solver use float64 for float32 values.
        for imputer in fair.NeighborMean(), fair.FeaturePropagation(tol=1e-7):
            imputer(data)
        for projection in "match", "once", "each_step":
            fair.FeaturePropagation(epsilon=0, projection=projection, max_shift=torch.inf)(data)
        fair.GraphRegularization(epsilon=0, projection="once", bounds="observed")(data)
        fair.GlobalMean(epsilon=0).fit(data)(data)
        filled = fair.RegressionPropagation(epsilon=0).fit(data)(data)
        fair.FairQuantiles().fit(filled)(filled)
        fair.ConfidencePropagation()(data)
        fair.NeighborMean()(copy(data).update({"edge_index": data.edge_index.int()}))
        fair.GlobalMean(epsilon=0, projection="once")(Batch.from_data_list([data, data]))
    fair.SimilarityGraph()(data)


def _generate_graphs() -> Iterator[Data]:
    """Yield graphs with unsorted edges, for each dtype, weight dtype and panel width."""
    generator = torch.Generator().manual_seed(0)
    widths = SIMD_WIDTH // 2, SIMD_WIDTH * torch.get_num_threads()
    for dtype, weight_dtype, width in product(_DTYPES, (None, *_DTYPES), widths):
        x = torch.rand(_NODE_COUNT, width, dtype=dtype, generator=generator)
        x[torch.rand(x.shape, generator=generator) < 0.5] = torch.nan
        edge_index = torch.randint(_NODE_COUNT, (2, MIN_KERNEL_ENTRIES), generator=generator)
        data = Data(x=x, edge_index=edge_index, sens=torch.arange(_NODE_COUNT) % 2)
        if weight_dtype is not None:
            data.edge_weight = torch.rand(
                edge_index.size(1), dtype=weight_dtype, generator=generator
            )
        yield data


if __name__ == "__main__":
    compile_kernels()
