"""Ties follow a node's known values and id, and not its row."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_fair_impute import GlobalMean, MarkCategorical
from tests.support.graphs import nan
from tests.support.modes import every_mode

KNOWN_COUNT, BLANK_COUNT = 600, 1800
NODE_COUNT = KNOWN_COUNT + BLANK_COUNT
ID_ATTRIBUTES = {
    "n_id": lambda ids: {"n_id": ids},
    "int32 n_id": lambda ids: {"n_id": ids.int()},
    "text": lambda ids: {"node_ids": [f"user {i}" for i in ids.tolist()]},
    "array": lambda ids: {"node_ids": ids.numpy()},
    "floats": lambda ids: {"node_ids": ids / 8},
    # A loader's ``n_id`` is a position in the graph, so ``node_ids`` takes precedence.
    "both": lambda ids: {"node_ids": ids.tolist(), "n_id": torch.arange(len(ids))},
}


def make_table():
    """Return a continuous, a binary and a categorical column. Most rows have no known value."""
    rng = np.random.default_rng(0)
    sens = rng.integers(2, size=NODE_COUNT)
    continuous = rng.normal(size=NODE_COUNT) + 0.5 * sens
    flags, codes = rng.random(NODE_COUNT) < 0.2 + 0.2 * sens, rng.integers(3, size=NODE_COUNT)
    x = torch.tensor(np.column_stack([continuous, flags, codes]), dtype=torch.float32)
    x[KNOWN_COUNT:] = nan
    return MarkCategorical([2])(Data(x=x, sens=torch.tensor(sens)))


def select_rows(data, rows, **attributes):
    return data.clone().update({"x": data.x[rows], "sens": data.sens[rows], **attributes})


def make_permutation():
    return torch.randperm(NODE_COUNT, generator=torch.Generator().manual_seed(0))


@every_mode
@pytest.mark.parametrize("epsilon", [0, 100])
@pytest.mark.parametrize("build_ids", ID_ATTRIBUTES.values(), ids=ID_ATTRIBUTES)
def test_result_does_not_depend_on_row_order_given_ids(run, epsilon, build_ids):
    data, rows, imputer = make_table(), make_permutation(), GlobalMean(epsilon=epsilon)
    original, shuffled = (
        run(imputer, select_rows(data, ids, **build_ids(ids))).x
        for ids in (torch.arange(NODE_COUNT), rows)
    )
    torch.testing.assert_close(shuffled, original[rows])


@every_mode
@pytest.mark.parametrize("epsilon", [0, 100])
def test_result_does_not_depend_on_row_order_if_known_values_are_distinct(run, epsilon, backend):
    data, rows, imputer = make_table(), make_permutation(), GlobalMean(epsilon=[np.inf, epsilon, 1])
    data.x[:, 0] = torch.arange(NODE_COUNT)
    shuffled = run(imputer, select_rows(data, rows).to(backend)).x.cpu()
    torch.testing.assert_close(shuffled, run(imputer, data.to(backend)).x.cpu()[rows])


@every_mode
@pytest.mark.parametrize("ids", [None, torch.arange(NODE_COUNT), torch.zeros(NODE_COUNT).long()])
def test_identical_rows_are_split_into_the_known_distribution(run, ids, backend):
    data = make_table()
    data.n_id = ids
    x = run(GlobalMean(epsilon=100), data.to(backend)).x.cpu()
    indicators = torch.cat([x[:, :1] < torch.tensor([-1, 0, 1]), x[:, 1:2], x[:, 2:] == 1], 1)
    known, filled = indicators.split([KNOWN_COUNT, BLANK_COUNT])
    # A fit draws each value independently, with a standard error of at most 0.012.
    torch.testing.assert_close(filled.mean(0), known.mean(0), rtol=0, atol=0.04)
    # Independent variables have a sample correlation of about 1/√1800 = 0.024.
    variables = torch.column_stack([x, torch.arange(NODE_COUNT)])[KNOWN_COUNT:]
    assert (variables.T.corrcoef() - torch.eye(4)).abs().max() < 0.09


@pytest.mark.parametrize("name", ["n_id", "text"])
def test_a_fit_gives_a_node_with_an_id_the_same_values_in_any_request(name):
    data, build_ids = make_table(), ID_ATTRIBUTES[name]
    fitted, rows = GlobalMean(epsilon=0).fit(data), torch.arange(KNOWN_COUNT, KNOWN_COUNT + 20)
    expected = fitted(select_rows(data, rows, **build_ids(rows))).x
    requests = [select_rows(data, row, **build_ids(row)) for row in rows[:, None]]
    assert torch.equal(torch.cat([fitted(request).x for request in requests]), expected)
    assert torch.equal(fitted(Batch.from_data_list(requests)).x, expected)
    assert len(expected[:, 0].unique()) > 10
