"""An approximate transport solver: it meets target counts with nearly the highest total score.

A bin is one category of one cell. Each gets a dual variable at which about its target count of
nodes prefer it. The nodes are then assigned greedily, in the order of their regret.
"""

import numpy as np
from scipy.sparse import csr_array

_DUAL_ITERATIONS = 24
# Scores approximate probabilities, so no difference between two exceeds this.
_MAX_SCORE_DIFFERENCE = 2.0


def solve_transport(
    cell: np.ndarray,
    codes: np.ndarray,
    scores: np.ndarray,
    target_counts: np.ndarray,
    tie_break_keys: np.ndarray,
) -> np.ndarray:
    """Return each node's code. A code that is not among a node's ``codes`` has a score of zero.

    Args:
        cell: [M].
        codes, scores: [M, k]. No two nodes may have the same scores.
        target_counts: [cells, K].
        tie_break_keys: [M], which order the nodes that get none of their ``codes``.
    """
    category_count, capacity = target_counts.shape[1], target_counts.flatten()
    bins = cell[:, None] * category_count + codes
    scores = np.where(capacity[bins] > 0, scores, -np.inf)
    duals = _compute_dual_variables(cell, bins, scores, target_counts)
    net_scores = scores - duals[bins]
    fallback_scores = _compute_fallback_scores(duals, target_counts)[cell]

    assigned_bin, pending = np.full(len(cell), -1), np.arange(len(cell))
    for _ in range(codes.shape[1]):
        available = np.where(capacity[bins[pending]] > 0, net_scores[pending], -np.inf)
        has_option = available.max(1, initial=-np.inf) > -np.inf
        pending, available = pending[has_option], available[has_option]
        best_index, best, second = _find_top_two(available, fallback_scores[pending])
        preferred = bins[pending, best_index]
        order = np.lexsort((second - best, preferred))
        pending, preferred = pending[order], preferred[order]
        rank_in_bin = np.arange(len(preferred)) - preferred.searchsorted(preferred)
        is_accepted = rank_in_bin < capacity[preferred]
        assigned_bin[pending[is_accepted]] = preferred[is_accepted]
        pending = pending[~is_accepted]
        capacity -= np.bincount(preferred[is_accepted], minlength=len(capacity))

    unassigned = np.flatnonzero(assigned_bin < 0)
    unassigned = unassigned[np.lexsort((tie_break_keys[unassigned], cell[unassigned]))]
    assigned_bin[unassigned] = np.arange(len(capacity)).repeat(capacity)
    return assigned_bin % category_count


def repair_assignment(cell: np.ndarray, codes: np.ndarray, is_permitted: np.ndarray) -> np.ndarray:
    """Exchange codes along augmenting paths, so that the most nodes get a permitted one."""
    from scipy.sparse.csgraph import maximum_flow

    node_count, category_count = is_permitted.shape
    nodes = np.arange(node_count)
    bins = node_count + cell * category_count + codes
    is_invalid = ~is_permitted[nodes, codes]
    source = node_count + (cell.max() + 1) * category_count
    sink = source + 1
    edge_node, edge_code = is_permitted.nonzero()
    edge_bin = node_count + cell[edge_node] * category_count + edge_code
    # A node with an invalid code needs a bin, and frees a unit of its own.
    tails = np.concatenate([np.where(is_invalid, source, bins), edge_node, bins[is_invalid]])
    heads = np.concatenate([nodes, edge_bin, np.full(is_invalid.sum(), sink)])
    network = csr_array(
        (np.ones(len(tails), np.int32), (tails.astype(np.int32), heads.astype(np.int32))),
        (sink + 1, sink + 1),
    )
    moved_nodes, new_bins = (maximum_flow(network, source, sink).flow[:node_count] > 0).nonzero()
    codes = codes.copy()
    codes[moved_nodes] = (new_bins - node_count) % category_count
    return codes


def _compute_dual_variables(
    cell: np.ndarray, bins: np.ndarray, scores: np.ndarray, target_counts: np.ndarray
) -> np.ndarray:
    """Iterate, moving each dual halfway to the value at which it alone would fill its bin."""
    targets, is_candidate = target_counts.ravel(), scores > -np.inf
    candidate_bins = bins[is_candidate]
    sizes = np.bincount(candidate_bins, minlength=len(targets))
    duals = np.bincount(candidate_bins, scores[is_candidate], len(targets)) / sizes.clip(min=1)
    if not len(candidate_bins):
        return duals
    # Among each bin's sorted candidates, the last that it accepts and the first that it rejects.
    marginal_ranks = np.stack([targets - 1, targets]).clip(0, (sizes - 1).clip(0))
    marginal_index = (sizes.cumsum() - sizes + marginal_ranks).clip(max=len(candidate_bins) - 1)
    for _ in range(_DUAL_ITERATIONS):
        net_scores = scores - duals[bins]
        fallback_scores = _compute_fallback_scores(duals, target_counts)[cell]
        best_index, best, second = _find_top_two(net_scores, fallback_scores)
        preferred = np.arange(len(net_scores)), best_index
        if (np.bincount(bins[preferred], minlength=len(targets)) == targets).all():
            break
        # How far a bin's dual must fall for a node to prefer it.
        regret = np.maximum(best, second)[:, None] - net_scores
        regret[preferred] = second - net_scores[preferred].clip(-_MAX_SCORE_DIFFERENCE * 2)
        regret = regret[is_candidate].clip(-_MAX_SCORE_DIFFERENCE, _MAX_SCORE_DIFFERENCE)
        regret_bits = _flip_negative_bits(regret.astype(np.float32).view(np.int32))
        keys = np.sort((candidate_bins << 32) + regret_bits)
        step = _flip_negative_bits(keys[marginal_index].astype(np.int32)).view(np.float32).mean(0)
        duals -= np.where(sizes > targets, step, step.clip(0)) * (sizes > 0) / 2
    return duals


def _compute_fallback_scores(duals: np.ndarray, target_counts: np.ndarray) -> np.ndarray:
    """Return each cell's best net score for a category with a score of zero."""
    by_cell = duals.reshape(target_counts.shape)
    return -by_cell.min(1, where=target_counts > 0, initial=_MAX_SCORE_DIFFERENCE)


def _find_top_two(
    net_scores: np.ndarray, fallback_scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's argmax, its maximum, and its best alternative."""
    best_index = net_scores.argmax(1)
    index = np.arange(len(net_scores)), best_index
    best = net_scores[index]
    net_scores[index] = -np.inf
    second = np.maximum(net_scores.max(1), fallback_scores)
    net_scores[index] = best
    return best_index, best, second


def _flip_negative_bits(bits: np.ndarray) -> np.ndarray:
    """Convert a float32's bits to an int32 that sorts in the same order, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
