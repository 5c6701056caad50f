"""The claims of docs/reproduction.md that are quick to check."""

import pytest

from pyg_fair_impute import FeaturePropagation
from pyg_fair_impute.datasets import CreditDefaulter, GermanCredit
from pyg_fair_impute.evaluation import evaluate, summarize, sweep


@pytest.mark.parametrize(("dataset", "seed_count"), [(GermanCredit, 5), (CreditDefaulter, 1)])
@pytest.mark.slow
def test_epsilon_halves_the_linear_models_parity_gap(dataset, seed_count, data_root, tmp_path):
    rows = sweep(
        tmp_path / "rows.jsonl",
        {"graph": dataset(data_root)[0]},
        {"fp": FeaturePropagation()},
        epsilons=[None, 0],
        seeds=range(seed_count),
        progress=False,
    )
    unconstrained, constrained = summarize(rows).itertuples()
    assert constrained.statistical_parity < unconstrained.statistical_parity / 2
    assert constrained.auc > unconstrained.auc - 0.03
    assert constrained.positive_rate < 0.95


@pytest.mark.slow
def test_nifty_learns_to_ignore_the_groups_column(data_root):
    data = GermanCredit(data_root, include_sens=True)[0]
    # At the base rate, so that predicting one class does not count as fair.
    baseline, nifty = (evaluate(data, model, cut="base_rate") for model in ("gcn", "nifty-gcn"))
    assert nifty.counterfactual_unfairness <= baseline.counterfactual_unfairness / 2
    assert nifty.auc > baseline.auc - 0.05
