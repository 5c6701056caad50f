"""The search for pairs of similar rows in a table. Its inputs and outputs are NumPy arrays."""

from pyg_fair_impute.similarity.coordinates import Points, build_points, embed_categories
from pyg_fair_impute.similarity.search import (
    TooManyEdgesError,
    find_edges,
    find_edges_dense,
    get_donor_count,
)
from pyg_fair_impute.similarity.ties import compute_tie_breakers

__all__ = [
    "Points",
    "TooManyEdgesError",
    "build_points",
    "compute_tie_breakers",
    "embed_categories",
    "find_edges",
    "find_edges_dense",
    "get_donor_count",
]
