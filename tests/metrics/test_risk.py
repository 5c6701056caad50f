import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute.metrics import discrimination_risk


def make_data(num_groups=3, num_nodes=200, num_columns=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return Data(
        x=torch.randn(num_nodes, num_columns, generator=generator),
        sens=torch.randperm(num_nodes, generator=generator) % num_groups - 1,
    )


def compute_with_pandas(x, *groups):
    means = pd.DataFrame(x.double().numpy()).groupby([g.numpy() for g in groups]).mean()
    return (means.max() - means.min()).tolist()


@pytest.mark.parametrize(("num_groups", "num_nodes"), [(2, 200), (3, 200), (64, 200), (5, 60_000)])
def test_matches_a_groupby(num_groups, num_nodes, device):
    data = make_data(num_groups, num_nodes)
    expected = compute_with_pandas(data.x, data.sens)
    per_column = discrimination_risk(data.to(device), per_feature=True)
    assert (per_column.dtype, per_column.device.type) == (torch.float64, device.type)
    assert per_column.tolist() == pytest.approx(expected, abs=1e-12)
    assert type(discrimination_risk(data)) is float
    assert discrimination_risk(data) == pytest.approx(max(expected), abs=1e-12)


def test_intersectional_groups_exclude_unknown_and_masked_nodes():
    data = make_data()
    data.age = make_data(2, seed=1).sens + 1
    data.test_mask = torch.arange(200) < 150
    selected = data.test_mask & (data.sens != -1)
    expected = compute_with_pandas(data.x[selected], data.sens[selected], data.age[selected])
    data.x[~selected] = torch.nan
    for mask in ("test_mask", data.test_mask, data.test_mask.long()[:, None]):
        risk = discrimination_risk(data, True, sens=("sens", "age"), unknown_group=-1, mask=mask)
        assert risk.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.half,
        torch.Tensor.bfloat16,
        torch.Tensor.long,
        torch.Tensor.to_sparse,
        torch.Tensor.requires_grad_,
        lambda x: x[:, 0],
        lambda x: x.T.contiguous().T,
        lambda x: x + 1e6,
    ],
)
@pytest.mark.parametrize(
    "sens", [[*"aaab"], torch.tensor([[2.0], [2], [2], [5]]), torch.arange(4) > 2]
)
def test_accepts_every_dtype_and_layout(convert, sens):
    x = torch.tensor([[0.0, 1], [1, 1], [1, 1], [4, 1]])
    assert discrimination_risk(Data(x=convert(x), sens=sens)) == pytest.approx(10 / 3, abs=1e-9)


def test_batch_risk_is_the_maximum_over_graphs(device):
    graphs = [make_data(2 + seed % 3, 10 + seed, seed=seed) for seed in range(6)]
    expected = torch.tensor([compute_with_pandas(g.x, g.sens) for g in graphs]).amax(0).tolist()
    batch = Batch.from_data_list(graphs).to(device)
    assert discrimination_risk(batch, True).tolist() == pytest.approx(expected)


def test_error_names_the_undefined_graph_of_a_batch():
    batch = Batch.from_data_list([make_data(2), make_data(1), make_data(3)])
    with pytest.raises(ValueError, match="fewer than two in graph 1:"):
        discrimination_risk(batch)


def test_returns_the_maximum_over_node_types_with_groups():
    data = HeteroData(
        item={"x": torch.tensor([torch.nan])},
        user={"x": torch.tensor([0.0, 1]), "sens": torch.tensor([0, 1])},
        shop={"x": torch.tensor([0.0, 3]), "sens": torch.tensor([0, 1])},
    )
    assert discrimination_risk(data) == 3
    assert discrimination_risk(data, node_type="user") == 1
    with pytest.raises(ValueError, match="say which with node_type="):
        discrimination_risk(data, per_feature=True)
    with pytest.raises(ValueError, match="no groups in node type 'item'"):
        discrimination_risk(data, node_type="item")
    with pytest.raises(ValueError, match=r"choose among .*'shop'.*got 'users'"):
        discrimination_risk(data, node_type="users")


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"x": torch.tensor([0, torch.nan, 1])}, {}, "NaN in column 0, at node 1"),
        ({"x": torch.tensor([0, torch.inf, 1])}, {}, "infinite value in column 0"),
        ({"x": torch.empty(3, 0)}, {}, "no columns"),
        ({"x": torch.empty(0, 2), "sens": torch.empty(0)}, {}, "fewer than two"),
        ({"sens": torch.zeros(3)}, {}, "fewer than two"),
        ({"sens": None}, {}, "no groups"),
        ({}, {"unknown_group": 1}, "fewer than two"),
        ({}, {"mask": torch.tensor([True, True, False])}, "fewer than two"),
        ({}, {"mask": torch.tensor([0, 1, 2])}, "convert indices or scores to a mask"),
        ({}, {"mask": torch.tensor([True, True])}, "one entry for each of the 3 nodes"),
        ({}, {"mask": "test_mask"}, "no mask 'test_mask'"),
        ({}, {"node_type": "user"}, "leave it out for a plain Data"),
    ],
)
def test_an_undefined_risk_raises(overrides, options, message):
    data = Data(**{"x": torch.arange(3.0), "sens": torch.tensor([0, 0, 1]), **overrides})
    with pytest.raises(ValueError, match=message):
        discrimination_risk(data, **options)
