"""Propagation by ridge regression on the neighbours and on the other columns of a node."""
