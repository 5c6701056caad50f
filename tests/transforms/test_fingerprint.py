from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.impute import KNNImputer
from torch_geometric.data import Data
from torch_geometric.transforms import Compose, FeaturePropagation

from pyg_fair_impute import FairQuantiles, GlobalMean
from pyg_fair_impute.transforms.fingerprint import compute_fingerprint


def make_cyclic_object(value):
    holder = SimpleNamespace(value=value, library=np)
    holder.itself = holder
    return holder


def make_lambda_without_source(value):
    return eval(f"lambda data: data.x + {value}")


def make_array_with_middle_value(value):
    values = np.zeros(5000)
    values[2500] = value
    return values


@pytest.mark.parametrize(
    "build",
    [
        make_cyclic_object,
        make_lambda_without_source,
        make_array_with_middle_value,
        lambda value: pd.Series(make_array_with_middle_value(value)),
        lambda value: Data(adj_t=(value * torch.eye(3)).to_sparse_csr()),
        lambda value: Compose([FeaturePropagation(torch.arange(3) == value)]),
        lambda value: KNNImputer(n_neighbors=value).fit_transform,
        lambda value: partial(torch.full, fill_value=value),
        lambda value: lambda data, fill=value: data,
    ],
)
def test_fingerprints_are_equal_exactly_when_options_are(build):
    first, equal, different = build(1), build(1), build(2)
    assert (
        compute_fingerprint(first) == compute_fingerprint(equal) != compute_fingerprint(different)
    )


def test_options_newer_than_a_stored_sweep_appear_only_when_set():
    stored = "FairQuantiles(columns=None, seed=0, sens='sens', unknown_group=None)"
    assert (
        compute_fingerprint(FairQuantiles())
        == stored
        != compute_fingerprint(FairQuantiles(attr="score"))
    )
    assert "relations" not in compute_fingerprint(GlobalMean().fit(Data(x=torch.ones(2))))
    assert "relations" in compute_fingerprint(GlobalMean(relations="rates"))
