"""Parsing localized numbers, and formatting imputed values in the same way."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyg_fair_impute.data.rounding import round_preserving_sums, round_to_integers

Cells = Sequence[str] | np.ndarray

_GROUPING_CHARACTERS = " '’\u00a0\u202f"
_UNIT_PATTERN = f"[$€£¥%][{_GROUPING_CHARACTERS}]?|[{_GROUPING_CHARACTERS}][$€£¥%]"
_MAX_DECIMAL_PLACES = 12
_FORMAT_SAMPLE_SIZE = 1000
# A column is discrete if at least this fraction of its known values occur more than once, and it
# has at least this many of them. Its imputed values are then drawn from the known ones.
_MIN_REPEATED_FRACTION = 0.99
_MIN_DISCRETE_SAMPLE_SIZE = 20


def _compile_non_numeric_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    """Compile a pattern that matches each non-empty line that is not a number."""
    digit_group = rf"[{thousands_mark}{_GROUPING_CHARACTERS}][0-9]{{3}}"
    integer = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{digit_group})+)"
    mantissa = rf"(?:{integer}(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)"
    exponent = r"(?:[eE][-+]?[0-9]{1,2})?"
    prefix = f"(?:[-+−]?(?:{_UNIT_PATTERN})?|(?:{_UNIT_PATTERN})[-+−])"
    return re.compile(f"^(?!{prefix}{mantissa}{exponent}(?:{_UNIT_PATTERN})?$).+$", re.M)


_NON_NUMERIC_PATTERNS = {
    ".": _compile_non_numeric_pattern(".", ","),
    ",": _compile_non_numeric_pattern(",", "."),
}


def find_non_numeric(cells: Cells, decimal_mark: str) -> list[str]:
    """Return the non-empty ``cells`` that are not numbers under ``decimal_mark``."""
    return _NON_NUMERIC_PATTERNS[decimal_mark].findall("\n".join(cells))


def parse_numbers(cells: Cells, decimal_mark: str) -> np.ndarray:
    """Return ``cells`` as floats, ignoring thousands separators, currency signs and %."""
    translation = dict.fromkeys(f".,$€£¥%{_GROUPING_CHARACTERS}") | {decimal_mark: ".", "−": "-"}
    return np.array("\n".join(cells).translate(str.maketrans(translation)).split(), float)


@dataclass(frozen=True, eq=False)
class NumberFormat:
    """The precision and notation of a numeric column, inferred from its known cells.

    Attributes:
        known_cells: The text of the distinct known cells.
        known_values: The value of each row that is not missing.
    """

    known_cells: Cells
    known_values: np.ndarray
    decimal_mark: str

    def round_values(self, values: np.ndarray, group_index: np.ndarray) -> np.ndarray:
        """Round ``values`` to the column's precision, preserving each group's sum.

        In a discrete column, such as codes or ratings, they are rounded to the known values.
        """
        grid, counts = np.unique(self.known_values, return_counts=True)
        known_count = len(self.known_values)
        is_repetitive = counts[counts > 1].sum() >= _MIN_REPEATED_FRACTION * known_count
        if is_repetitive and known_count >= _MIN_DISCRETE_SAMPLE_SIZE:
            lower_index = (grid.searchsorted(values, "right") - 1).clip(0)
            upper_index = (lower_index + 1).clip(max=len(grid) - 1)
            return round_preserving_sums(values, grid[lower_index], grid[upper_index], group_index)
        decimal_places = self._count_decimal_places()
        if decimal_places is None:
            return values
        scale = 10**decimal_places
        return round_to_integers(values * scale, group_index) / scale

    def format_values(self, values: np.ndarray) -> list[str]:
        """Return ``values`` as text, with the column's decimal mark, zero padding and unit."""
        sample = self.known_cells[:_FORMAT_SAMPLE_SIZE]
        min_digits = min(
            len(re.split(r"\D", cell.partition(self.decimal_mark)[2])[0]) for cell in sample
        )
        prefix = _find_affix(f"^-?({_UNIT_PATTERN})", sample[0])
        suffix = _find_affix(f"({_UNIT_PATTERN})$", sample[0])
        # Adding zero turns -0.0 into 0.0.
        distinct_values, inverse = np.unique(values + 0.0, return_inverse=True)
        texts = []
        for value in distinct_values:
            digits = np.format_float_positional(
                abs(value), trim="k" if min_digits else "-", min_digits=min_digits
            )
            sign = "-" if value < 0 else ""
            texts.append(sign + prefix + digits.replace(".", self.decimal_mark) + suffix)
        return [texts[index] for index in inverse.tolist()]

    def _count_decimal_places(self) -> int | None:
        """Return the fewest decimal places that represent the known values, or None if too many."""
        for decimal_places in range(_MAX_DECIMAL_PLACES):
            if (self.known_values.round(decimal_places) == self.known_values).all():
                return decimal_places
        return None


def _find_affix(pattern: str, cell: str) -> str:
    match = re.search(pattern, cell)
    return match[1] if match else ""
