import pytest
import torch
from scipy.stats import ks_2samp
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv
from torch_geometric.utils import add_self_loops, k_hop_subgraph

import pyg_fair_impute
from pyg_fair_impute import FairHops, FairQuantiles, GlobalMean, MarkCategorical, OneHot
from tests.support.graphs import make_random_graph
from tests.support.oracles import compute_risk


def make_filled_graph(*args, **options):
    return GlobalMean()(make_random_graph(*args, **options))


def apply_gcn(data, x):
    layer = GCNConv(x.size(1), x.size(1), bias=False).to(x.dtype)
    torch.nn.init.eye_(layer.lin.weight)
    weight = None if data.edge_weight is None else data.edge_weight.cpu()
    return layer(x.cpu(), data.edge_index.cpu(), weight).to(x.device)


@pytest.mark.parametrize("weighted", [False, True])
def test_hops_match_gcn_conv_with_one_group(weighted, backend):
    data = make_filled_graph(groups=1, weighted=weighted, dtype=torch.float64)
    data.edge_index, data.edge_weight = add_self_loops(data.edge_index, data.edge_weight, 3.0, 5)
    data = data.to(backend)
    result = FairHops(3)(data)
    hop = data.x
    for name in "x1", "x2", "x3":
        hop = apply_gcn(data, hop)
        torch.testing.assert_close(result[name], hop)
    assert result.x is data.x
    assert "x1" not in data


def test_each_hop_is_matched_before_the_next_is_computed(device):
    data = make_filled_graph(400, groups=3, weighted=True, rate=0.1, dtype=torch.float64).to(device)
    result = FairHops()(data)
    hop = data.x
    for actual in result.x1, result.x2:
        unmatched = apply_gcn(data, hop).detach()
        hop = FairQuantiles()(Data(x=unmatched, sens=data.sens)).x
        torch.testing.assert_close(actual, hop)
        sens = data.sens.cpu()
        actual = actual.cpu()
        assert (
            compute_risk(actual, sens).max()
            < 1e-12
            < 0.1
            < compute_risk(unmatched.cpu(), sens).max()
        )
        assert ks_2samp(actual[sens == 0], actual[sens == 1]).statistic.max() <= 2 / 133


def test_matching_removes_group_leakage_through_degrees():
    sens = torch.arange(1000) % 2
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randint(500, (2, 3000), generator=generator) * 2
    pairs[0] += 1 - (torch.arange(3000) % 3).sign()
    data = Data(x=torch.rand(1000, 1, generator=generator), edge_index=pairs, sens=sens)
    unmatched = FairHops(1, sens="same")(data.update({"same": torch.zeros(1000)}))
    before, after = (
        ks_2samp(result.x1[sens == 0, 0], result.x1[sens == 1, 0]).statistic
        for result in (unmatched, FairHops()(data))
    )
    assert after <= 2 / 500 < 0.3 < before


def test_batch_matches_single_graphs(device):
    graphs = [
        make_filled_graph(30 + 9 * index, groups=2 + index, seed=index, weighted=True).to(device)
        for index in range(3)
    ]
    batch = FairHops()(Batch.from_data_list(graphs))
    for index, graph in enumerate(graphs):
        torch.testing.assert_close(batch[index].x2, FairHops()(graph).x2)


def test_gradients_match_gcn_conv(device):
    data = make_filled_graph(weighted=True, dtype=torch.float64).to(device)
    inputs = (data.x.requires_grad_(), data.edge_weight.requires_grad_())
    factor = data.x.detach()
    actual, expected = (
        torch.autograd.grad((hop * factor).sum(), inputs)
        for hop in (FairHops(1)(data).x1, apply_gcn(data, data.x))
    )
    torch.testing.assert_close(actual[0], expected[0])
    # FairHops uses one weight for both directions of an edge.
    reverse_edge_index = (data.edge_index[1] * 60 + data.edge_index[0]).argsort()
    torch.testing.assert_close(
        actual[1] + actual[1][reverse_edge_index], expected[1] + expected[1][reverse_edge_index]
    )


def test_fitted_hops_meet_parity_and_depend_only_on_the_neighborhood(tmp_path, device):
    FairHops().fit(make_filled_graph(3000)).save(tmp_path / "hops.pt")
    fitted = pyg_fair_impute.load(tmp_path / "hops.pt")
    new_data = make_filled_graph(3000).to(device)
    new_data.edge_index = make_filled_graph(3000, seed=1).edge_index.to(device)
    result = fitted(new_data)
    sens = new_data.sens.cpu()
    for hop in result.x1.cpu(), result.x2.cpu():
        # Both the fit and the new graph are samples, of 1,500 nodes in each group.
        assert (compute_risk(hop, sens) < 4 * hop.std(0) * (4 / 1500) ** 0.5).all()
    assert compute_risk(apply_gcn(new_data, new_data.x).detach().cpu(), sens).max() > 0.2
    neighborhood, _, center_index, _ = k_hop_subgraph(7, 3, new_data.edge_index, relabel_nodes=True)
    torch.testing.assert_close(
        fitted(new_data.subgraph(neighborhood)).x2[center_index[0]], result.x2[7]
    )
    assert fitted(Data(x=new_data.x[:1], sens=new_data.sens[:1])).x2.shape == (1, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_another_attribute_keeps_its_shape_and_dtype(dtype):
    data = make_filled_graph()
    data.age = data.x[:, 0].to(dtype)
    result = FairHops(attr="age")(data)
    assert (result.age2.shape, result.age2.dtype, "x1" in result) == ((60,), dtype, False)


def test_invalid_input_and_options_raise():
    data = make_filled_graph()
    with pytest.raises(ValueError, match="run an imputer first"):
        FairHops()(make_random_graph())
    with pytest.raises(ValueError, match="neither edge_index nor adj_t"):
        FairHops()(Data(x=data.x, sens=data.sens))
    with pytest.raises(ValueError, match="no groups"):
        FairHops()(Data(x=data.x, edge_index=data.edge_index))
    with pytest.raises(ValueError, match="num_hops"):
        FairHops(0)
    data.x[:, 1] = torch.arange(60) % 3
    marked = MarkCategorical([1])(data)
    with pytest.raises(ValueError, match=r"apply OneHot\(\) first \(got the column 1\)"):
        FairHops()(marked)
    assert FairHops()(OneHot()(marked)).x1.shape == (60, 6)
