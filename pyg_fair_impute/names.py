"""Column names, labels and types that PyG's operations preserve on a graph.

Saved graphs store these classes by module path, class name and attribute name: do not rename them.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch


class FeatureNames:
    """The names of the columns of ``x``, stored as ``data.feature_names``.

    It behaves like a list and is deliberately not one: PyG treats a list with one entry per node
    or edge as a node or edge attribute, which ``subgraph`` would then slice.

    Args:
        names: One name for each column.

    Example:
        >>> names = FeatureNames(["age", "income"])
        >>> list(names), names[0], names.index("income")
        (['age', 'income'], 'age', 1)
    """

    def __init__(self, names: Iterable[Hashable]) -> None:
        self._names = list(names)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Hashable:
        return self._names[index]

    def index(self, name: Hashable) -> int:
        """Return the index in ``x`` of the column called ``name``."""
        return self._names.index(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FeatureNames | list | tuple) and self._names == list(other)

    def __repr__(self) -> str:
        # `Data` shows shapes, not contents.
        return f"{type(self).__name__}({len(self)})"


class Labels(FeatureNames):
    """The labels of the codes in a node attribute, stored as ``data.<attribute>_labels``.

    PyG's loaders and transforms can index only tensors, so text is stored as codes.

    Example:
        >>> data = Data(sens=torch.tensor([1, 0, 1]), sens_labels=Labels(["f", "m"]))
        >>> [data.sens_labels[code] for code in data.sens]
        ['m', 'f', 'm']
    """


@dataclass
class ColumnTypes:
    """The encoding that ``from_frames`` used for each column, stored as ``data.column_types``.

    Attributes:
        columns: For each column, the fields of its ``ColumnType``.
    """

    columns: list[dict[str, Any]]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.columns)})"


@dataclass
class CategoricalColumns:
    """The columns of ``x`` that hold categories, stored as ``data.categorical``.

    Attributes:
        spans: Column ranges as (start, stop). A single column holds codes, and several are one-hot.
        num_columns: The width of ``x`` when it was marked.
    """

    spans: list[tuple[int, int]]
    num_columns: int

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.spans)})"


def to_builtin_label(value: Any) -> Any:
    """Convert ``value`` to a type that ``torch.load(weights_only=True)`` accepts, else to text."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (str, int, float, bool):
        return value
    if isinstance(value, tuple):
        return tuple(map(to_builtin_label, value))
    return float("nan") if pd.isna(value) else str(value)


torch.serialization.add_safe_globals([CategoricalColumns, ColumnTypes, FeatureNames, Labels])
