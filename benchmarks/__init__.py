"""Benchmarks of speed, memory and accuracy, compared with baselines in the same run."""
