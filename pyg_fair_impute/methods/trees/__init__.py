"""Boosted trees that start from ``RegressionPropagation``'s estimate, column by column."""

from pyg_fair_impute.methods.trees.propagation import propagate_with_trees

__all__ = ["propagate_with_trees"]
