"""The entry point: a loop over the incomplete columns, and over the graphs of a batch."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.categories import CategoricalFeature, get_graph_index
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.linalg import Progress, SolverOptions, remap_failed_columns, to_numpy
from pyg_fair_impute.methods.indicators import (
    MAX_JOINT_CATEGORIES,
    build_indicator_problem,
    iter_code_blocks,
)
from pyg_fair_impute.methods.regression.ensemble import predict_standardized
from pyg_fair_impute.methods.regression.propagation import clip_to_known_range
from pyg_fair_impute.methods.standardization import StandardizedColumns
from pyg_fair_impute.methods.trees.boosting import limit_threads
from pyg_fair_impute.methods.trees.categorical import predict_category_scores
from pyg_fair_impute.methods.trees.numeric import predict_residuals
from pyg_fair_impute.methods.trees.predictors import TreeInputs, select_regression_dtype


def propagate_with_trees(problem: Problem, options: SolverOptions, seed: int) -> Estimate:
    """Fill ``problem`` with boosted trees. The filled values have no gradient."""
    with torch.no_grad():
        values, scores = _predict_columns(problem, options, seed)
    estimate = Estimate.filling(problem, values, leave_one_out=values)
    clip_to_known_range(estimate)
    return replace(estimate, scores=tuple(scores))


def _predict_columns(
    problem: Problem, options: SolverOptions, seed: int
) -> tuple[Tensor, list[CategoryScores]]:
    """Return the estimates [N, F], out of fold if known, and the categorical features' scores."""
    # The progress bar counts columns, so the regression's solves show none.
    regression_options = options._replace(progress=Progress(None))
    scores = {
        feature.columns.start: _compute_prior_scores(feature) for feature in problem.categories
    }
    needs_model = to_numpy(problem.missing.any(0)) | problem.must_learn_every_column
    for x_column, feature_scores in scores.items():
        if len(feature_scores.rows):
            needs_model[x_column] = True
    members = TreeInputs.build_members(problem, regression_options) if needs_model.any() else []
    if not members:
        return problem.graphs.spread(problem.mean), list(scores.values())

    main = members[0]
    graphs = [
        (rows, [inputs.select_rows(rows) for inputs in members])
        for rows in _split_rows_by_graph(problem)
    ]
    max_graph_size = max(len(rows) for rows, _ in graphs)
    member_estimates = [inputs.linear_estimate.copy() for inputs in members]
    target_columns = np.intersect1d(main.x_columns, np.flatnonzero(needs_model)).tolist()
    for x_column in options.progress.track_items(target_columns):
        if x_column in scores:
            linear_scores = [
                _compute_linear_scores(problem, inputs, x_column, regression_options)
                for inputs in members
            ]
            with limit_threads(max_graph_size, problem.must_be_batch_invariant):
                graph_scores = [
                    predict_category_scores(
                        list(zip(graph_members, linear_scores, strict=True)), x_column, rows, seed
                    )
                    for rows, graph_members in graphs
                ]
            scores[x_column] = CategoryScores.concatenate(graph_scores)
        else:
            z_column = main.get_z_column(x_column)
            with limit_threads(max_graph_size, problem.must_be_batch_invariant):
                for rows, graph_members in graphs:
                    for inputs, z in zip(graph_members, member_estimates, strict=True):
                        z[rows, z_column] += predict_residuals(inputs, z_column, seed)

    # A known entry without an out-of-fold estimate is NaN, which a weight of 0 must not spread.
    terms = (
        z if inputs.weight is None else np.where(inputs.weight > 0, inputs.weight * z, 0)
        for inputs, z in zip(members, member_estimates, strict=True)
    )
    z = sum(terms, start=next(terms))
    estimates = main.standardized.build_matrix(torch.from_numpy(z).to(problem.x.device))
    return estimates[:, : problem.x.size(1)], list(scores.values())


def _split_rows_by_graph(problem: Problem) -> list[np.ndarray]:
    """Return the row indices of each graph that has nodes."""
    graph_index = get_graph_index(problem.graphs)
    boundaries = np.bincount(graph_index).cumsum()[:-1]
    return [rows for rows in np.split(graph_index.argsort(kind="stable"), boundaries) if len(rows)]


def _compute_prior_scores(feature: CategoricalFeature) -> CategoryScores:
    """Score the missing rows by the categories' frequencies, for a feature that gets no model."""
    scores = CategoryScores.create_empty(feature, feature.missing)
    codes = np.arange(min(MAX_JOINT_CATEGORIES, feature.count))
    frequencies = feature.frequencies[:, codes][feature.graph_index[scores.rows]]
    return scores.merge_scores(codes, frequencies)


def _compute_linear_scores(
    problem: Problem, inputs: TreeInputs, x_column: int, options: SolverOptions
) -> CategoryScores:
    """Return the regression's leave-one-out scores of the feature ``x_column``, for all nodes."""
    feature = inputs.categories[x_column]
    all_rows_mask = np.ones(len(feature.codes), bool)
    scores = CategoryScores.create_empty(replace(feature, missing_entries=None), all_rows_mask)

    indicator_mask = inputs.x_columns == x_column
    indicator_count = indicator_mask.sum()
    z = inputs.linear_estimate[:, indicator_mask]
    scores = _merge_standardized_scores(scores, slice(0, indicator_count), z)
    # The other categories are regressed on the neighbors' indicators, one block at a time.
    if inputs.neighbors is not None:
        for codes in iter_code_blocks(problem, feature, indicator_count):
            block_problem = build_indicator_problem(problem, feature, codes)
            columns = torch.arange(block_problem.x.size(1), device=block_problem.x.device)
            with remap_failed_columns(torch.full_like(columns, x_column), problem.x.size(1)):
                standardized = StandardizedColumns.from_problem(
                    block_problem, columns, select_regression_dtype(problem)
                )
                z = to_numpy(predict_standardized(standardized, options))
            scores = _merge_standardized_scores(scores, codes, z)
    return scores._replace(feature=feature)


def _merge_standardized_scores(
    scores: CategoryScores, codes: slice, z: np.ndarray
) -> CategoryScores:
    """Convert the standardized indicators ``z`` of ``codes`` to probabilities, and merge them."""
    feature = scores.feature
    graph_index = feature.graph_index if len(feature.frequencies) > 1 else [0]
    frequencies = feature.frequencies[:, codes][graph_index]
    probabilities = frequencies + z * np.sqrt(frequencies * (1 - frequencies))
    return scores.merge_scores(np.arange(codes.start, codes.stop), probabilities)
