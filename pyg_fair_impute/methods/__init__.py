"""The imputation algorithms. Each computes an ``Estimate`` from a ``Problem``."""
