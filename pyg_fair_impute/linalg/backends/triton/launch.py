"""The tiling of a kernel's work, and repeated launches with the same arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import triton
from torch import Tensor


class Tiling(NamedTuple):
    """The tile shape of one program, and the maximum number of programs along the rows.

    They do not depend on the GPU, so neither does the order of a sum.
    """

    rows: int
    columns: int
    max_programs: int
    warps: int = 4

    def count_programs(self, row_count: int) -> int:
        """Return the size of the grid along ``row_count`` rows."""
        return min(max(1, triton.cdiv(row_count, self.rows)), self.max_programs)


class Launch:
    """A kernel with bound arguments.

    Only the first call goes through Triton's dispatch, which takes four times as long as a launch.
    """

    def __init__(
        self, kernel: Any, tiling: Tiling, program_count: int, width: int, *arguments: Any
    ) -> None:
        vector_width = 1 if width % 4 else 4
        vector_count = width // vector_width
        self.kernel = kernel
        self.warps = tiling.warps
        self.arguments = *arguments, vector_count, tiling.rows, tiling.columns, vector_width
        self._grid = program_count, triton.cdiv(width, tiling.columns), 1
        self._compiled_launch: Callable[[], Any] | None = None

    def __call__(self) -> None:
        if self._compiled_launch is not None:
            self._compiled_launch()
            return
        compiled = self.kernel[self._grid](*self.arguments, num_warps=self.warps)
        if compiled is not None:  # The interpreter compiles nothing.
            raw_arguments = [
                argument.data_ptr() if isinstance(argument, Tensor) else argument
                for argument in self.arguments
            ]
            self._compiled_launch = partial(compiled[self._grid], *raw_arguments)
