"""The interfaces that each algorithm implements. ``Constraint`` does the rest for all of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pyg_fair_impute.constraints.box import Box, clip_estimate
from pyg_fair_impute.constraints.group_means import GroupMeans
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import Estimate, Groups
from pyg_fair_impute.linalg.segments import MIN_ROUNDING_ERROR


class FittedCorrection(ABC):
    """A correction for new nodes. To be stored, it must be a dataclass of tensors and numbers."""

    @abstractmethod
    def apply(
        self, estimate: Estimate, groups: Groups, box: Box | None, tie_breaker: TieBreaker
    ) -> Tensor:
        """Return the corrected matrix, each row of which depends on that node alone.

        It may share the memory of ``estimate.x`` only if the estimate is ``owned``.
        """


class Correction(ABC):
    """A change to the numeric columns of one estimate."""

    @abstractmethod
    def apply(self, estimate: Estimate, groups: Groups) -> Tensor:
        """Return the corrected matrix, sharing ``estimate.x`` only if the estimate is ``owned``."""

    @abstractmethod
    def freeze(
        self, estimate: Estimate, groups: Groups, result: Tensor, epsilon: Tensor
    ) -> FittedCorrection:
        """Return the correction for new nodes, given the ``result`` that ``apply`` returned.

        ``epsilon`` [1, F] is the requested one, even where ``result`` could not meet it.
        """


class Projection(ABC):
    """An algorithm that finds the ``Correction`` which brings one estimate within ε.

    Attributes:
        description: Its sentence in the docs of the option ``projection``.
        preserves_one_hot: Whether unmarked one-hot blocks are treated as categorical columns.
        uses_energy_norm: Whether it needs ``Estimate.get_dynamics``. Such a projection depends on
            the whole graph, so it supports neither ``fit`` nor ``bounds``.
        is_user_bounded: Where ``means.box`` is the user's bounds, and not the projection's own.
    """

    description: ClassVar[str] = ""
    preserves_one_hot: ClassVar[bool] = False
    uses_energy_norm: ClassVar[bool] = False

    def __init__(self, means: GroupMeans, tie_breaker: TieBreaker) -> None:
        self.means = means
        self.tie_breaker = tie_breaker
        self.is_user_bounded: Tensor | bool = True

    @classmethod
    def from_means(cls, means: GroupMeans, tie_breaker: TieBreaker) -> "Projection":
        """Return the projection for an estimate. A subclass may choose another class here."""
        return cls(means, tie_breaker)

    def is_identity(self, epsilon: Tensor) -> bool:
        """Return whether the estimate may stay unchanged."""
        return not self.means.exceeds_epsilon(epsilon).any()

    def get_rounding_error(self, epsilon: Tensor) -> Tensor:
        """Return the most [graphs, F] that the result's dtype can add to a corrected gap."""
        means = self.means
        working_error = torch.finfo(means.x.dtype).eps
        is_downcast = means.estimate.problem.rounding > working_error > MIN_ROUNDING_ERROR
        return means.rounding_error * (means.exceeds_epsilon(epsilon) | is_downcast)

    @abstractmethod
    def compute_correction(self, epsilon: Tensor) -> tuple[Correction, Tensor]:
        """Return the correction that meets ``epsilon``, and the farthest that it moves an entry.

        Both tables are [graphs, F], and ``epsilon`` is at least ``means.min_gap``. Later calls on
        the same instance may raise ``epsilon``, but do not lower it.
        """


@dataclass(frozen=True, eq=False)
class FittedIdentity(FittedCorrection):
    """The fitted correction that only clips to the bounds."""

    def apply(
        self, estimate: Estimate, groups: Groups, box: Box | None, tie_breaker: TieBreaker
    ) -> Tensor:
        return clip_estimate(estimate, box)


@dataclass(frozen=True, eq=False)
class IdentityCorrection(Correction):
    """The correction that only clips to the bounds, where ε requires no change."""

    box: Box | None

    def apply(self, estimate: Estimate, groups: Groups) -> Tensor:
        return clip_estimate(estimate, self.box)

    def freeze(
        self, estimate: Estimate, groups: Groups, result: Tensor, epsilon: Tensor
    ) -> FittedIdentity:
        return FittedIdentity()
