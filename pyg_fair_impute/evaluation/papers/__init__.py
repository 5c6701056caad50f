"""The two papers' experiments, run by ``python -m pyg_fair_impute.evaluation``."""
