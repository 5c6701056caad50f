"""The fused iteration, on a GPU if there is one, and otherwise in Triton's interpreter."""

import logging
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch_geometric.data import Batch

from benchmarks.simulated_gpu import simulate_gpu
from pyg_fair_impute import ConfidencePropagation, FeaturePropagation, GraphRegularization
from pyg_fair_impute.linalg import backends
from pyg_fair_impute.linalg.adjacency import build_undirected_adjacency
from pyg_fair_impute.linalg.backends.torch.jacobi import JacobiPCGState
from pyg_fair_impute.linalg.solve.operator import Operator
from pyg_fair_impute.linalg.solve.system import LinearSystem
from tests.linalg.test_solver import OPTIONS
from tests.support import mixing_oracles, oracles
from tests.support.graphs import make_random_graph
from tests.support.oracles import assert_within_tol

pytest.importorskip("triton")
from benchmarks import launches
from pyg_fair_impute.linalg.backends.triton import fused, kernels

ALIGNED = [["tt.divisibility", 16]]
IS_INTERPRETED = not torch.cuda.is_available()


@pytest.fixture
def gpu(monkeypatch):
    """Yield the operation counts of the simulated GPU, or None on a real one."""
    monkeypatch.setattr(backends.torch.dense, "MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr(fused.FusedPCGState, "usable", True)
    with simulate_gpu() if IS_INTERPRETED else nullcontext() as counts:
        yield counts


@pytest.fixture
def only_triton(gpu, monkeypatch):
    """Fail if torch runs an iteration, since that fallback would hide a fault in a kernel."""
    monkeypatch.setattr(
        JacobiPCGState, "update_direction", lambda *_: pytest.fail("torch ran an iteration")
    )


def build_hub_graph(degrees, num_nodes=420, **options):
    data = make_random_graph(num_nodes, **options)
    hub_edges = [
        torch.stack([torch.full((degree,), 5 + hub), torch.arange(num_nodes - degree, num_nodes)])
        for hub, degree in enumerate(degrees)
    ]
    data.edge_index = torch.cat([data.edge_index, *hub_edges], 1)
    if "edge_weight" in data:
        hub_weight = torch.linspace(0.1, 3, sum(degrees), dtype=data.edge_weight.dtype)
        data.edge_weight = torch.cat([data.edge_weight, hub_weight])
    data.x[5 : 5 + len(degrees)] = torch.nan
    return data


def get_last_method(caplog):
    """Return the method of the last solve that was logged."""
    records = [record for record in caplog.records if hasattr(record, "solve_result")]
    return records[-1].solve_result.method


def create_state(state_class, data, beta=0.0, threshold=0.0):
    """Return a PCG state for ``data`` that is ready for its first iteration."""
    data = data.clone().to("cuda")
    adjacency = build_undirected_adjacency(
        *data.edge_index, data.get("edge_weight"), data.num_nodes
    )
    free = data.x.isnan() & (adjacency.degree > 0)
    damping = free.to(data.x.dtype).clamp(min=beta) * (adjacency.degree > 0) if beta else free
    x = data.x.nan_to_num(0)
    operator = Operator(adjacency, damping, adjacency.degree)
    system = LinearSystem(operator, x if beta else None, x, OPTIONS)
    state = state_class(system, x.dtype, x.new_ones(1))
    rho, error_bound = state.compute_initial_residual()
    state.reset_direction(rho, error_bound > threshold)
    return state


@pytest.mark.parametrize(
    ("width", "weighted", "beta", "dtype"),
    [(1, False, 0, torch.float32), (5, True, 0.3, torch.float64), (36, True, 0, torch.float32)],
)
@pytest.mark.slow
def test_triton_iterations_match_torch(width, weighted, beta, dtype, gpu, monkeypatch):
    """Row lengths lie on both sides of the hub threshold, and each program has several tiles."""
    if IS_INTERPRETED:
        tilings = [fused.Tiling(128, 16, 2), fused.Tiling(64, 8, 3), fused.Tiling(32, 16, 2)]
        monkeypatch.setattr(fused, "TILINGS", {torch.inf: tilings})
    data = build_hub_graph(
        [400, 192, 129, 120], columns=width, weighted=weighted, dtype=dtype, rate=0.8
    )
    triton_state = create_state(fused.FusedPCGState, data, beta)
    torch_state = create_state(JacobiPCGState, data, beta)
    for _ in range(2):
        assert triton_state.run_iteration(0.0).bool().tolist() == [True] * width
        assert torch_state.run_iteration(0.0).tolist() == [True] * width
    assert triton_state.usable
    torch.testing.assert_close(triton_state.y, torch_state.y)


def test_triton_does_not_update_a_converged_column(only_triton):
    data = make_random_graph(30, 3, rate=0.8)
    data.x[:, 1] *= 1e-2
    state = create_state(fused.FusedPCGState, data, threshold=1e-3)
    while (active := state.run_iteration(1e-3)).all():
        pass
    assert active.tolist() == [1, 0, 1]
    before = state.y.clone()
    state.run_iteration(1e-3)
    assert (state.y == before).all(0).tolist() == [False, True, False]


@pytest.mark.skipif(not IS_INTERPRETED, reason="only the simulated GPU counts launches")
def test_a_triton_iteration_is_three_launches_and_no_synchronization(gpu, only_triton):
    state = create_state(fused.FusedPCGState, make_random_graph(30))
    threshold = 0.0
    state.run_iteration(threshold)
    gpu.clear()
    state.run_iteration(threshold)
    assert +gpu == {"launches": 3}


@pytest.mark.skipif(not IS_INTERPRETED, reason="only the simulated GPU counts launches")
@pytest.mark.slow
def test_the_benchmark_counts_what_triton_launches():
    data = make_random_graph(120, 3, degree=3)
    with simulate_gpu() as counts:
        call = launches.CALLS["No ε"](data.clone().to("cuda"))
        counts.clear()
        call()
    assert fused.FusedPCGState.usable
    assert counts == launches.count_launches(launches.CALLS["No ε"], data)


CASES = {
    "propagation": (FeaturePropagation(), oracles.solve_fixed_point),
    "regularization": (
        GraphRegularization(normalization="sym", beta=0.6),
        lambda data: oracles.solve_fixed_point(data, "sym", 0.6),
    ),
    "each step": (
        FeaturePropagation(epsilon=0.05, projection="each_step"),
        lambda data: oracles.solve_fair_fixed_point(data, 0.05, projection="each_step"),
    ),
    "confidence": (ConfidencePropagation(), mixing_oracles.impute_by_confidence),
}


@pytest.mark.parametrize(("imputer", "oracle"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_triton_matches_the_dense_solution(imputer, oracle, only_triton):
    data = make_random_graph(32, 3, weighted=True, degree=3)
    assert_within_tol(imputer(data.clone().to("cuda")).x, oracle(data))


def test_a_triton_solve_reports_its_method(only_triton, caplog):
    caplog.set_level(logging.DEBUG, "pyg_fair_impute")
    FeaturePropagation()(make_random_graph(30, degree=3).to("cuda"))
    assert get_last_method(caplog) == "jacobi_triton"


@pytest.mark.slow
def test_triton_is_deterministic_on_a_batch(only_triton):
    graphs = [make_random_graph(12, degree=0), make_random_graph(18, degree=3)]
    batch = Batch.from_data_list(graphs).to("cuda")
    x = FeaturePropagation()(batch).x
    assert torch.equal(x, FeaturePropagation()(batch).x)
    for graph_x, graph in zip(x.split([12, 18]), graphs, strict=True):
        assert_within_tol(graph_x, oracles.solve_fixed_point(graph))


@pytest.mark.skipif(IS_INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize(("num_nodes", "width"), [(300_000, 3), (2000, 3000)])
def test_triton_on_a_large_hub_and_a_wide_matrix(num_nodes, width, only_triton):
    data = build_hub_graph([num_nodes - 10], num_nodes, columns=width, weighted=True, rate=0.9)
    x = FeaturePropagation()(data.clone().to("cuda")).x
    assert_within_tol(x, FeaturePropagation(tol=1e-6)(data).x.double())


class FaultyKernel:
    """A replacement for ``update_solution`` that calls ``fault`` on the solution."""

    def __init__(self, fault):
        self.fault = fault
        self.was_called = False

    def __getitem__(self, grid):
        return self

    def __call__(self, degree, damping, y, s, p, q, scalars, *_, num_warps):
        self.was_called = True
        self.fault(y)
        scalars[kernels.UPDATED.value] = 0


def raise_compiler_error(y):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    "fault", [torch.Tensor.zero_, lambda y: y.fill_(torch.nan), raise_compiler_error]
)
def test_a_faulty_triton_kernel_falls_back_to_torch(fault, gpu, monkeypatch, caplog):
    """An all-zero solution would have no residual, unless the fixed entries were restored."""
    caplog.set_level(logging.DEBUG, "pyg_fair_impute")
    kernel = FaultyKernel(fault)
    monkeypatch.setattr(kernels, "update_solution", kernel)
    monkeypatch.setattr(fused, "_MIN_CHECK_INTERVAL", 2)
    # Torch solves for the hitting times, so that the fault reaches the main solve.
    compute_factors = backends.torch.jacobi._compute_bound_factors
    monkeypatch.setattr(
        backends.torch.jacobi,
        "_compute_bound_factors",
        lambda operator, options, _: compute_factors(operator, options, JacobiPCGState),
    )
    data = make_random_graph(30, degree=3)
    x = FeaturePropagation()(data.clone().to("cuda")).x
    assert_within_tol(x, oracles.solve_fixed_point(data))
    assert kernel.was_called
    assert get_last_method(caplog) == "jacobi"
    assert fused.FusedPCGState.usable == (fault is not raise_compiler_error)


def test_a_gpu_solve_uses_torch_if_triton_is_not_installed(gpu, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "pyg_fair_impute")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "triton", None)
        is_available = backends.dispatch.is_triton_available.__wrapped__()
    monkeypatch.setattr(backends.dispatch, "is_triton_available", lambda: is_available)
    data = make_random_graph(30, degree=3)
    x = FeaturePropagation()(data.clone().to("cuda")).x
    assert_within_tol(x, oracles.solve_fixed_point(data))
    assert get_last_method(caplog) == "jacobi"


def compile_every_variant(capability):
    """Compile the kernels for the arguments that a solve passes. The interpreter must be off."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    compiled_keys = set()
    for dtype in torch.float32, torch.float64:
        for width in 3, 17, 64:
            for weighted, beta in (False, 0), (False, 0.3), (True, 0), (True, 0.3):
                data = make_random_graph(30, width, weighted=weighted, dtype=dtype)
                with simulate_gpu():
                    first_launches = create_state(
                        fused.FusedPCGState, data, beta
                    )._prepare_launches(0.0)
                for launch in first_launches:
                    pairs = list(zip(launch.kernel.params, launch.arguments, strict=True))
                    constants = {p.name: v for p, v in pairs if p.is_constexpr or v is None}
                    types = {
                        p.name: "constexpr" if p.name in constants else mangle_type(v)
                        for p, v in pairs
                    }
                    if (key := repr((types, constants))) not in compiled_keys:
                        aligned = {(p.num,): ALIGNED for p, v in pairs if torch.is_tensor(v)}
                        source = triton.compiler.ASTSource(launch.kernel, types, constants, aligned)
                        code = triton.compile(
                            source, GPUTarget("cuda", capability, 32), {"num_warps": launch.warps}
                        ).asm
                        assert ("ld.global.v" in code["ptx"]) >= (width == 64)
                        assert code["cubin"]
                        assert "atom." not in code["ptx"]
                        compiled_keys.add(key)
    print(len(compiled_keys))


@pytest.mark.skipif(not IS_INTERPRETED, reason="a GPU compiles them by running them")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_triton_compiles_every_variant(capability):
    program = f"from {__name__} import compile_every_variant as run; run({capability})"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    assert int(process.stdout) == 24 + 12 + 12
