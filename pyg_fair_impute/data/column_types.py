"""Encoding a pandas column as float64 values, and decoding them to its original dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyg_fair_impute.data.categorical_spans import set_graph_attribute
from pyg_fair_impute.data.nodes import NodeSet
from pyg_fair_impute.data.rounding import round_to_integers
from pyg_fair_impute.names import ColumnTypes, to_builtin_label

# The results of ``pd.api.types.infer_dtype`` that convert to float64.
_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty")
# Dates and durations are in days in x. The keys are NumPy's units, from the coarsest.
_TICKS_PER_DAY = {"D": 1, "h": 24, "m": 1440, "s": 86_400, "ms": 86_400_000, "us": 86_400_000_000}
# A text column is an id if it has at least this many values, of which this fraction are distinct.
_MIN_ID_COUNT = 20
_MIN_ID_DISTINCT_FRACTION = 0.9
# A text column is a corrupt numeric one if it has more distinct numbers than this, and few
# distinct non-numeric values: up to this many, or a tenth as many as it has numbers.
_MAX_NUMERIC_LABELS = 12
_MAX_NON_NUMERIC_VALUES = 3
_DEFAULT_ID_REMEDY = "pass it in node_id=, or list the other columns in features="


# Pickles store this class's module path, and pickles and saved graphs store its field names and
# ``kind`` values: do not rename them.
@dataclass(frozen=True)
class ColumnType:
    """The encoding of one column, in types that ``torch.load(weights_only=True)`` accepts.

    Attributes:
        kind: "number", "whole" (integer-valued), "category", "date" or "duration".
        dtype: The name of the pandas dtype, or "date" for ``datetime.date`` objects.
        labels: For categories, the label of each code.
        ordered: Whether the categories are ordered.
        step: For dates and durations, the coarsest NumPy unit that represents the known values.
        zone: For dates, the time zone.
    """

    kind: str = "number"
    dtype: str = "float64"
    labels: tuple[Any, ...] = ()
    ordered: bool = False
    step: str = ""
    zone: str | None = None

    @classmethod
    def from_series(cls, column: pd.Series, id_remedy: str = _DEFAULT_ID_REMEDY) -> "ColumnType":
        """Infer the type of ``column``. If it holds ids, raise with ``id_remedy`` as the advice."""
        known = column.dropna()
        dtype = str(column.dtype)
        if isinstance(column.dtype, pd.CategoricalDtype):
            labels = tuple(map(to_builtin_label, column.cat.categories))
            return cls("category", "category", labels, bool(column.cat.ordered))
        inferred_type = pd.api.types.infer_dtype(known)
        if inferred_type == "boolean":
            return cls("category", dtype, (False, True))
        if column.dtype.kind in "mM" or inferred_type in ("date", "datetime", "timedelta"):
            return cls._from_times(known, "date" if inferred_type == "date" else dtype)
        if inferred_type in _NUMERIC_TYPES or not len(known):
            numbers = to_numbers(known, "")
            is_integer = len(known) and (numbers == numbers.round()).all()
            return cls("whole" if is_integer else "number", dtype)
        labels = tuple(sorted(dict.fromkeys(map(to_builtin_label, known.unique())), key=str))
        _check_text_is_categorical(known, labels, id_remedy)
        return cls("category", dtype, labels)

    @classmethod
    def _from_times(cls, known: pd.Series, dtype: str) -> "ColumnType":
        times = _to_time_dtype(known)
        zone = getattr(times.dtype, "tz", None)
        for step in _TICKS_PER_DAY:
            ticks = _to_naive_times(times, step)
            if (ticks.astype(f"{ticks.dtype.char}8[{step}]") == ticks).all():
                break
        kind = "duration" if times.dtype.kind == "m" else "date"
        return cls(kind, dtype, step=step, zone=zone and str(zone))

    def encode_column(self, column: pd.Series) -> np.ndarray:
        """Return ``column`` as a new float64 array, with NaN for every kind of null."""
        if self.kind == "category":
            indices, distinct_labels = pd.factorize(column)
            code_by_label = {label: code for code, label in enumerate(self.labels)}
            codes = [
                code_by_label.get(to_builtin_label(label), np.nan) for label in distinct_labels
            ]
            return np.array([*codes, np.nan])[indices]  # A null has the index -1.
        if not self.step:
            return to_numbers(column, "pass the table that was passed to from_frames")
        ticks = _to_naive_times(_to_time_dtype(column), self.step)
        ticks = ticks.astype(f"{ticks.dtype.char}8[{self.step}]")
        return np.where(np.isnat(ticks), np.nan, ticks.view(np.int64) / _TICKS_PER_DAY[self.step])

    def decode_values(self, x: np.ndarray, group_index: np.ndarray) -> pd.Series:
        """Return ``x`` in the column's dtype, or in a wider one if that cannot represent it.

        Rounding preserves the sum of each group in ``group_index``.
        """
        known_mask = ~np.isnan(x)
        if self.kind == "category":
            return self._decode_categories(x, known_mask)
        if self.kind != "number":
            x = x * _TICKS_PER_DAY.get(self.step, 1)
            # Remove the round-off error of the conversion to days and back.
            x = np.where(abs(x - x.round()) <= 2 * np.spacing(abs(x)), x.round(), x)
            x[known_mask] = round_to_integers(x[known_mask], group_index[known_mask])
        if not self.step:
            return _cast_if_representable(pd.Series(x), self.dtype)
        ticks = np.where(known_mask, x, 0).astype(np.int64)
        type_code = "m" if self.kind == "duration" else "M"
        times = pd.Series(ticks.view(f"{type_code}8[{self.step}]")).where(known_mask)
        if self.zone and self.step == "D":
            times = times.dt.tz_localize(self.zone, np.ones(len(x), bool), "shift_forward")
        elif self.zone:
            times = times.dt.tz_localize("UTC").dt.tz_convert(self.zone)
        return times.dt.date if self.dtype == "date" else times.astype(self.dtype)

    def _decode_categories(self, x: np.ndarray, known_mask: np.ndarray) -> pd.Series:
        valid_mask = np.isin(x, range(len(self.labels))) | ~known_mask
        if not valid_mask.all():
            raise ValueError(
                f"holds {x[~valid_mask][0]:g}, which is not the code of a category: fill it with "
                "an imputer of this package, and scale x only afterwards"
            )
        labels = pd.Index(self.labels, tupleize_cols=False)
        codes = np.where(known_mask, x, -1).astype(np.int64)
        column = pd.Series(pd.Categorical.from_codes(codes, labels, self.ordered))
        if self.dtype in ("category", "object", "str", "string", "boolean"):
            return column.astype(self.dtype)
        nullable_column = column.astype("boolean" if self.dtype == "bool" else object)
        return _cast_if_representable(nullable_column, self.dtype)


def read_column_types(nodes: NodeSet, num_columns: int) -> list[ColumnType]:
    """Return each column's type. Columns that ``from_frames`` did not create are plain numbers."""
    stored = nodes.get_graph_attribute("column_types", ColumnTypes)
    records = stored.columns if stored and len(stored.columns) <= num_columns else []
    column_types = [ColumnType(**record) for record in records]
    return column_types + [ColumnType()] * (num_columns - len(column_types))


def write_column_types(nodes: NodeSet, column_types: Sequence[ColumnType]) -> None:
    records = [vars(column_type) for column_type in column_types]
    set_graph_attribute(nodes, "column_types", ColumnTypes(records))


def to_numbers(column: pd.Series, remedy: str) -> np.ndarray:
    """Return a numeric ``column`` as a new float64 array, with NaN for every kind of null.

    Any other column raises ``ValueError``, with ``remedy`` as the advice.
    """
    known_mask = column.notna().to_numpy()
    values = column[known_mask]
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    if len(values) and pd.api.types.infer_dtype(values) not in _NUMERIC_TYPES:
        # Report the entry that made the column text, if there is one.
        non_numeric_mask = pd.to_numeric(values.astype(str), errors="coerce").isna().to_numpy()
        if not non_numeric_mask.any():
            remedy = "convert it with pd.to_numeric"
        example = values.iloc[[non_numeric_mask.argmax()]]
        raise ValueError(
            f"The column {column.name!r} must hold numbers: {remedy} "
            f"(got {example.tolist()[0]!r} in row {example.index.tolist()[0]!r})"
        )
    numbers = np.full(len(column), np.nan)
    numbers[known_mask] = values.to_numpy(np.float64)
    return numbers


def looks_like_ids(num_distinct: int, num_known: int) -> bool:
    return num_known >= _MIN_ID_COUNT and num_distinct >= _MIN_ID_DISTINCT_FRACTION * num_known


def looks_like_corrupt_numbers(num_numeric: int, num_non_numeric: int) -> bool:
    """Return whether a column is numeric but for a few values. Both count distinct values."""
    max_non_numeric = max(_MAX_NON_NUMERIC_VALUES, num_numeric / 10)
    return num_numeric > _MAX_NUMERIC_LABELS and 0 < num_non_numeric <= max_non_numeric


def _check_text_is_categorical(known: pd.Series, labels: Sequence[Any], id_remedy: str) -> None:
    """Raise if the text in ``known`` looks like corrupt numbers or like ids."""
    num_non_numeric = int(pd.to_numeric(pd.Series(map(str, labels)), errors="coerce").isna().sum())
    if looks_like_corrupt_numbers(len(labels) - num_non_numeric, num_non_numeric):
        # This raises, and reports the first non-numeric value.
        to_numbers(known, "replace such markers with NaN, or make it a pd.Categorical")
    if looks_like_ids(len(labels), len(known)):
        remedy = id_remedy if num_non_numeric else f"convert it with pd.to_numeric, or {id_remedy}"
        raise ValueError(
            f"The column {known.name!r} looks like an id, not a category: {remedy} "
            f"(got {len(labels):,} distinct values in {len(known):,} rows)"
        )


def _to_time_dtype(column: pd.Series) -> pd.Series:
    """Convert ``column`` to a ``datetime64`` or ``timedelta64`` dtype."""
    if column.dtype.kind in "mM":
        return column
    is_duration = pd.api.types.infer_dtype(column.dropna()) == "timedelta"
    return pd.to_timedelta(column) if is_duration else pd.to_datetime(column)


def _to_naive_times(times: pd.Series, step: str) -> np.ndarray:
    """Drop the time zone: keep the local date if ``step`` is "D", and otherwise convert to UTC."""
    if getattr(times.dtype, "tz", None) is not None:
        times = times.dt.tz_localize(None) if step == "D" else times.dt.tz_convert(None)
    return times.to_numpy()


def _cast_if_representable(values: pd.Series, dtype: str) -> pd.Series:
    """Cast ``values`` to ``dtype`` if it can represent them; NumPy's int and bool have no null."""
    if dtype == "object":
        return values
    try:
        converted = values.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return values
    return converted if converted.dtype.kind == "f" or (converted == values).all() else values
