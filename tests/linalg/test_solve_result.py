"""The result of a solve, the order of its attempts, and its log records."""

import logging

import numpy as np
import pytest
import torch
from scipy.sparse import csc_array
from scipy.sparse.linalg import spsolve

from benchmarks.simulated_gpu import simulate_gpu
from pyg_fair_impute import FeaturePropagation
from pyg_fair_impute.linalg import (
    AffineScaling,
    ErrorNorm,
    NotConvergedError,
    Operator,
    Progress,
    Segments,
    Solver,
    SolverOptions,
)
from pyg_fair_impute.linalg.adjacency import build_undirected_adjacency
from pyg_fair_impute.linalg.backends import dispatch
from tests.support.graphs import make_sparse_grid
from tests.support.oracles import to_dense_adjacency

UNIT = 1e-2


@pytest.fixture
def debug_log(caplog):
    caplog.set_level(logging.DEBUG, "pyg_fair_impute")
    return caplog


@pytest.fixture(params=["dense", "incomplete_cholesky", "jacobi"])
def method_and_graph(request, monkeypatch):
    """Return a method's name, and a graph that the CPU should solve with that method."""
    if request.param == "jacobi":
        monkeypatch.setattr(dispatch, "is_numba_enabled", lambda: False)
    return request.param, make_sparse_grid(8 if request.param == "dense" else 20, known=12)


def run_solver(data, unit=UNIT, max_iter=10_000, error_norm=ErrorNorm.WEIGHTED_L2):
    """Solve for the missing entries to an error of ``unit``, and return ``x`` and the result."""
    num_nodes, column_count = data.x.shape
    adjacency = build_undirected_adjacency(*data.edge_index, data.get("edge_weight"), num_nodes)
    x = data.x.nan_to_num(0)
    norm_weight = x.new_ones(num_nodes, 1, dtype=torch.float64)
    if error_norm is not ErrorNorm.MAX:
        norm_weight /= num_nodes
    solver = Solver(
        Operator(adjacency, data.x.isnan(), norm_weight),
        Segments(None, 1, num_nodes, x.device),
        SolverOptions(1e-3, max_iter, Progress(None)),
        error_norm,
    )
    center = norm_weight.new_zeros(1, column_count)
    scaling = AffineScaling(None, center, center + unit)
    result = solver.solve(x, None, x.detach().abs().amax(0).double() / unit, scaling)
    return x.detach(), result


def solve_with_scipy(data):
    adjacency = to_dense_adjacency(data)
    laplacian = np.diag(adjacency.sum(1)) - adjacency
    x = data.x.detach().double().numpy().copy()
    for column in x.T:
        free = np.isnan(column)
        rhs = -laplacian[free][:, ~free] @ column[~free]
        column[free] = spsolve(csc_array(laplacian[free][:, free]), rhs)
    return torch.from_numpy(x)


@pytest.mark.parametrize("error_norm", [ErrorNorm.WEIGHTED_L2, ErrorNorm.MAX])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_error_bound_covers_the_true_error(method_and_graph, error_norm, requires_grad):
    method, data = method_and_graph
    data.x = data.x.double().requires_grad_(requires_grad)
    x, result = run_solver(data, error_norm=error_norm)
    error = (x - solve_with_scipy(data)) / UNIT
    true_error = (
        error.abs().amax(0) if error_norm is ErrorNorm.MAX else error.square().mean(0) ** 0.5
    )
    assert (result.method, result.dtype) == (method, torch.float64)
    assert result.error_bound.shape == (2,)
    assert (true_error <= result.error_bound).all()
    assert (result.error_bound <= 1).all()


def test_the_dense_method_takes_no_iteration_and_works_in_float64():
    _, result = run_solver(make_sparse_grid(8))
    assert result[:3] == ("dense", torch.float64, 0)


def test_the_iteration_count_is_the_smallest_sufficient_max_iter():
    data = make_sparse_grid(20)
    data.x = data.x.double()
    iteration_count = run_solver(data)[1].iteration_count
    assert run_solver(data, max_iter=iteration_count)[1].iteration_count == iteration_count > 1
    with pytest.raises(NotConvergedError):
        run_solver(data, max_iter=iteration_count - 1)


@pytest.mark.parametrize("method_and_graph", ["incomplete_cholesky", "jacobi"], indirect=True)
def test_float32_is_skipped_if_it_cannot_attain_the_tolerance(method_and_graph, debug_log):
    method, data = method_and_graph
    assert run_solver(data)[1][:2] == (method, torch.float32)
    assert len(debug_log.messages) == 1
    debug_log.clear()
    assert run_solver(data, unit=1e-8)[1][:2] == (method, torch.float64)
    skipped, solved = debug_log.messages
    assert skipped.startswith(f"Skipped {method} in torch.float32")
    assert skipped.endswith("attainable in 2 of 2 columns")
    assert f"with {method} in torch.float64" in solved


def test_float32_is_skipped_if_the_degrees_are_out_of_its_range(debug_log):
    data = make_sparse_grid(20)
    data.edge_weight = torch.full((data.num_edges,), 1e30)
    assert run_solver(data)[1][:2] == ("incomplete_cholesky", torch.float64)
    assert debug_log.messages[0].startswith("Skipped torch.float32: the degrees")


def test_jacobi_is_the_fallback_for_a_node_of_negligible_degree(debug_log):
    data = make_sparse_grid(20)
    data.x = data.x.double()
    data.x[0] = torch.nan
    data.edge_weight = torch.ones(data.num_edges, dtype=torch.float64)
    data.edge_weight[(data.edge_index == 0).any(0)] = 1e-60
    _, result = run_solver(data)
    assert result[:2] == ("jacobi", torch.float64)
    assert "incomplete_cholesky in torch.float64" in debug_log.messages[0]


def test_every_failed_attempt_is_logged_with_its_reason(debug_log):
    data = make_sparse_grid(20)
    data.x[:, 0] *= 0
    with pytest.raises(NotConvergedError) as raised:
        run_solver(data, max_iter=1)
    assert raised.value.columns.tolist() == [False, True]
    assert debug_log.messages == [
        f"Failed with incomplete_cholesky in {dtype}: "
        "1 of 2 columns did not converge in 1 iterations (max_iter=1)"
        for dtype in (torch.float32, torch.float64)
    ]


def test_a_failed_dense_solve_is_logged_and_followed_by_pcg(debug_log):
    with pytest.raises(NotConvergedError):
        run_solver(make_sparse_grid(8), unit=1e-20)
    assert debug_log.messages[0].startswith("Failed with dense")
    assert debug_log.messages[-1].startswith("Skipped incomplete_cholesky in torch.float64")


def test_an_imputer_logs_each_result_at_debug(method_and_graph, caplog):
    method, data = method_and_graph
    with caplog.at_level(logging.INFO, "pyg_fair_impute"):
        FeaturePropagation()(data)
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "pyg_fair_impute"):
        FeaturePropagation()(data)
    record = caplog.records[-1]
    result = record.solve_result
    assert record.levelno == logging.DEBUG
    assert record.getMessage() == (
        f"Solved {data.num_nodes} nodes x 2 columns with {method} in {result.dtype}: "
        f"{result.iteration_count} iterations, max error bound {result.error_bound.max():.3g}"
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the simulated GPU counts reads")
def test_logging_reads_from_the_device_only_at_debug(caplog):
    def count_reads(level):
        with caplog.at_level(level, "pyg_fair_impute"), simulate_gpu() as counts:
            run_solver(make_sparse_grid(8).to("cuda"))
        return counts["reads"]

    assert count_reads(logging.INFO) < count_reads(logging.DEBUG)
