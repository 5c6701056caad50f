from dataclasses import replace

import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute import FeaturePropagation, GraphRegularization
from pyg_fair_impute.linalg.adjacency import build_undirected_adjacency
from pyg_fair_impute.linalg.backends import dispatch, select_solver_backend
from pyg_fair_impute.linalg.progress import Progress
from pyg_fair_impute.linalg.segments import Segments
from pyg_fair_impute.linalg.solve.operator import Operator
from pyg_fair_impute.linalg.solve.pcg import run_pcg
from pyg_fair_impute.linalg.solve.solver import Solver
from pyg_fair_impute.linalg.solve.system import ErrorNorm, LinearSystem, SolverOptions
from tests.support.graphs import (
    make_bridged_cliques,
    make_long_path,
    make_random_graph,
    make_sparse_grid,
)
from tests.support.oracles import assert_within_tol, solve_fixed_point, to_dense_adjacency

OPTIONS = SolverOptions(1e-3, 10_000, Progress(None))
ill_conditioned_graphs = pytest.mark.parametrize(
    "data",
    [make_long_path(300), make_bridged_cliques(), make_sparse_grid(20)],
    ids=["path", "weak", "grid"],
)


def build_system(data: Data, device):
    """Return the first column's operator, its dense matrix on the free entries, and their mask."""
    on_device = data.clone().to(device)
    adjacency = build_undirected_adjacency(
        *on_device.edge_index, on_device.get("edge_weight"), data.num_nodes
    )
    norm_weight = torch.linspace(0.5, 2, data.num_nodes, dtype=torch.float64)[:, None]
    operator = Operator(adjacency, on_device.x[:, :1].isnan(), norm_weight.to(device))
    dense = torch.from_numpy(to_dense_adjacency(data))
    free = data.x[:, 0].isnan()
    return operator, (dense.sum(1).diag() - dense)[free][:, free], free


@ill_conditioned_graphs
@pytest.mark.parametrize("error_norm", ErrorNorm)
@pytest.mark.parametrize("max_iter", [0, 1, 3, 10])
def test_the_bound_covers_the_true_error_at_any_iteration(data, error_norm, max_iter, backend):
    operator, hessian, free = build_system(data, backend)
    if error_norm is ErrorNorm.MAX:
        operator = replace(operator, norm_weight=torch.ones_like(operator.norm_weight))
    rhs = torch.rand(data.num_nodes, 1, generator=torch.Generator().manual_seed(0)).double()
    y = torch.zeros_like(rhs, device=backend)
    system = LinearSystem(operator, rhs.to(backend), y, OPTIONS, None, error_norm)
    state = select_solver_backend(y).create_pcg_state(system, torch.float64)
    run_pcg(state, 1e-3, max_iter, OPTIONS.progress)
    error_bound = state.recompute_residual()[1].item()
    state.write_solution()
    error = y.cpu()[free, 0] - torch.linalg.solve(hessian, hessian.diagonal() * rhs[free, 0])
    weight = operator.norm_weight.cpu()[free, 0]
    min_eigenvalue = torch.linalg.eigvalsh(hessian / weight.outer(weight).sqrt())[0]
    true_errors = {
        ErrorNorm.WEIGHTED_L2: (weight @ error.square()).sqrt(),
        ErrorNorm.ENERGY: (error @ hessian @ error / min_eigenvalue).sqrt(),
        ErrorNorm.MAX: error.abs().max(),
    }
    assert true_errors[error_norm] <= error_bound + 1e-6 < torch.inf


def count_iterations(data, monkeypatch):
    """Return the iterations of an imputation, including auxiliary solves, and the filled ``x``."""
    iterations = []
    monkeypatch.setattr(Progress, "count_iteration", lambda _: iterations.append(1))
    x = FeaturePropagation()(data).x
    return len(iterations), x


@pytest.mark.parametrize("weight_decades", [0, 3])
def test_a_tree_is_solved_in_one_iteration(weight_decades, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    num_nodes = 1500
    child = torch.arange(1, num_nodes)
    permutation = torch.randperm(num_nodes, generator=generator)
    parent = (child - torch.randint(1, 4, child.shape, generator=generator)).clamp(min=0)
    data = Data(x=torch.randn(num_nodes, 3, generator=generator).double())
    data.edge_index = permutation[torch.stack([child, parent])]
    data.edge_weight = 10 ** (weight_decades * torch.rand(num_nodes - 1, generator=generator))
    data.x[12:] = torch.nan
    iteration_count, x = count_iterations(data, monkeypatch)
    assert iteration_count == 1
    assert_within_tol(x, solve_fixed_point(data), 1e-6)


def test_incomplete_cholesky_takes_a_fifth_of_jacobis_iterations_on_a_grid(monkeypatch):
    cholesky_count, _ = count_iterations(make_sparse_grid(100), monkeypatch)
    monkeypatch.setattr(dispatch, "is_numba_enabled", lambda: False)
    jacobi_count, _ = count_iterations(make_sparse_grid(100), monkeypatch)
    assert 0 < 5 * cholesky_count < jacobi_count


@ill_conditioned_graphs
@pytest.mark.parametrize("error_norm", [ErrorNorm.WEIGHTED_L2, ErrorNorm.ENERGY])
def test_apply_inverse_is_within_its_error_bound(data, error_norm, backend):
    operator, hessian, free = build_system(data, backend)
    solver = Solver(operator, Segments(None, 1, data.num_nodes, backend), OPTIONS, error_norm)
    vector = torch.randn(data.num_nodes, 1, generator=torch.Generator().manual_seed(0))
    solution, error_bound = solver.apply_inverse(vector.to(backend), 1e-2)
    expected = torch.zeros_like(vector, dtype=torch.float64)
    expected[free] = torch.linalg.solve(hessian, vector[free].double())
    expected = expected.to(backend)
    error = operator.compute_norm(solution - expected)
    assert error <= error_bound <= 1.02e-2 * operator.compute_norm(expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_result_is_bitwise_independent_of_the_edge_order(weighted):
    data = make_random_graph(3000, degree=30, rate=0.95, weighted=weighted, dtype=torch.float64)
    order = torch.randperm(data.num_edges, generator=torch.Generator().manual_seed(0))
    imputer = FeaturePropagation(tol=0.05)
    assert torch.equal(imputer(data.edge_subgraph(order)).x, imputer(data).x)


@pytest.mark.parametrize("weighted", [False, True])
def test_self_loops_and_zero_weights_match_the_dense_solution(weighted, backend):
    data = make_random_graph(300, rate=0.8, weighted=weighted)
    data.edge_index = torch.cat([data.edge_index, torch.arange(0, 300, 2).expand(2, -1)], 1)
    if weighted:
        data.edge_weight = torch.cat([data.edge_weight, torch.full((150,), 7.0)])
        data.edge_weight[data.edge_index.sum(0) % 5 == 0] = 0
    for imputer, beta in (FeaturePropagation(), 0), (GraphRegularization(beta=0.3), 0.3):
        x = imputer(data.clone().to(backend)).x
        assert_within_tol(x, solve_fixed_point(data, beta=beta))


def test_a_node_whose_degree_is_too_small_for_the_energy_bound_is_solved(backend):
    data = make_random_graph(300, rate=0.8, weighted=True, dtype=torch.float64)
    expected = solve_fixed_point(data)
    data.x = torch.cat([data.x, torch.full((1, 4), torch.nan)])
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[300, 300], [2, 3]])], 1)
    data.edge_weight = torch.cat([data.edge_weight, data.edge_weight.new_tensor([1e-60, 3e-60])])
    x = FeaturePropagation()(data.to(backend)).x.cpu()
    assert_within_tol(x[:-1], expected)
    torch.testing.assert_close(x[-1], (x[2] + 3 * x[3]) / 4, atol=0.01, rtol=0)
