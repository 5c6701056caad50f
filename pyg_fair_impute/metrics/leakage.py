"""Group leakage: how well a classifier predicts the groups from the features."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.core import Groups
from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.data import Features, Sens, checks, read_features
from pyg_fair_impute.data.categories import decode_categories
from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.linalg import to_numpy
from pyg_fair_impute.metrics.cross_validation import compute_cross_validated_auc
from pyg_fair_impute.metrics.risk import compute_finite_means, require_columns
from pyg_fair_impute.metrics.selection import Mask, read_compared_groups, select_node_sets

# Each of the two folds needs two nodes of a group.
MIN_GROUP_SIZE = 4
# A class is subsampled to these limits on its rows, its entries and its ratio to the other class,
# but never below the minimum.
_MAX_CLASS_SAMPLE = 30_000
_MAX_CLASS_ENTRIES = 3_000_000
_MAX_CLASS_RATIO = 10
_MIN_CLASS_SAMPLE = 2000


def group_leakage(
    data: Data | HeteroData,
    seed: int = 0,
    *,
    sens: Sens = "sens",
    unknown_group: Any = None,
    mask: Mask = None,
    node_type: str | None = None,
    attr: str = "x",
) -> float:
    """Return the AUC with which boosted trees predict a node's group from its row of ``x``.

    The AUC is cross-validated over two stratified folds. 0.5 is chance, and 1 identifies every
    node's group. An AUC under 0.5 counts as 0.5. With more than two groups, the result is the
    largest one-vs-rest AUC. For a ``Batch``, it is that of its worst graph.

    On a large graph, at most 30,000 nodes of a group and as many of the rest are sampled, and
    fewer above 100 columns. For a group of n nodes the standard error is about 0.3/√n to 0.5/√n,
    so the largest AUC of many small groups exceeds 0.5 by chance. Category codes count as
    numbers unless their column is marked as categorical.

    Args:
        data: A graph with a filled ``x`` and groups.
        seed: Selects the sample and the folds. The global random generators are not affected.
        sens: The attribute with the groups, or a tuple of attributes for their intersections.
        unknown_group: A value of ``sens`` that means "in no group". Such nodes are excluded.
        mask: The nodes to include, as a boolean tensor or the name of an attribute.
        node_type: The node type to measure in a ``HeteroData``. By default, the worst of those
            that have the groups.
        attr: The node attribute to measure, instead of ``x``.

    Raises:
        ValueError: If a graph has fewer than two groups, a group has fewer than four nodes, or an
            included value is not finite.

    Example:
        >>> sens = torch.arange(100) % 2
        >>> group_leakage(Data(x=sens + torch.zeros(100), sens=sens))
        1.0
    """
    seed = checks.check_integer("seed", seed, 0)
    aucs = []
    for nodes in select_node_sets(data, node_type, sens, attr):
        features = read_features(nodes)
        groups = read_compared_groups(nodes, sens, unknown_group, mask)
        require_columns(features)
        compute_finite_means(features, groups)  # Raises for a value that is not finite.
        aucs.append(compute_leakage(features.x, groups, features, seed))
    return max(aucs)


def compute_leakage(x: Tensor, groups: Groups, features: Features, seed: int) -> float:
    """Compute :func:`group_leakage` for ``x``, whose columns are those of ``features``."""
    is_too_small = (groups.sizes > 0) & (groups.sizes < MIN_GROUP_SIZE)
    if is_too_small.any():
        labels = [groups.labels[group] for group in is_too_small.any(0).nonzero()[:, 0].tolist()]
        location = features.nodes.format_location(is_too_small.any(1))
        raise ValueError(
            f"The leakage is undefined for {format_list('group', labels)}{location}: merge such "
            f"groups, or exclude them with mask= (got under {MIN_GROUP_SIZE} nodes)"
        )
    categories = decode_categories(features, x)
    group_index = groups.index.cpu().numpy()
    grouped_rows = np.flatnonzero(group_index < groups.count)
    graph_index = groups.cell.cpu().numpy()[grouped_rows] // (groups.count + 1)
    sorted_rows = grouped_rows[graph_index.argsort(kind="stable")]
    max_auc = 0.5
    for graph_rows in np.split(sorted_rows, np.bincount(graph_index).cumsum()[:-1]):
        # One generator for each graph, so that its AUC does not depend on the rest of the batch.
        rng = np.random.default_rng(seed)
        for rows, target in _iter_one_vs_rest_samples(graph_rows, group_index, x.size(1), rng):
            numbers, codes = _gather_rows(x, categories, rows)
            max_auc = max(max_auc, compute_cross_validated_auc(numbers, codes, target, rng))
    return max_auc


def estimate_leakage_cost(group_sizes: np.ndarray, column_count: int) -> float:
    """Return the rough time of :func:`compute_leakage`, relative to 30,000 nodes and 13 columns."""
    classifier_count = len(group_sizes) if len(group_sizes) > 2 else 1
    row_count = min(int(group_sizes.sum()), 2 * _MAX_CLASS_SAMPLE)
    # Growing a tree has an overhead for each node and bin, which the offsets stand for.
    return classifier_count * (row_count + 20_000) / 50_000 * (column_count + 7) / 20


def _iter_one_vs_rest_samples(
    rows: np.ndarray, group_index: np.ndarray, column_count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield a shuffled sample of ``rows`` for each group, and the mask of its smaller class.

    The AUC does not depend on the ratio of the classes, so each is subsampled by itself. That
    keeps every node of a small group.
    """
    rows = rng.permutation(rows)
    row_groups = group_index[rows]
    labels = np.unique(row_groups)
    max_size = max(_MIN_CLASS_SAMPLE, min(_MAX_CLASS_SAMPLE, _MAX_CLASS_ENTRIES // column_count))
    # Two groups need only one classifier.
    for label in labels if len(labels) > 2 else labels[:1]:
        classes = rows[row_groups == label], rows[row_groups != label]
        # A tie goes to the class with the first row, so that renaming the groups changes nothing.
        minority, majority = sorted(classes, key=lambda members: (len(members), members[0]))
        minority = minority[:max_size]
        majority = majority[:max_size][: max(_MIN_CLASS_SAMPLE, _MAX_CLASS_RATIO * len(minority))]
        sample = np.concatenate([minority, majority])
        yield sample, np.arange(len(sample)) < len(minority)


def _gather_rows(
    x: Tensor, categories: list[CategoricalFeature], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numeric columns of ``rows``, and a column of codes for each of ``categories``."""
    is_numeric = np.ones(x.size(1), bool)
    codes = np.empty((len(rows), len(categories)), np.int64)
    for index, feature in enumerate(categories):
        is_numeric[feature.columns] = False
        codes[:, index] = feature.codes[rows]
    values = to_numpy(x.detach()[torch.from_numpy(rows).to(x.device)].double())
    return values[:, is_numeric], codes
