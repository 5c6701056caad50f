"""Filling a categorical column: a mixture of models, weighted by their validation likelihood.

The cost of the trees grows with the number of classes, so only the frequent categories are
classes. The rare ones are predicted by the regression over the neighbors, and by contingency
tables with the other columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.methods.indicators import MAX_JOINT_CATEGORIES
from pyg_fair_impute.methods.trees.boosting import (
    MIN_TRAINING_ROWS,
    fit_boosted_trees,
    iter_validation_masks,
    sample_training_rows,
)
from pyg_fair_impute.methods.trees.predictors import TreeInputs

_MIN_CLASS_SIZE = 20
# Least squares ranks categories well, but is often underconfident in the best one. So its scores
# are also a component when raised to this power.
_SHARPENING_EXPONENT = 2
_MAX_BINS = 1024
_EM_ITERATIONS = 30
_MIN_COMPONENT_WEIGHT = 0.01
_BLOCK_ENTRIES = 2**22


class CategoryProbabilities(NamedTuple):
    """One distribution over the categories for each node: node i has ``table[row_index[i]]``."""

    table: csr_array
    row_index: np.ndarray

    def get_likelihoods(self, codes: np.ndarray) -> np.ndarray:
        """Return the probability of each node's entry of ``codes``."""
        return self.table[self.row_index, codes]

    def to_dense(self, codes: np.ndarray) -> np.ndarray:
        """Return every node's probabilities [nodes, len(codes)] of ``codes``."""
        return self.table[:, codes][self.row_index].toarray()


@dataclass(frozen=True, eq=False)
class Forest:
    """The boosted classifiers of one categorical column, one for each fold, which are averaged.

    Attributes:
        last_class: The codes from this one on are merged into one class.
        last_code_fraction: The fraction of that class whose code is ``last_class``. That code gets
            this fraction of the class's probability, and the higher codes get none.
    """

    x_column: int
    classifiers: list[Any]
    last_class: int
    last_code_fraction: float

    def predict_probabilities(self, inputs: TreeInputs, rows: np.ndarray) -> CategoryProbabilities:
        predictors, _ = inputs.build_predictors(self.x_column, rows)
        class_probabilities = np.zeros((len(rows), self.last_class + 1))
        for classifier in self.classifiers:
            fold_probabilities = classifier.predict_proba(predictors) / len(self.classifiers)
            class_probabilities[:, classifier.classes_] += fold_probabilities
        return self.to_category_probabilities(inputs, class_probabilities)

    def to_category_probabilities(
        self, inputs: TreeInputs, class_probabilities: np.ndarray
    ) -> CategoryProbabilities:
        """Convert ``class_probabilities`` [nodes, last_class + 1], which it overwrites."""
        row_count = len(class_probabilities)
        class_probabilities[:, self.last_class] *= self.last_code_fraction
        table = csr_array(class_probabilities.astype(np.float32))
        table.resize(row_count, inputs.categories[self.x_column].count)
        return CategoryProbabilities(table, np.arange(row_count))


@dataclass(frozen=True, eq=False)
class ContingencyTable:
    """The distribution of the categories conditional on one other column of ``x``.

    Attributes:
        bin_edges: The lower edge of each bin of ``predictor_column``.
        frequencies: [bins + 1, K]. The last row is for a missing predictor.
    """

    predictor_column: int
    bin_edges: np.ndarray
    frequencies: csr_array

    def predict_probabilities(self, inputs: TreeInputs, rows: np.ndarray) -> CategoryProbabilities:
        values = inputs.get_values(self.predictor_column)[rows]
        return CategoryProbabilities(self.frequencies, _find_bins(self.bin_edges, values))


# An integer stands for the regression's scores, raised to that power.
Component = int | Forest | ContingencyTable
# Pairs of a weight and a component.
Mixture = list[tuple[float, Component]]
# Indexed by a feature's first column.
MIXTURE = StateKey[Mixture]("mixture of a categorical column")


def predict_category_scores(
    members: list[tuple[TreeInputs, CategoryScores]],
    x_column: int,
    graph_rows: np.ndarray,
    seed: int,
) -> CategoryScores:
    """Return the mixtures' scores for the nodes of one graph that miss the feature ``x_column``.

    Args:
        members: The inputs of that graph, each with its regression's scores for the whole batch.
        graph_rows: The indices in the batch of the graph's nodes.
    """
    main_inputs, main_scores = members[0]
    feature = main_scores.feature
    missing_rows = np.flatnonzero(main_inputs.categories[x_column].missing)
    missing_count = len(missing_rows)

    predictions: list[tuple[float | np.ndarray, CategoryProbabilities]] = []
    prior_weight = np.ones((missing_count, 1))
    for inputs, linear_scores in members:
        member_weight: float | np.ndarray = 1.0
        if inputs.weight is not None:
            indicator_weights = inputs.weight[np.ix_(missing_rows, inputs.x_columns == x_column)]
            member_weight = indicator_weights.mean(1, keepdims=True)
        prior_weight -= member_weight
        components = _predict_components(
            inputs, x_column, linear_scores, graph_rows, missing_rows, seed
        )
        predictions += [(member_weight * weight, table) for weight, table in components]
    if prior_weight.any():
        prior = CategoryProbabilities(csr_array(feature.frequencies), np.zeros(missing_count, int))
        predictions.append((prior_weight.clip(0), prior))

    scores = CategoryScores(
        feature,
        graph_rows[missing_rows],
        main_scores.codes[:missing_count, :0],
        main_scores.values[:missing_count, :0],
    )
    block_size = max(MAX_JOINT_CATEGORIES, _BLOCK_ENTRIES // max(1, missing_count))
    for codes in np.split(np.arange(feature.count), range(block_size, feature.count, block_size)):
        terms = (weight * probabilities.to_dense(codes) for weight, probabilities in predictions)
        scores = scores.merge_scores(codes, sum(terms, np.zeros(())))
    return scores


def _predict_components(
    inputs: TreeInputs,
    x_column: int,
    linear_scores: CategoryScores,
    graph_rows: np.ndarray,
    missing_rows: np.ndarray,
    seed: int,
) -> Iterator[tuple[float, CategoryProbabilities]]:
    """Yield the weight of each component of a mixture, and its prediction for ``missing_rows``."""
    key = MIXTURE.with_index(x_column)
    fit_mixture = partial(_fit_mixture, inputs, x_column, linear_scores, graph_rows, seed)
    if len(missing_rows):
        mixture = inputs.state.learn_value(key, fit_mixture)
    else:
        # Only a fit needs a model. The regression alone gives empty scores of the right width.
        inputs.state.record_value(key, fit_mixture)
        mixture = _create_regression_mixture()
    for weight, component in mixture:
        if isinstance(component, int):
            yield weight, _normalize_scores(linear_scores, graph_rows[missing_rows], component)
        else:
            yield weight, component.predict_probabilities(inputs, missing_rows)


def _create_regression_mixture() -> Mixture:
    """Return the mixture whose only component is the regression's scores."""
    return [(1.0, 1)]


def _fit_mixture(
    inputs: TreeInputs,
    x_column: int,
    linear_scores: CategoryScores,
    graph_rows: np.ndarray,
    seed: int,
) -> Mixture:
    """Fit the components, and weight them by their likelihoods on the validation rows."""
    codes = inputs.categories[x_column].codes
    rows = sample_training_rows(codes >= 0, seed)
    if len(rows) < MIN_TRAINING_ROWS or (max_code := codes.max()) == 0:
        return _create_regression_mixture()
    validation_mask = np.any(list(iter_validation_masks(len(rows))), 0)
    validation_rows = rows[validation_mask]
    validation_codes = codes[validation_rows]

    # Each component, with its likelihood of each validation row.
    candidates: list[tuple[Component, np.ndarray]] = []
    for exponent in (1, _SHARPENING_EXPONENT):
        probabilities = _normalize_scores(linear_scores, graph_rows[validation_rows], exponent)
        candidates.append((exponent, probabilities.get_likelihoods(validation_codes)))

    # Codes are in descending order of frequency, so the frequent ones are a prefix.
    counts = np.bincount(codes[rows])[:MAX_JOINT_CATEGORIES]
    last_class = int(min(max_code, (counts >= _MIN_CLASS_SIZE).cumprod().sum()))
    if last_class > 0:
        forest, out_of_fold = _fit_forest(inputs, x_column, rows, last_class, seed)
        probabilities = forest.to_category_probabilities(inputs, out_of_fold[validation_mask])
        candidates.append((forest, probabilities.get_likelihoods(validation_codes)))
    if last_class < max_code:
        candidates.extend(_fit_contingency_tables(inputs, x_column, validation_rows))

    components, likelihoods = zip(*candidates, strict=True)
    weights = _fit_mixture_weights(np.stack(likelihoods, 1)).tolist()
    return [
        (weight, component)
        for weight, component in zip(weights, components, strict=True)
        if weight > _MIN_COMPONENT_WEIGHT
    ]


def _normalize_scores(
    scores: CategoryScores, rows: np.ndarray, exponent: int
) -> CategoryProbabilities:
    """Return the positive scores of ``rows`` to the power ``exponent``, as probabilities.

    With an exponent of 1, a row is scaled only if its sum exceeds 1.
    """
    codes = scores.codes[rows]
    values = scores.values[rows].clip(0) ** exponent
    values /= values.sum(1, keepdims=True).clip(1 if exponent == 1 else 1e-30)
    rowptr = np.arange(len(rows) + 1) * codes.shape[1]
    table = csr_array((values.ravel(), codes.ravel(), rowptr), (len(rows), scores.feature.count))
    return CategoryProbabilities(table, np.arange(len(rows)))


def _fit_forest(
    inputs: TreeInputs, x_column: int, rows: np.ndarray, last_class: int, seed: int
) -> tuple[Forest, np.ndarray]:
    """Return a forest fitted on ``rows``, and its out-of-fold class probabilities.

    These are [len(rows), last_class + 1], and zero for a row that no fold validates.
    """
    codes = inputs.categories[x_column].codes
    predictors, is_categorical = inputs.build_predictors(x_column, rows, seed)
    target = codes[rows].clip(max=last_class)
    out_of_fold = np.zeros((len(rows), last_class + 1))
    classifiers = []
    for validation_mask in iter_validation_masks(len(rows)):
        # scikit-learn cannot validate on a class that is absent from the training rows.
        validation_mask &= np.isin(target, target[~validation_mask])
        if len(np.unique(target[~validation_mask])) < 2:
            continue
        classifier = fit_boosted_trees(
            predictors, is_categorical, target, validation_mask, seed, inputs.is_fallback
        )
        classifiers.append(classifier)
        entries = np.ix_(np.flatnonzero(validation_mask), classifier.classes_)
        out_of_fold[entries] = classifier.predict_proba(predictors[validation_mask])
    last_code_fraction = (codes == last_class).sum() / (codes >= last_class).sum()
    return Forest(x_column, classifiers, last_class, last_code_fraction), out_of_fold


def _fit_contingency_tables(
    inputs: TreeInputs, x_column: int, validation_rows: np.ndarray
) -> Iterator[tuple[ContingencyTable, np.ndarray]]:
    """Yield a table for each predictor, with the leave-one-out likelihoods of the given rows."""
    feature = inputs.categories[x_column]
    known = ~feature.missing
    for predictor_column in inputs.select_predictor_columns(x_column):
        values = inputs.get_values(predictor_column)
        bin_edges = np.unique(values[~np.isnan(values)])
        if predictor_column not in inputs.categories and len(bin_edges) > _MAX_BINS:
            bin_edges = bin_edges[np.arange(_MAX_BINS) * len(bin_edges) // _MAX_BINS]
        bins = _find_bins(bin_edges, values)
        known_bins = bins[known]
        bin_sizes = np.bincount(known_bins, minlength=len(bin_edges) + 1)
        frequencies = csr_array(
            (1 / bin_sizes[known_bins], (known_bins, feature.codes[known])),
            (len(bin_sizes), feature.count),
        )

        validation_bins = bins[validation_rows]
        sizes = bin_sizes[validation_bins]
        counts = frequencies[validation_bins, feature.codes[validation_rows]] * sizes
        likelihoods = (counts - 1).clip(0) / (sizes - 1).clip(1)
        yield ContingencyTable(predictor_column, bin_edges, frequencies), likelihoods


def _find_bins(bin_edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the bin index of each of ``values``, or ``len(bin_edges)`` for NaN."""
    bins = (bin_edges.searchsorted(values, "right") - 1).clip(0)
    return np.where(np.isnan(values), len(bin_edges), bins)


def _fit_mixture_weights(likelihoods: np.ndarray) -> np.ndarray:
    """Return the maximum-likelihood weights for ``likelihoods`` [rows, components], by EM."""
    weights = np.ones(likelihoods.shape[1])
    likelihoods = likelihoods + 1e-4  # A row may have probability zero in every component.
    for _ in range(_EM_ITERATIONS):
        weights *= (likelihoods / (likelihoods @ weights)[:, None]).mean(0)
    return weights
