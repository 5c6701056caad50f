"""The leave-one-out residuals of the regression and the trees match their true errors."""

import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_fair_impute import RegressionPropagation, TreePropagation
from tests.support.cliques import mask_graph, sample_cliques

# The first two columns predict each other almost exactly.
NOISE_SCALES = torch.tensor([0.02, 0.02, 0.3, 1])
MASK_SAMPLERS = {
    "independent": lambda row, entry: entry < 0.3,
    "one column": lambda row, entry: (entry < 0.3) & (torch.arange(4) == 0),
    "whole rows": lambda row, entry: (row < 0.3).expand_as(entry),
    "rows and entries": lambda row, entry: (row < 0.2) | (entry < 0.05),
    "related pair": lambda row, entry: ((row < 0.2) & (torch.arange(4) < 2)) | (entry < 0.1),
    "rate by row": lambda row, entry: entry < torch.where(row < 0.3, 0.8, 0.1),
}


def sample_graph(mask_name, node_count, has_edges):
    """Return a graph of communities of ten nodes, with ``truth`` as the full ``x``."""
    generator = torch.Generator().manual_seed(0)
    community = torch.arange(node_count) // 10
    community_effect, node_effect = torch.randn(2, node_count, 1, generator=generator)
    noise = NOISE_SCALES * torch.randn(node_count, 4, generator=generator)
    truth = community_effect[community] + node_effect + noise
    missing = MASK_SAMPLERS[mask_name](
        *torch.rand(node_count, 5, generator=generator).split([1, 4], 1)
    )
    data = Data(x=truth.masked_fill(missing, torch.nan), truth=truth)
    if has_edges:
        targets = 10 * community + torch.randint(10, (3, node_count), generator=generator)
        data.edge_index = torch.stack([torch.arange(node_count).repeat(3), targets.flatten()])
    return data


def solve_graph(imputer_class, data, fit=False):
    """Return the filled matrix and the leave-one-out estimates."""
    estimates = []

    class RecordingImputer(imputer_class):
        def solve(self, problem):
            estimates.append(super().solve(problem))
            return estimates[-1]

    (RecordingImputer().fit if fit else RecordingImputer())(data)
    return estimates[0].x, estimates[0].get_leave_one_out()


def assert_residuals_match_errors(imputer_class, data, fit, tolerance):
    filled, leave_one_out = solve_graph(imputer_class, data, fit)
    missing = data.x.isnan()
    error = (filled - data.truth).where(missing, torch.nan).square().nanmean(0).sqrt()
    deviation = (leave_one_out - data.x).square().nanmean(0).sqrt()
    assert (deviation / error)[missing.any(0)].log().abs().max() < tolerance


@pytest.mark.parametrize("mask_name", MASK_SAMPLERS)
@pytest.mark.parametrize(("has_edges", "fit"), [(False, False), (True, False), (True, True)])
def test_regression_residuals_match_the_true_error(mask_name, has_edges, fit, device):
    data = sample_graph(mask_name, 20_000, has_edges).to(device)
    assert_residuals_match_errors(RegressionPropagation, data, fit, tolerance=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("mask_name", MASK_SAMPLERS)
def test_tree_residuals_match_the_true_error(mask_name):
    """Only a fifth of the known entries are out of fold, so the sampling error is larger."""
    data = sample_graph(mask_name, 10_000, has_edges=True)
    assert_residuals_match_errors(TreePropagation, data, fit=False, tolerance=0.2)


def test_regression_residuals_are_independent_of_row_order_and_other_graphs():
    graphs = [sample_graph(name, 500, False) for name in ("rate by row", "independent")]
    expected = torch.cat([solve_graph(RegressionPropagation, graph)[1] for graph in graphs])
    reversed_batch = Batch.from_data_list([Data(x=graph.x.flip(0)) for graph in reversed(graphs)])
    actual = solve_graph(RegressionPropagation, reversed_batch)[1].flip(0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("whole_rows", [False, True])
def test_trees_do_not_recover_a_known_entry_from_the_mean_of_its_clique(whole_rows):
    complete = sample_cliques(0)
    data = mask_graph(complete, 0, whole_rows).update({"truth": complete.x})
    assert_residuals_match_errors(TreePropagation, data, fit=False, tolerance=0.2)
