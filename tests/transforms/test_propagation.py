import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Data

from pyg_fair_impute import ConvergenceError, FeaturePropagation, GraphRegularization
from tests.support import oracles
from tests.support.graphs import (
    ILL_CONDITIONED_GRAPHS,
    make_bridged_cliques,
    make_path_edges,
    make_random_graph,
    make_slowly_converging_grid,
    make_small_graph,
    nan,
)
from tests.support.oracles import assert_within_tol


def make_propagation(beta, **options):
    return GraphRegularization(beta=beta, **options) if beta else FeaturePropagation(**options)


@pytest.mark.parametrize("weighted", [False, True])
def test_forty_symmetric_iterations_match_pyg(weighted, backend):
    data = make_random_graph(300, rate=0.9, degree=3, weighted=weighted)
    expected = T.FeaturePropagation(data.x.isnan())(data).x
    actual = FeaturePropagation(normalization="sym", num_iterations=40)(data.to(backend)).x
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("graph", ILL_CONDITIONED_GRAPHS)
@pytest.mark.slow
def test_every_backend_solves_the_ill_conditioned_graphs(graph, backend):
    data = ILL_CONDITIONED_GRAPHS[graph]()
    assert_within_tol(FeaturePropagation()(data.to(backend)).x, oracles.solve_fixed_point(data))


@pytest.mark.parametrize("bridge", [1e-1, 1e-5, 1e-7])
def test_values_propagate_over_a_low_weight_bridge(bridge, backend):
    data = make_bridged_cliques(bridge=bridge)
    assert_within_tol(FeaturePropagation()(data.to(backend)).x, oracles.solve_fixed_point(data))


def test_bridge_weight_below_float64_precision_raises(backend):
    with pytest.raises(ConvergenceError, match=r"column 0.*weak edges"):
        FeaturePropagation()(make_bridged_cliques(bridge=1e-20).to(backend))


def test_zero_weight_edge_does_not_connect_components(backend):
    data = make_bridged_cliques(bridge=0)
    assert_within_tol(FeaturePropagation()(data.to(backend)).x, oracles.solve_fixed_point(data))


def test_weights_spanning_30_orders_of_magnitude_converge(backend):
    """A Gaussian kernel gives such weights: only tiny ones connect the outliers."""
    data = make_random_graph(80)
    node_weight = 10 ** -torch.linspace(0, 30, 80, dtype=torch.float64).flip(0)
    data.edge_weight = node_weight[data.edge_index].amin(0).float()
    data.x[-10:] = 1 + torch.arange(10.0)[:, None]
    x = FeaturePropagation()(data.to(backend)).x
    iterated = FeaturePropagation(num_iterations=2000)(data).x
    reachable = torch.isin(torch.arange(80), data.edge_index.cpu()) & (iterated != 0).all(1).cpu()
    assert_within_tol(x[reachable], iterated[reachable].cpu().double())


def test_hub_with_a_million_neighbors_is_summed_accurately():
    """Summed in float32, equal terms all round the same way."""
    leaves = torch.arange(1, 1_000_001)
    x = torch.cat([torch.tensor([nan]), torch.full((600_000,), 0.3), torch.zeros(400_000)])
    data = Data(x=x, edge_index=torch.stack([torch.zeros_like(leaves), leaves]))
    assert FeaturePropagation(tol=1e-8)(data).x[0].item() == pytest.approx(0.18, abs=1e-5)


def test_convergence_error_names_the_column(backend):
    data = make_slowly_converging_grid()
    with pytest.raises(ConvergenceError, match=r"in column 1, with max_iter=5"):
        FeaturePropagation(max_iter=5)(data.to(backend))


@pytest.mark.parametrize("beta", [0, 0.25])
@pytest.mark.parametrize("tol", [1e-1, 1e-6, 1e-11])
def test_error_is_within_tol(beta, tol, backend):
    data = make_random_graph(150, rate=0.9, dtype=torch.float64)
    x = make_propagation(beta, tol=tol)(data.to(backend)).x
    assert_within_tol(x, oracles.solve_fixed_point(data, beta=beta), tol)


def test_tol_below_the_dtype_precision_gives_the_rounded_solution():
    data = make_random_graph(150, rate=0.9)
    assert_within_tol(FeaturePropagation(tol=1e-20)(data).x, oracles.solve_fixed_point(data), tol=0)


def test_tol_is_relative_to_the_smoothed_range(backend):
    data = make_random_graph(150, rate=0.1, degree=20)
    x = GraphRegularization(beta=0.999)(data.to(backend)).x
    assert_within_tol(x, oracles.solve_fixed_point(data, beta=0.999))


def test_tol_is_relative_to_the_corrected_range(backend):
    data = make_random_graph(150, rate=0.1)
    within_group = data.sens[data.edge_index[0]] == data.sens[data.edge_index[1]]
    ring = torch.stack([torch.arange(150), (torch.arange(150) + 2) % 150])
    data.edge_index = torch.cat([data.edge_index[:, within_group], ring], 1)
    data.x = data.x + 500 * data.sens[:, None]
    exact = oracles.solve_fair_fixed_point(data, 0, beta=0.25)
    assert_within_tol(GraphRegularization(epsilon=0, projection="once")(data.to(backend)).x, exact)


@pytest.mark.parametrize("beta", [0, 0.25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sym_normalization_preserves_a_constant_on_a_regular_graph(beta, dtype, backend):
    data = make_small_graph([*make_path_edges(40), (39, 0)], [0.7, nan, nan, nan] * 10, dtype=dtype)
    x = make_propagation(beta, normalization="sym")(data.to(backend)).x
    torch.testing.assert_close(x, torch.full_like(x, 0.7))


def test_result_is_within_the_known_range(backend):
    data = make_random_graph(400, columns=20, rate=0.9)
    data.x = torch.where(data.x.isnan(), nan, (data.x > 1).float())
    x = FeaturePropagation()(data.to(backend)).x
    assert 0 <= x.min() < x.max() <= 1


def test_fully_missing_nodes_and_constant_columns_match_the_oracle(backend):
    data = make_random_graph(120, columns=40, rate=0)
    data.x = data.x.nan_to_num(0) * (torch.arange(40) % 3 == 0)
    data.x[torch.arange(120) % 4 > 0] = nan
    assert_within_tol(FeaturePropagation()(data.to(backend)).x, oracles.solve_fixed_point(data))


def test_multiple_column_blocks_match_the_oracle(backend, monkeypatch):
    for limit in "_MAX_CPU_ENTRIES", "_MAX_GPU_ENTRIES":
        monkeypatch.setattr(f"pyg_fair_impute.linalg.blocks.{limit}", 1)
    data = make_random_graph(50, columns=37, groups=3)
    x = FeaturePropagation(epsilon=0.1, projection="each_step")(data.to(backend)).x
    assert_within_tol(x, oracles.solve_fair_fixed_point(data, 0.1, projection="each_step"))


@pytest.mark.parametrize("projection", ["once", "each_step"])
@pytest.mark.parametrize("normalization", ["rw", "sym"])
@pytest.mark.parametrize("beta", [0, 0.25])
@pytest.mark.parametrize(("groups", "epsilon"), [(2, 0.05), (7, 0), (7, 0.6)])
def test_constrained_solution_matches_a_qp_solver(
    projection, normalization, beta, groups, epsilon, device
):
    data = make_random_graph(70, columns=3, groups=groups, degree=2, weighted=True)
    options = {"normalization": normalization, "projection": projection}
    x = make_propagation(beta, epsilon=epsilon, **options)(data.to(device)).x
    assert_within_tol(x, oracles.solve_fair_fixed_point(data, epsilon, beta=beta, **options))


@pytest.mark.parametrize("graph", ["long_path", "weak_bridge"])
def test_each_step_is_accurate_on_ill_conditioned_graphs(graph, backend):
    data = ILL_CONDITIONED_GRAPHS[graph]()
    data.sens = torch.arange(data.num_nodes) >= data.num_nodes // 3
    hessian, _, free = oracles.build_objective(
        oracles.to_dense_adjacency(data), oracles.to_column_array(data)[0]
    )
    averages = torch.from_numpy(oracles.build_averaging_matrix(data.sens))
    contrast = averages[0] - averages[1]
    exact = oracles.solve_fixed_point(data)[:, 0]
    direction = torch.linalg.solve(torch.from_numpy(hessian)[free][:, free], contrast[free])
    exact[free] -= direction * (contrast @ exact) / (contrast[free] @ direction)
    x = FeaturePropagation(epsilon=0, projection="each_step")(data.to(backend)).x
    assert_within_tol(x, exact[:, None])


def test_each_step_is_accurate_when_columns_have_the_same_mask(backend):
    data = make_random_graph(60, columns=5, groups=4, rate=0)
    data.x = data.x.nan_to_num(0)
    data.x[:30] = nan
    x = FeaturePropagation(epsilon=0.1, projection="each_step")(data.to(backend)).x
    assert_within_tol(x, oracles.solve_fair_fixed_point(data, 0.1, projection="each_step"))


@pytest.mark.parametrize("normalization", ["rw", "sym"])
@pytest.mark.parametrize("beta", [0, 0.25])
def test_projected_iterations_converge_to_the_constrained_minimizer(normalization, beta):
    data = make_random_graph(30, groups=3, degree=8, weighted=True)
    options = {"normalization": normalization, "projection": "each_step"}
    x = make_propagation(beta, epsilon=0.1, num_iterations=60, **options)(data).x
    assert_within_tol(x, oracles.solve_fair_fixed_point(data, 0.1, beta=beta, **options))


@pytest.mark.parametrize("options", [{}, {"num_iterations": 3}])
def test_progress_bar_is_shown_only_when_requested(options, monkeypatch, capsys):
    data = make_random_graph(200)
    monkeypatch.setattr("pyg_fair_impute.linalg.progress._DISPLAY_DELAY_SECONDS", 0)
    FeaturePropagation(**options)(data)
    assert capsys.readouterr().err == ""
    FeaturePropagation(progress=True, **options)(data)
    assert "FeaturePropagation: 100%" in capsys.readouterr().err
