"""Selecting and building the predictors from which the trees fill a column."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from pyg_fair_impute.core import Problem
from pyg_fair_impute.core.categories import MAX_TREE_CODES, CategoricalFeature
from pyg_fair_impute.core.state import FittedState, StateKey
from pyg_fair_impute.linalg import SolverOptions, iter_column_blocks, to_numpy
from pyg_fair_impute.linalg.tensors import cache_on_owner
from pyg_fair_impute.methods.indicators import append_frequent_indicators
from pyg_fair_impute.methods.regression.co_missing import assign_strata, count_hiding_strata
from pyg_fair_impute.methods.regression.ensemble import predict_known_entries, predict_members
from pyg_fair_impute.methods.regression.neighborhood import Neighborhood
from pyg_fair_impute.methods.regression.propagation import winsorize_problem
from pyg_fair_impute.methods.standardization import StandardizedColumns, find_varying_columns

# In a wider matrix, the trees read only the columns most correlated with the target.
_MAX_PREDICTOR_COLUMNS = 32
# scikit-learn has a high setup cost for categorical predictors, so small ones are one-hot encoded.
_MAX_ONE_HOT_CATEGORIES = 8
# The regression's estimate is rounded to this step, in standard deviations: the low-order digits
# of a leave-one-out estimate leak the value that was left out.
_QUANTIZATION_STEP = 1 / 8
# In a clique, a known entry's neighbour mean falls as its own value rises, which trees can learn.
# So the means are dithered for training, with normal noise of this many standard deviations.
_DITHER_SCALE = 0.1
# In a fit, so few missing entries do not show which columns new nodes will miss together.
_MAX_UNINFORMATIVE_MISSING_COUNT = 10

# For one target: the other columns of ``x`` that it reads, the mask of its own varying columns of
# ``TreeInputs.z``, and the number of categories of each categorical one among the former.
PredictorSelection = tuple[list[int], np.ndarray, dict[int, int]]
# Indexed by a column of ``x``.
PREDICTORS = StateKey[PredictorSelection]("predictors of a column")


class NeighborStatistics(NamedTuple):
    """Aggregates [N, C] of the known entries of other nodes.

    Attributes:
        one_hop_weight: The total weight of the neighbors in ``one_hop_mean``.
    """

    one_hop_mean: np.ndarray
    one_hop_weight: np.ndarray
    two_hop_mean: np.ndarray


@dataclass(frozen=True, eq=False)
class TreeInputs:
    """The arrays, on the host, from which every column's predictors are built.

    The matrices are [N, C], over the varying numeric columns and the indicators of the frequent
    categories. An ``x_column`` indexes the problem's ``x``, where a categorical feature has the
    index of its first column. A ``z_column`` indexes these matrices.

    Attributes:
        x_columns: [C], the column of ``x`` that each column comes from.
        z: The standardized values, with zero on the missing entries.
        linear_estimate: The regression's leave-one-out estimate of ``z``.
        hidden_estimate: The same with co-missing columns hidden, except when serving.
        strata: [N], which decide the columns that each row hides, or None when serving.
        weight: The weight of that estimate and of its trees in the result, or None for 1.
        neighbors: None if the model uses no edges.
        categories: The categorical features, by their ``x_column``.
    """

    standardized: StandardizedColumns
    state: FittedState
    x_columns: np.ndarray
    z: np.ndarray
    missing: np.ndarray
    linear_estimate: np.ndarray
    hidden_estimate: np.ndarray
    strata: np.ndarray | None
    weight: np.ndarray | None
    neighbors: NeighborStatistics | None
    categories: dict[int, CategoricalFeature]

    @classmethod
    def build_members(cls, problem: Problem, options: SolverOptions) -> "list[TreeInputs]":
        """Return the inputs for each member of the regression, or none if no column varies."""
        joint_problem, x_columns = append_frequent_indicators(problem)
        joint_problem = winsorize_problem(joint_problem)
        varying_columns = find_varying_columns(joint_problem)
        if not len(varying_columns):
            return []
        standardized = StandardizedColumns.from_problem(
            joint_problem, varying_columns, select_regression_dtype(problem)
        )
        z = to_numpy(standardized.z.float())
        missing = to_numpy(standardized.missing)
        members = predict_members(standardized, options)
        if problem.must_be_batch_invariant:
            hidden_estimates, strata = [member.prediction for member in members], None
        else:
            hidden_estimates = predict_known_entries(standardized, members)
            strata = to_numpy(assign_strata(standardized))[:, 0]
        return [
            cls(
                standardized=standardized,
                state=member.state,
                x_columns=to_numpy(x_columns[varying_columns]),
                z=z,
                missing=missing,
                linear_estimate=to_numpy(member.prediction.float()),
                hidden_estimate=to_numpy(hidden_estimate.float()),
                strata=strata,
                weight=None if member.weight is None else to_numpy(member.weight.float()),
                neighbors=None
                if member.from_neighbors is None
                else _compute_neighbor_statistics(standardized),
                categories={feature.columns.start: feature for feature in problem.categories},
            )
            for member, hidden_estimate in zip(members, hidden_estimates, strict=True)
        ]

    @property
    def problem(self) -> Problem:
        """The winsorized problem, with the indicators appended."""
        return self.standardized.problem

    @property
    def is_fallback(self) -> bool:
        """Whether this is the model without edges of a fit that has edges."""
        return self.neighbors is None and self.problem.has_edges

    def select_rows(self, rows: np.ndarray) -> "TreeInputs":
        """Return the inputs of one graph, whose nodes are ``rows``.

        ``standardized`` and the features' fields other than ``codes`` still cover all nodes.
        """
        if len(rows) == len(self.z):
            return self
        neighbors = self.neighbors
        if neighbors is not None:
            neighbors = NeighborStatistics(*(matrix[rows] for matrix in neighbors))
        return replace(
            self,
            z=self.z[rows],
            missing=self.missing[rows],
            linear_estimate=self.linear_estimate[rows],
            hidden_estimate=self.hidden_estimate[rows],
            strata=None if self.strata is None else self.strata[rows],
            weight=None if self.weight is None else self.weight[rows],
            neighbors=neighbors,
            categories={
                x_column: replace(feature, codes=feature.codes[rows])
                for x_column, feature in self.categories.items()
            },
        )

    def get_z_column(self, x_column: int) -> int:
        """Return the first column of ``z`` that comes from ``x_column``."""
        return int((self.x_columns == x_column).argmax())

    def get_values(self, x_column: int) -> np.ndarray:
        """Return a column's standardized values or codes [N], with NaN where it is missing."""
        if (feature := self.categories.get(x_column)) is not None:
            return np.where(feature.missing, np.nan, feature.codes.astype(np.float32))
        z_column = self.get_z_column(x_column)
        return np.where(self.missing[:, z_column], np.nan, self.z[:, z_column])

    def select_predictor_columns(self, x_column: int) -> list[int]:
        """Return the other columns of ``x`` from which ``x_column`` is predicted."""
        target_mask = self.x_columns == x_column
        candidates = np.unique(self.x_columns[~target_mask & self._is_varying])
        if len(candidates) > _MAX_PREDICTOR_COLUMNS:
            similarity = np.zeros(self.x_columns.max() + 1)
            np.maximum.at(similarity, self.x_columns, abs(self._gram_matrix[target_mask]).max(0))
            ranking = (-similarity[candidates]).argsort(kind="stable")
            candidates = np.sort(candidates[ranking[:_MAX_PREDICTOR_COLUMNS]])

        # Drop a column that is missing wherever the target is: it would be known only in training.
        missing_with_target = self.missing[self.missing[:, self.get_z_column(x_column)]]
        threshold = _MAX_UNINFORMATIVE_MISSING_COUNT if self.problem.must_learn_every_column else 0
        is_unavailable = missing_with_target.all(0) & (len(missing_with_target) > threshold)
        return [
            column
            for column in candidates.tolist()
            if not is_unavailable[self.get_z_column(column)]
        ]

    def has_co_missing_columns(self, z_column: int) -> bool:
        """Return whether another column tends to be missing in the rows that miss ``z_column``."""
        return self._hiding_counts is not None and bool(self._hiding_counts[:, z_column].any())

    def build_predictors(
        self,
        x_column: int,
        rows: np.ndarray,
        dither_seed: int | None = None,
        hide_co_missing: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictors [len(rows), P] of ``x_column``, and the mask of categorical ones.

        In order: the columns passed as codes, the other columns, the regression's estimate, and
        the neighbor statistics. Fitted trees depend on this order.

        Args:
            dither_seed: For known entries, the seed of the noise on the neighbors' means.
            hide_co_missing: Whether to hide other columns as often as a missing entry lacks them.
        """
        predictor_columns, target_mask, category_counts = self._learn_selection(int(x_column))
        values = {column: self.get_values(column)[rows, None] for column in predictor_columns}
        if hide_co_missing:
            assert self.strata is not None
            assert self._hiding_counts is not None
            hiding_counts = self._hiding_counts[:, self.get_z_column(x_column)]
            for column, column_values in values.items():
                column_values[self.strata[rows] < hiding_counts[self.get_z_column(column)]] = np.nan
        code_columns = [
            column for column, count in category_counts.items() if count > _MAX_ONE_HOT_CATEGORIES
        ]
        blocks = [values.pop(column).clip(max=MAX_TREE_CODES) for column in code_columns]
        for column, column_values in values.items():
            if category_counts.get(column, 0) > 2:
                one_hot = column_values == np.arange(category_counts[column])
                blocks.append(one_hot + 0 * column_values)  # The product propagates NaN.
            else:
                blocks.append(column_values)
        estimate = self.hidden_estimate if hide_co_missing else self.linear_estimate
        estimate = estimate[np.ix_(rows, target_mask)]
        neighbor_blocks = []
        if self.neighbors is not None:
            z_columns = [self.get_z_column(column) for column in (x_column, *predictor_columns)]
            one_hop_mask = target_mask | np.isin(np.arange(len(target_mask)), z_columns)
            neighbor_blocks = [
                self.neighbors.one_hop_mean[np.ix_(rows, one_hop_mask)],
                self.neighbors.two_hop_mean[np.ix_(rows, target_mask)],
            ]
            if dither_seed is not None:
                generator = np.random.default_rng(dither_seed)
                # Without other columns, the regression's estimate is a neighbour mean too.
                for block in neighbor_blocks if predictor_columns else [*neighbor_blocks, estimate]:
                    block += _DITHER_SCALE * generator.standard_normal(block.shape, np.float32)
            neighbor_blocks.append(self.neighbors.one_hop_weight[rows, z_columns[0], None])
        blocks += [(estimate / _QUANTIZATION_STEP).round(), *neighbor_blocks]
        predictors = np.hstack(blocks)
        return predictors, np.arange(predictors.shape[1]) < len(code_columns)

    @cache_on_owner
    def _learn_selection(self, x_column: int) -> PredictorSelection:
        """Return the selection for ``x_column``. It is cached, since a fit may store it once."""
        compute = partial(self._compute_selection, x_column)
        return self.state.learn_value(PREDICTORS.with_index(x_column), compute)

    def _compute_selection(self, x_column: int) -> PredictorSelection:
        predictor_columns = self.select_predictor_columns(x_column)
        target_mask = (self.x_columns == x_column) & self._is_varying
        category_counts = {
            column: int(self.categories[column].codes.max()) + 1
            for column in predictor_columns
            if column in self.categories
        }
        return predictor_columns, target_mask, category_counts

    @cached_property
    def _is_varying(self) -> np.ndarray:
        """[C], whether each column varies in these rows. In one graph of a batch, it may not."""
        return np.count_nonzero(self.z, 0) > 0

    @cached_property
    def _hiding_counts(self) -> np.ndarray | None:
        missing = torch.from_numpy(self.missing)[None]
        counts = count_hiding_strata(~missing, missing)
        return None if counts is None else counts[0].numpy()

    @cached_property
    def _gram_matrix(self) -> np.ndarray:
        return self.z.T @ self.z


def select_regression_dtype(problem: Problem) -> torch.dtype:
    """Return float64 if results must be batch invariant, and otherwise float32.

    The rounding error of a matrix product depends on its number of rows, and could move a value
    across a tree's split threshold.
    """
    return torch.float64 if problem.must_be_batch_invariant else torch.float32


def _compute_neighbor_statistics(standardized: StandardizedColumns) -> NeighborStatistics:
    z = standardized.z
    neighborhood = Neighborhood.from_adjacency(standardized.problem.adjacency, z.dtype)
    statistics = NeighborStatistics(*np.empty((3, *z.shape), np.float32))
    for block in iter_column_blocks(len(z), z.size(1), z.device):
        known = (~standardized.missing[:, block]).to(z.dtype)
        sums = map(to_numpy, neighborhood.compute_sums(z[:, block], known))
        one_hop_sum, one_hop_weight, _, _, two_hop_sum, two_hop_weight, _ = sums
        # A pseudo-count of 0.5 shrinks the means toward the column's, which is zero.
        statistics.one_hop_mean[:, block] = one_hop_sum / (one_hop_weight + 0.5)
        statistics.one_hop_weight[:, block] = one_hop_weight
        statistics.two_hop_mean[:, block] = two_hop_sum / (two_hop_weight + 0.5)
    return statistics
