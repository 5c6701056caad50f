"""``GATConv`` as sparse products, with no matrix of edges × channels.

PyG's layer materializes that matrix for every kind of edge input, which on the Credit graph makes
an epoch over 20 times slower and takes about 12 times the additional memory.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu_, pad
from torch_geometric.nn import GATConv

from pyg_fair_impute.linalg import Adjacency, select_backend
from pyg_fair_impute.linalg.adjacency import build_undirected_adjacency


class SparseAttention:
    """The sparsity pattern of an attention matrix, and the products with that matrix.

    As in ``GATConv``, each node has exactly one self-loop, and edge weights are ignored.
    """

    def __init__(self, adjacency: Adjacency) -> None:
        num_nodes = adjacency.num_nodes
        edge_index = torch.stack([adjacency.row, adjacency.col])
        if adjacency.weight is not None:
            edge_index = edge_index[:, adjacency.weight > 0]
        nodes = torch.arange(num_nodes, dtype=edge_index.dtype, device=edge_index.device)
        row, col = torch.cat([edge_index, nodes.expand(2, -1)], 1)
        self.pattern = build_undirected_adjacency(row, col, None, num_nodes)
        # For each entry (i, j), the index of the entry (j, i).
        self.transpose_index = self.pattern.col.argsort(stable=True).int()

    @torch.compiler.disable
    def apply_layer(self, layer: GATConv, x: Tensor) -> Tensor:
        """Return the output of the single-head ``layer`` for the features ``x``."""
        target_score = x @ (layer.att_dst.flatten() @ layer.lin.weight)
        source_score = x @ (layer.att_src.flatten() @ layer.lin.weight)
        # The linear map commutes with aggregation, so aggregate on the side with fewer channels.
        aggregate_first = x.size(1) < layer.out_channels
        messages = x if aggregate_first else layer.lin(x)
        device = self.transpose_index.device
        out = _SoftmaxAggregation.apply(
            self,
            layer.negative_slope,
            target_score.to(device),
            source_score.to(device),
            messages.to(device),
        ).to(x.device)
        return (layer.lin(out) if aggregate_first else out) + layer.bias

    def compute_product(self, weight: Tensor, x: Tensor) -> Tensor:
        """Return ``W @ x``, where ``W`` has this pattern and the entries ``weight``."""
        # Constructing an Adjacency would take an extra product, to compute its degrees.
        pattern = self.pattern
        matrix: Any = SimpleNamespace(
            rowptr=pattern.rowptr, row=pattern.row, col=pattern.col, weight=weight
        )
        return select_backend(len(weight), weight).multiply_sparse(matrix, x.contiguous())

    def compute_transposed_product(self, weight: Tensor, x: Tensor) -> Tensor:
        """Return ``Wᵀ @ x``, where ``W`` has this pattern and the entries ``weight``."""
        return self.compute_product(weight.index_select(0, self.transpose_index), x)


class _SoftmaxAggregation(torch.autograd.Function):
    """The function ``out_i = Σ_j softmax_j(LeakyReLU(target_score_i + source_score_j)) x_j``."""

    @staticmethod
    def forward(
        ctx: Any,
        attention: SparseAttention,
        negative_slope: float,
        target_score: Tensor,
        source_score: Tensor,
        x: Tensor,
    ) -> Tensor:
        pattern = attention.pattern
        scores = source_score.index_select(0, pattern.col)
        scores.add_(target_score.index_select(0, pattern.row))
        is_negative = scores < 0
        leaky_relu_(scores, negative_slope)
        row_max = torch.segment_reduce(scores, "max", offsets=pattern.rowptr, unsafe=True)
        weight = scores.sub_(row_max.index_select(0, pattern.row)).exp_()
        # With a column of ones appended, the same product gives the softmax's denominator.
        sums = attention.compute_product(weight, pad(x, (0, 1), value=1))
        denominator = sums[:, -1:]
        out = sums[:, :-1] / denominator
        ctx.attention = attention
        ctx.negative_slope = negative_slope
        ctx.save_for_backward(weight, is_negative, denominator, x, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, Tensor, Tensor | None]:
        """Return the gradients of ``target_score``, ``source_score`` and ``x``.

        The gradient of the score of entry (i, j) is ``derivative_ij · grad_i · (x_j − out_i)``,
        which equals ``derivative_ij · left_i · right_j``. Sparse products sum it over each row
        and each column.
        """
        attention = ctx.attention
        weight, is_negative, denominator, x, out = ctx.saved_tensors
        derivative = is_negative.to(weight.dtype).mul_(ctx.negative_slope - 1).add_(1).mul_(weight)
        grad = grad / denominator
        left = torch.cat([grad, -(grad * out).sum(1, keepdim=True)], 1)
        right = pad(x, (0, 1), value=1)
        grad_target = (left * attention.compute_product(derivative, right)).sum(1)
        grad_source = (right * attention.compute_transposed_product(derivative, left)).sum(1)
        x_needs_grad = ctx.needs_input_grad[4]
        grad_x = attention.compute_transposed_product(weight, grad) if x_needs_grad else None
        return None, None, grad_target, grad_source, grad_x
