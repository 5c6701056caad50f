"""Reading categorical features from the categorical spans of ``x``."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.core import Problem
from pyg_fair_impute.core.categories import CategoricalFeature, CategoryTable
from pyg_fair_impute.core.state import STATELESS, FittedState, Mode, StateKey
from pyg_fair_impute.data.features import Features
from pyg_fair_impute.linalg import Segments, Summary, to_numpy

# Filling a column takes time in proportion to nodes × categories.
MAX_CATEGORIES = 20_000

# Both are indexed by a feature's first column.
CATEGORY_TABLE = StateKey[CategoryTable]("table of categories")
OBSERVED_BLOCK_COLUMNS = StateKey[Tensor]("observed columns of a one-hot block")


def read_categories(features: Features, fallback: Tensor | None = None) -> list[CategoricalFeature]:
    """Validate and encode the known categories of each categorical span.

    Args:
        fallback: Values that broadcast to ``x``. They give the label of a missing row for which
            no known category is permitted.
    """
    return [_read_feature(features, span, fallback) for span in features.categorical_spans]


def decode_categories(
    features: Features, x: Tensor, skip: Tensor | None = None, state: FittedState = STATELESS
) -> list[CategoricalFeature]:
    """Return the categories in a filled ``x``. The rows in the mask ``skip`` count as unknown."""
    categories = []
    for span in features.categorical_spans:
        labels = to_numpy(decode_labels(x[:, span]).double())
        if skip is not None:
            labels = np.where(to_numpy(skip), np.nan, labels)
        categories.append(_learn_feature(x, span, labels, features.nodes.graphs, state))
    return categories


def decode_labels(values: Tensor) -> Tensor:
    """Return the labels [N] that the columns ``values`` of one categorical span encode.

    A one-hot block gives its argmax, because another library's imputer may have left fractions.
    """
    return values[:, 0] if values.size(1) == 1 else values.argmax(1).to(values.dtype)


def mask_categorical_columns(problem: Problem, categories: list[CategoricalFeature]) -> Problem:
    """Return ``problem`` with its categorical columns as known zeros, which an imputer skips."""
    is_categorical = torch.zeros_like(problem.missing[:1])
    for feature in categories:
        is_categorical[:, feature.columns] = True
    count, *statistics = problem.known
    count = count.where(~is_categorical, problem.graphs.sizes[:, None].double())
    return replace(
        problem,
        x=problem.x.masked_fill(is_categorical, 0),
        missing=problem.missing & ~is_categorical,
        known=Summary(count, *(table.masked_fill(is_categorical, 0) for table in statistics)),
        mean=problem.mean.masked_fill(is_categorical, 0),
        categories=tuple(categories),
    )


def _learn_feature(
    x: Tensor, span: slice, labels: np.ndarray, graphs: Segments, state: FittedState
) -> CategoricalFeature:
    """Encode ``labels``, by the table of the fit when serving."""
    key = CATEGORY_TABLE.with_index(span.start)
    feature = CategoricalFeature.from_labels(x, span, labels, graphs, state.recall_value(key))
    state.record_value(key, lambda: feature.table)
    return feature


def _read_feature(features: Features, span: slice, fallback: Tensor | None) -> CategoricalFeature:
    """Validate and encode the known categories of one ``span``."""
    x = features.x.detach()[:, span]
    missing = features.missing[:, span]
    graphs = features.nodes.graphs
    state = features.nodes.state
    is_block = x.size(1) > 1
    if is_block:
        one_hot = _read_one_hot(features, span)
        # A single missing entry among zeros must be the 1.
        is_only_missing = missing & (missing.sum(1, keepdim=True) == 1)
        one_hot = one_hot.where(one_hot.any(1, keepdim=True), is_only_missing)
        is_unknown = ~one_hot.any(1)
        labels = one_hot.view(torch.uint8).argmax(1).double()
        is_observed = state.learn_value(
            OBSERVED_BLOCK_COLUMNS.with_index(span.start), lambda: graphs.sum(one_hot) > 0
        )
        is_permitted = missing & graphs.spread(is_observed)
    else:
        is_unknown = missing[:, 0]
        labels = x[:, 0].double()
        # When serving, the fit's table supplies categories even if no new node has one.
        has_categories = (features.known.size[:, span] > 0) | (state.mode is Mode.SERVE)
        is_permitted = graphs.spread(has_categories)

    if fallback is not None:
        needs_fallback = is_unknown & ~is_permitted.any(1)
        if needs_fallback.any():
            fallback_values = fallback.detach()[:, span].expand_as(x)
            if is_block:
                fallback_values = fallback_values.masked_fill(~missing, -torch.inf)
            labels = decode_labels(fallback_values).double().where(needs_fallback, labels)
            is_unknown = is_unknown & ~needs_fallback

    known_labels = to_numpy(labels.masked_fill(is_unknown, torch.nan))
    feature = _learn_feature(features.x, span, known_labels, graphs, state)
    if feature.count > MAX_CATEGORIES:
        raise ValueError(
            f"A column may have at most {MAX_CATEGORIES:,} categories: merge the rare ones in "
            f"{features.format_span(span)}, or drop it (got {feature.count:,})"
        )
    has_partly_known_rows = is_block and (is_unknown & ~missing.all(1)).any()
    return replace(feature, missing_entries=to_numpy(missing)) if has_partly_known_rows else feature


def _read_one_hot(features: Features, span: slice) -> Tensor:
    """Return the mask of a block's known 1s. Raise if a row cannot be completed to one-hot."""
    x = features.x.detach()[:, span]
    missing = features.missing[:, span]
    is_one = (x == 1) & ~missing
    one_count = is_one.sum(1)
    has_non_binary_value = ~(is_one | missing | (x == 0)).all(1)

    def reject_rows(row_mask: Tensor, cause: str, remedy: str) -> None:
        if row_mask.any():
            raise ValueError(
                f"The one-hot block in {features.format_span(span)} has {cause} at "
                f"{features.nodes.locate_nodes(row_mask)}: {remedy}"
            )

    reject_rows(
        has_non_binary_value | (one_count > 1),
        "other values than one 1 among zeros",
        "mark only one-hot columns",
    )
    reject_rows(
        (one_count == 0) & ~missing.any(1),
        "only zeros",
        "put NaN there if the category is unknown, or add the column that was dropped",
    )
    return is_one
