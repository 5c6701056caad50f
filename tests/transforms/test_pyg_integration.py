"""Use with PyG's datasets, loaders and transforms."""

import warnings

import pandas as pd
import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.loader import DataLoader, NeighborLoader
from torch_geometric.nn import GCNConv

from pyg_fair_impute import (
    FeaturePropagation,
    GlobalMean,
    MaskFeatures,
    SimilarityGraph,
    from_frames,
    metrics,
    to_frame,
)
from tests.support import oracles
from tests.support.graphs import make_random_graph
from tests.support.oracles import assert_within_tol, compute_risk


class GraphListDataset(InMemoryDataset):
    processed_file_names = ("graphs.pt",)

    def __init__(self, root, graphs, transform=None, pre_transform=None):
        self.graphs = graphs
        super().__init__(str(root), transform, pre_transform, log=False)
        self.load(self.processed_paths[0])

    def process(self):
        prepare = self.pre_transform or (lambda graph: graph)
        self.save([prepare(graph) for graph in self.graphs], self.processed_paths[0])


def make_pipeline(epsilon=0.05, **options):
    return T.Compose([MaskFeatures(0.2, seed=0), FeaturePropagation(epsilon=epsilon, **options)])


def test_pre_transform_result_is_saved_and_reloaded(tmp_path):
    graphs = [make_random_graph(40 + seed, seed=seed) for seed in range(3)]
    GraphListDataset(tmp_path, graphs, pre_transform=make_pipeline())
    for stored, graph in zip(
        GraphListDataset(tmp_path, [], pre_transform=make_pipeline()), graphs, strict=True
    ):
        expected = make_pipeline()(graph)
        assert torch.equal(stored.x, expected.x)
        assert torch.equal(stored.missing_mask, expected.missing_mask)
    with pytest.warns(UserWarning, match="pre_transform"):
        GraphListDataset(tmp_path, [], pre_transform=make_pipeline(0.06))


def test_transform_does_not_mutate_the_stored_graph(tmp_path):
    graph = make_random_graph()
    dataset = GraphListDataset(tmp_path, [graph], transform=make_pipeline())
    assert torch.equal(dataset[0].x, dataset[0].x)
    assert metrics.discrimination_risk(dataset[0]) <= 0.05 + 1e-6
    torch.testing.assert_close(dataset.get(0).x, graph.x, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.slow
def test_loader_workers_run_after_the_parent_used_numba(start_method, tmp_path):
    graphs = [make_random_graph(), make_random_graph(60_000, degree=6)]
    dataset = GraphListDataset(tmp_path, graphs, transform=make_pipeline())
    expected = [graph.x for graph in dataset]
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context=start_method, timeout=300)
    for batch, x in zip(loader, expected, strict=True):
        torch.testing.assert_close(batch.x, x)


@pytest.mark.parametrize("kept_groups", [(0, 3), (2,)])
def test_subgraph_with_a_subset_of_groups_matches_the_oracle(kept_groups):
    data = make_random_graph(120, groups=4)
    subgraph = data.subgraph(torch.isin(data.sens, torch.tensor(kept_groups)))
    assert_within_tol(
        FeaturePropagation(epsilon=0, projection="once")(subgraph).x,
        oracles.solve_fair_fixed_point(subgraph, 0),
    )


NEUTRAL_TRANSFORMS = {
    "ToUndirected": T.ToUndirected(),
    "AddSelfLoops": T.AddSelfLoops(),
    "ToSparseTensor": T.ToSparseTensor(),
    "ToSparseTensor CSR": T.ToSparseTensor(layout=torch.sparse_csr),
    "ToSparseTensor keeping edge_index": T.ToSparseTensor(remove_edge_index=False),
    "RandomNodeSplit": T.RandomNodeSplit(num_val=10, num_test=10, key=None),
}


@pytest.mark.parametrize("transform", NEUTRAL_TRANSFORMS.values(), ids=NEUTRAL_TRANSFORMS)
@pytest.mark.parametrize("runs_first", [True, False])
def test_composes_with_transforms_that_do_not_change_the_result(transform, runs_first):
    data = make_random_graph(weighted=True)
    imputer = FeaturePropagation(epsilon=0.05, projection="once")
    result = T.Compose([transform, imputer] if runs_first else [imputer, transform])(data)
    assert_within_tol(result.x, oracles.solve_fair_fixed_point(data, 0.05))
    assert torch.equal(result.missing_mask, data.x.isnan())


@pytest.mark.parametrize("runs_first", [True, False])
def test_composes_with_to_device(runs_first, device):
    steps = [T.ToDevice(device), FeaturePropagation(epsilon=0.05, projection="once")]
    result = T.Compose(steps if runs_first else steps[::-1])(make_random_graph())
    assert result.x.device.type == result.missing_mask.device.type == device.type
    assert_within_tol(result.x, oracles.solve_fair_fixed_point(make_random_graph(), 0.05))


def test_composes_with_largest_connected_components():
    data = make_random_graph(degree=2)
    largest = T.LargestConnectedComponents()
    imputer = FeaturePropagation(epsilon=0.05, projection="once")
    subgraph = largest(data)
    assert subgraph.num_nodes < data.num_nodes
    assert_within_tol(imputer(subgraph).x, oracles.solve_fair_fixed_point(subgraph, 0.05))
    assert torch.equal(largest(imputer(data)).missing_mask, subgraph.x.isnan())


def test_composes_with_normalize_features():
    """Rescaling rows afterwards changes the group means, so ε belongs last."""
    data = make_random_graph()
    data.x = data.x.nan_to_num(0)
    normalized_first = T.Compose([T.NormalizeFeatures(), make_pipeline(0, projection="once")])(data)
    assert compute_risk(normalized_first.x, data.sens).max() <= 1e-6
    normalized_last = T.Compose([make_pipeline(0, projection="once"), T.NormalizeFeatures()])(data)
    assert normalized_last.x.isfinite().all()
    assert compute_risk(normalized_last.x, data.sens).max() > 1e-6


def test_result_can_be_trained_on_and_edited():
    data = make_pipeline()(make_random_graph())
    layer = GCNConv(4, 2)
    layer(data.x, data.edge_index).sum().backward()
    assert layer.lin.weight.grad.isfinite().all()
    data.x[data.missing_mask] = 0
    data.missing_mask[0] = False


@pytest.mark.parametrize(
    "step",
    [
        lambda data: make_pipeline()(data).x,
        lambda data: (
            SimilarityGraph(0.99, max_neighbors=2)(data.subgraph(torch.arange(300))).edge_index
        ),
        lambda data: metrics.discrimination_risk(GlobalMean()(data), per_feature=True),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:torch._dynamo")
@pytest.mark.slow
def test_torch_compile_gives_identical_results(step):
    data = make_random_graph(40_000, 6)

    def run_step(x, edge_index, sens):
        return step(Data(x=x, edge_index=edge_index, sens=sens))

    torch.compiler.reset()
    inputs = data.x, data.edge_index, data.sens
    assert torch.equal(torch.compile(run_step, backend="eager")(*inputs), run_step(*inputs))


def make_people_graph(groups, ids):
    table = pd.DataFrame({"sex": groups, "age": [20, None, 40, None, 50]}, index=ids)
    edges = pd.DataFrame({"source": ids[:3], "target": ids[1:4]})
    return from_frames(table, edges, sens="sex")


GROUPS = [list("fmfmf"), [True, False, True, False, True], [1.0, 2.0, 1.0, 2.0, 1.0]]
IDS = [list("ebcda"), [0.5, 1.5, 2.5, 3.5, 4.5], [2**70, "b", 3, 4, 5]]


@pytest.mark.parametrize(("groups", "ids"), list(zip(GROUPS, IDS, strict=True)))
@pytest.mark.parametrize("use_loader", [False, True])
def test_table_ids_and_group_labels_survive_pyg_subgraphs(groups, ids, use_loader):
    data = make_people_graph(groups, ids)
    if use_loader:
        pytest.importorskip("torch_sparse")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pyg-lib")
            subgraph = next(iter(NeighborLoader(data, [2] * 3, input_nodes=torch.tensor([3]))))
    else:
        subgraph = T.RemoveIsolatedNodes()(data)
    masked = MaskFeatures({groups[0]: 0, groups[1]: 1})(subgraph)
    table = to_frame(FeaturePropagation(epsilon=20)(masked))
    assert table.index.tolist() == (ids[3::-1] if use_loader else ids[:4])
    assert table.age[ids[0]] == 20


def test_each_graph_of_a_batch_keeps_its_group_labels():
    graphs = [make_people_graph(list(groups), list("abcde")) for groups in ("fmfmf", "mxmxm")]
    missing_mask = MaskFeatures({"f": 0, "m": 1, "x": 0})(Batch.from_data_list(graphs)).missing_mask
    assert missing_mask[:, 0].tolist() == [False, True, False, True, False, *[True] * 5]
