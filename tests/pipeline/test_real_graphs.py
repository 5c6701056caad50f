import shutil
import tempfile

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from scipy.sparse import diags
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import cg
from torch_geometric.datasets import Planetoid
from torch_geometric.utils import to_scipy_sparse_matrix

from pyg_fair_impute import FeaturePropagation, MaskFeatures, metrics
from pyg_fair_impute.datasets import CreditDefaulter, GermanCredit, Recidivism
from tests.support.oracles import assert_within_tol, compute_risk

FAIRNESS_GRAPHS = GermanCredit, Recidivism, CreditDefaulter


@pytest.mark.parametrize("dataset", FAIRNESS_GRAPHS)
@pytest.mark.parametrize("projection", ["once", "each_step"])
def test_readme_example_meets_epsilon(dataset, projection, data_root, device):
    imputer = FeaturePropagation(epsilon=0.025, projection=projection, max_shift=100)
    pipeline = T.Compose([T.ToDevice(device), MaskFeatures(0.5, seed=0), imputer])
    data = dataset(data_root, transform=pipeline)[0]
    assert metrics.discrimination_risk(data) == pytest.approx(0.025, abs=1e-6)
    assert compute_risk(data.x, data.sens).max() == pytest.approx(0.025, abs=1e-6)


def load_cora(root):
    """Build Cora in a temporary directory, since another test process may be building it too."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(root / "Cora/raw", f"{directory}/Cora/raw")
        return Planetoid(directory, "Cora")


def solve_with_scipy(adjacency, column):
    known = ~np.isnan(column)
    _, component = connected_components(adjacency)
    free = ~known & np.isin(component, component[known])
    laplacian = (diags(np.ravel(adjacency.sum(1))) - adjacency).tocsr()[free]
    x = np.where(known, column, column[known].mean())
    system_matrix = laplacian[:, free]
    jacobi = diags(1 / system_matrix.diagonal())
    x[free], exit_code = cg(system_matrix, -laplacian[:, known] @ x[known], rtol=1e-10, M=jacobi)
    assert not exit_code
    return x


@pytest.mark.parametrize("dataset", [*FAIRNESS_GRAPHS, load_cora])
@pytest.mark.parametrize("rate", [0.5, 0.99])
@pytest.mark.slow
def test_propagation_matches_scipy(dataset, rate, data_root, device):
    data = MaskFeatures(rate, seed=0)(dataset(data_root)[0])
    adjacency = to_scipy_sparse_matrix(data.edge_index).tocsr().astype(float)
    columns = data.x.nan_to_num(0).std(0).topk(2).indices
    exact = np.stack(
        [solve_with_scipy(adjacency, column) for column in data.x[:, columns].double().numpy().T], 1
    )
    x = FeaturePropagation(fill_value=0)(data.to(device)).x
    assert x.isfinite().all()
    assert_within_tol(x[:, columns], torch.from_numpy(exact))


@pytest.mark.parametrize("dataset", [Recidivism, CreditDefaulter])
@pytest.mark.slow
def test_triton_launches_and_host_reads_are_bounded_at_99_percent_missing(dataset, data_root):
    pytest.importorskip("triton")
    from benchmarks import launches

    if torch.cuda.is_available():
        pytest.skip("only the simulated GPU counts operations")
    data = MaskFeatures(0.99, seed=0)(dataset(data_root)[0])
    counts = launches.count_launches(launches.CALLS["No ε"], data)
    assert counts["launches"] <= 800
    assert counts["reads"] <= 30
