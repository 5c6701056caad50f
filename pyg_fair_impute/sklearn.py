"""A scikit-learn transformer for tables."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch_geometric.data import Data

from pyg_fair_impute.data import get_node_sets
from pyg_fair_impute.data.categorical_spans import write_categorical_spans
from pyg_fair_impute.data.column_types import ColumnType, to_numbers
from pyg_fair_impute.data.filled_frame import insert_filled_values
from pyg_fair_impute.data.fitted_columns import add_labels
from pyg_fair_impute.data.node_ids import hash_ids
from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.names import FeatureNames, to_builtin_label
from pyg_fair_impute.transforms.imputer import Imputer
from pyg_fair_impute.transforms.tree_propagation import TreePropagation

__all__ = ["FairImputer"]

_ID_COLUMN_REMEDY = "pass it in keep=, or drop it"


class FairImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Transformer that imputes a ``DataFrame`` or an array with the state learned by ``fit``.

    Columns may hold numbers, text, categories, booleans, dates and durations. Known cells are
    returned unchanged. So is a category not seen in ``fit``, which counts as unknown when the row's
    other cells are imputed. A row's result depends on that row and its index label alone, except
    that rows equal in both take different draws, in their order, so that ε holds among them.

    The result is an array. After ``set_output(transform="pandas")`` it is a ``DataFrame`` with the
    columns, the index and the dtypes of the input.

    Args:
        sens: The group column, by name or index, or a list of them for their intersections. It
            passes through, and is not a predictor. A row in which it is missing is in no group. A
            group not seen in ``fit`` raises.
        epsilon: The maximum difference between a column's group means, in standard deviations or,
            for categories, as a fraction. A dict sets one for each column. In a column that is
            complete in ``fit``, it applies to the cells that ``transform`` fills. With ``sens``,
            the default is ``"observed"``: the gap among the known cells, plus two standard errors.
        keep: Columns that pass through unread, such as ids.
        imputer: The imputer that estimates the cells: by default ``TreePropagation()``. Its
            ``infeasible``, ``fill_value``, ``bounds`` and ``projection`` apply.

    Attributes:
        fitted_: The underlying :class:`Fitted` transform.

    Example:
        >>> table = pd.DataFrame({"job": ["cook", "vet", "cook"], "age": [20.0, 60.0, 40.0]})
        >>> imputer = FairImputer().set_output(transform="pandas").fit(table)
        >>> imputer.transform(pd.DataFrame({"job": [None], "age": [30.0]}))
            job   age
        0  cook  30.0
    """

    def __init__(
        self,
        sens: Hashable | Sequence[Hashable] | None = None,
        epsilon: float | str | dict[Any, float | str] | None = None,
        *,
        keep: Hashable | Sequence[Hashable] | None = None,
        imputer: Imputer | None = None,
    ) -> None:
        self.sens = sens
        self.epsilon = epsilon
        self.keep = keep
        self.imputer = imputer

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit every column, also the complete ones, which new rows may lack. ``y`` is ignored.

        Raises:
            InfeasibleError: If too few cells are missing for a column to meet ``epsilon``.
        """
        table = self._validate_table(X, reset=True)
        group_indices = _resolve_column_indices(table, "sens", self.sens)
        keep_indices = _resolve_column_indices(table, "keep", self.keep)
        feature_indices = [
            index for index in range(table.shape[1]) if index not in group_indices + keep_indices
        ]
        if not feature_indices:
            raise ValueError("X has no column to impute besides sens and keep: pass fewer of them")
        # Pickles store _groups, _names, _types and fitted_ by name: do not rename them.
        self._groups = group_indices
        self._names = [to_builtin_label(table.columns[index]) for index in feature_indices]
        self._types = {
            index: ColumnType.from_series(table.iloc[:, index], _ID_COLUMN_REMEDY)
            for index in feature_indices
        }
        data = self._build_graph(table, has_ids=isinstance(X, pd.DataFrame))
        self.fitted_ = self._configure_imputer().fit(data)
        return self

    def transform(self, X: Any) -> Any:
        """Return a copy of ``X`` with its missing cells imputed."""
        check_is_fitted(self, "fitted_")
        table = self._validate_table(X, reset=False)
        data = self._build_graph(table, has_ids=isinstance(X, pd.DataFrame))
        filled = table.copy()
        input_x = data.x.numpy()
        imputed_x = self.fitted_(data).x.numpy()
        for feature_index, (column_index, column_type) in enumerate(self._types.items()):
            missing_mask = np.isnan(input_x[:, feature_index])
            if not missing_mask.any():
                continue
            column = table.iloc[:, column_index]
            if column_type.kind == "whole" and column.dtype.kind == "f":
                column_type = ColumnType()
            # Each value is its own rounding group, so that no row depends on another.
            group_index = np.arange(missing_mask.sum())
            values = column_type.decode_values(imputed_x[missing_mask, feature_index], group_index)
            column = insert_filled_values(column, missing_mask, values, column_type, column)
            filled.isetitem(column_index, column.array)
        output_format = getattr(self, "_sklearn_output_config", {}).get("transform")
        as_frame = (output_format or get_config()["transform_output"]) == "pandas"
        return filled if as_frame else filled.to_numpy(copy=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validate_table(self, X: Any, reset: bool) -> pd.DataFrame:
        """Run scikit-learn's input validation, and return ``X`` as a ``DataFrame``."""
        if isinstance(X, pd.DataFrame) and X.size:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        has_text = isinstance(X, np.ndarray) and X.dtype.kind in "OU" and _has_text(X)
        dtype = None if has_text else [np.float64, np.float32]
        X = validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite="allow-nan")
        return pd.DataFrame(X)

    def _build_graph(self, table: pd.DataFrame, has_ids: bool) -> Data:
        """Encode ``table`` with the fitted column types, as a graph without edges."""
        x = np.empty((len(table), len(self._types)))
        categorical_spans = []
        for feature_index, (column_index, column_type) in enumerate(self._types.items()):
            column = table.iloc[:, column_index]
            if column_type.kind == "category":
                labels = [to_builtin_label(label) for label in column.dropna().unique()]
                column_type = add_labels(column_type, labels)
                categorical_spans.append(slice(feature_index, feature_index + 1))
            if column_type.kind in ("number", "whole"):
                x[:, feature_index] = to_numbers(column, "convert it, or fit again with it as text")
            else:
                x[:, feature_index] = column_type.encode_column(column)
        data = Data(x=torch.from_numpy(x), feature_names=FeatureNames(self._names))
        if has_ids:
            data.node_ids = hash_ids(table.index)
        write_categorical_spans(get_node_sets(data)[0], categorical_spans, x.shape[1])
        for name, column_index in zip(self._group_attribute_names, self._groups, strict=True):
            data[name] = table.iloc[:, column_index].to_numpy(object)
        return data

    @property
    def _group_attribute_names(self) -> tuple[str, ...]:
        """The graph attributes that hold the group columns. ``fitted_`` stores these names."""
        return tuple(f"sens[{index}]" if index else "sens" for index in range(len(self._groups)))

    def _configure_imputer(self) -> Imputer:
        """Validate ``self.imputer``, and return it with the group and ε options set."""
        imputer = TreePropagation() if self.imputer is None else self.imputer
        if not isinstance(imputer, Imputer) or (imputer.uses_graph and imputer.needs_graph):
            raise ValueError(
                "imputer must be one that needs no edges: pass TreePropagation(), "
                f"RegressionPropagation() or GlobalMean() (got {type(imputer).__name__})"
            )
        if imputer.epsilon is not None:
            raise ValueError("FairImputer sets its imputer's ε: pass epsilon= to FairImputer")
        if not self._groups:
            if self.epsilon is not None:
                raise ValueError("epsilon requires groups: pass the group column in sens=")
            return imputer
        epsilon: Any = "observed" if self.epsilon is None else self.epsilon
        is_number = isinstance(imputer.with_options(epsilon=epsilon).epsilon, float)
        if is_number and imputer.infeasible == "raise":
            imputer = imputer.with_options(infeasible="skip_complete")
        names = self._group_attribute_names
        return imputer.with_options(
            epsilon=epsilon,
            epsilon_unit="std",
            sens=names if len(names) > 1 else names[0],
            unknown_group=np.nan,
        )


def _has_text(X: np.ndarray) -> bool:
    return any(isinstance(value, str) for value in X.flat)


def _resolve_column_indices(table: pd.DataFrame, option_name: str, selection: Any) -> list[int]:
    """Return the indices of ``selection``: None, a column name or index, or a list of them."""
    if selection is None:
        return []
    keys = selection if pd.api.types.is_list_like(selection) else [selection]
    columns = list(table.columns)
    indices = []
    for key in keys:
        if key in columns:
            indices.append(columns.index(key))
        elif isinstance(key, int | np.integer) and -len(columns) <= key < len(columns):
            indices.append(int(key) % len(columns))
        else:
            raise ValueError(
                f"X has no column {key!r}: pass an existing column name or index in {option_name}= "
                f"(got {format_list('column', columns)})"
            )
    return indices
