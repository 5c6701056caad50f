"""The linear operator that every graph imputer inverts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from pyg_fair_impute.linalg.row_chunks import sum_rows


class CsrMatrix(Protocol):
    """The members of ``Adjacency`` that operators and backends read. It documents each one."""

    rowptr: Tensor
    col: Tensor
    weight: Tensor | None
    degree: Tensor
    positive_degree: Tensor
    inverse_degree: Tensor
    fits_float32: bool

    @property
    def row(self) -> Tensor: ...

    def __matmul__(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Operator:
    """The operator ``y − damping · D⁻¹A y``, per column. An entry with zero damping is fixed.

    Multiplied by ``h = D / damping``, it is the symmetric M-matrix ``H = diag(h) − A`` over the
    free entries. Residuals and right-hand sides are stored divided by ``h``.

    Attributes:
        damping: [N, C], boolean or floating. It is zero on isolated nodes, and wherever else
            ``H`` would be singular.
        norm_weight: [N, 1]. The norm of a column is ``sqrt(Σ norm_weight · y²)``.
        null_vector: A positive [N, C] ``y`` whose residual is zero. Required if ``damping``
            exceeds 1.
    """

    adjacency: CsrMatrix
    damping: Tensor
    norm_weight: Tensor
    null_vector: Tensor | None = None

    @cached_property
    def free(self) -> Tensor:
        """The [N, C] mask of the entries to solve for."""
        return self.damping.bool()

    @cached_property
    def _negated_free(self) -> Tensor:
        return -self.free.view(torch.int8)

    def compute_residual(
        self, y: Tensor, rhs: Tensor | None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Compute ``rhs − operator(y)`` in the dtype of ``y``, with zeros on the fixed entries.

        If ``dtype`` is passed, the result is cast to it and is not differentiable.
        """
        coefficient = self.adjacency.inverse_degree.to(y.dtype)
        if self.damping.dtype != torch.bool:
            coefficient = coefficient * self.damping
        # Fused operations, since each pass over a large matrix is significant on a GPU.
        negated_residual = torch.addcmul(
            y if rhs is None else y - rhs, self.adjacency @ y, coefficient, value=-1
        )
        out = None if dtype is None else torch.empty_like(y, dtype=dtype)
        return torch.mul(negated_residual, self._negated_free, out=out)

    def compute_diagonal(self, dtype: torch.dtype) -> Tensor:
        """Compute ``h``, broadcastable to [N, C]. On fixed entries it is positive but arbitrary."""
        degree = self.adjacency.positive_degree.to(dtype)
        if self.damping.dtype == torch.bool:
            return degree
        return degree / self.damping.where(self.free, 1).to(dtype)

    def compute_norm(self, y: Tensor) -> Tensor:
        """Compute the weighted norm of each column of ``y``, in float64."""
        weight = self.norm_weight.to(y.dtype)
        return sum_rows(lambda y, weight: y.square().mul_(weight).sum(0), y, weight).sqrt_()

    def list_working_dtypes(self, result_dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """Return the dtypes in which to iterate for a ``result_dtype`` solution, fastest first."""
        if result_dtype == torch.float32 and self.adjacency.fits_float32:
            return torch.float32, torch.float64
        return (torch.float64,)
