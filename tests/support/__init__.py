"""Graphs, imputers and independent oracles that the tests share."""
