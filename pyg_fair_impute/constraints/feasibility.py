"""Whether a constraint can be met, and why not."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor


class InfeasibilityCause(IntEnum):
    """Why a column cannot meet ε."""

    NONE = 0
    NOTHING_MISSING = 1
    COMPLETE_GROUPS = 2
    BOUNDS = 3
    MAX_SHIFT = 4
    KNOWN_RANGE = 5
    ROUNDING = 6


@dataclass(frozen=True, eq=False)
class Feasibility:
    """What a correction achieves. Both tables are [graphs, F].

    Attributes:
        epsilon: The ε that it meets: the requested one, or else the smallest feasible one.
        cause: An ``InfeasibilityCause`` for each column.
    """

    epsilon: Tensor
    cause: Tensor

    @classmethod
    def create_feasible(cls, epsilon: Tensor) -> "Feasibility":
        return cls(epsilon, torch.zeros_like(epsilon, dtype=torch.long))

    @property
    def unmet(self) -> Tensor:
        return self.cause.bool()
