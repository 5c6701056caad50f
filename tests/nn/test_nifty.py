import pytest
import torch
import torch_geometric
from torch.nn.functional import binary_cross_entropy, cross_entropy, normalize
from torch.testing import assert_close
from torch_geometric.nn import GAT, GCNConv

from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.nn import ENCODERS, NIFTY, Encoder, PreparedGraph


@pytest.fixture
def data():
    torch.manual_seed(0)
    data = two_group_sbm(80, num_features=5)
    data.x[:, 2] = data.sens
    return data


def build_nifty(kind, **options):
    encoder = GAT(5, 8, 2) if kind == "gat" else Encoder(kind, 5)
    return NIFTY(encoder, sens_column=2, **options)


@pytest.mark.parametrize("kind", [*ENCODERS, "gat"])
def test_linear_layers_have_unit_spectral_norm_and_state_dict_round_trips(kind, data, device):
    model = build_nifty(kind).to(device)
    data = data.to(device)
    for parameter in model.parameters():
        parameter.data *= 7
    model.loss(model.views(data.x, data.edge_index), data.y, data.train_mask).backward()
    linear_types = torch.nn.Linear | torch_geometric.nn.Linear
    layers = [module for module in model.modules() if isinstance(module, linear_types)]
    assert len(layers) > 4
    for layer in layers:
        assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.06)
        assert layer.parametrizations.weight.original.grad.any()

    restored = build_nifty(kind).to(device)
    restored.load_state_dict(model.state_dict())
    assert_close(restored.eval()(data.x, data.edge_index), model.eval()(data.x, data.edge_index))


@pytest.mark.parametrize("out_channels", [1, 3])
def test_loss_and_gradient_match_the_formula(out_channels, data):
    model = build_nifty(
        "gcn", out_channels=out_channels, similarity_weight=0.7, noise_rate=0.5
    ).eval()
    views = model.views(data.x, data.edge_index)
    mask = data.train_mask
    z = [model.encoder(view.x, view.edge_index)[mask] for view in views]
    p = [model.projection(rows) for rows in z]
    expected = 0
    for view_index, other_index in ((0, 1), (1, 0)):
        cosine = (
            (normalize(model.predictor(p[view_index])) * normalize(p[other_index].detach()))
            .sum(1)
            .mean()
        )
        logits = model.classifier(z[view_index])
        y = data.y[mask]
        if out_channels == 1:
            supervised_loss = binary_cross_entropy(logits[:, 0].sigmoid(), y.float())
        else:
            supervised_loss = cross_entropy(logits, y)
        expected += -0.7 * cosine / 2 + 0.3 * supervised_loss / 2

    actual = model.loss(views, data.y, mask)
    parameters = list(model.parameters())
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, parameters) for loss in (actual, expected)))


@pytest.mark.parametrize("prepared", [False, True])
def test_views_flip_the_group_and_add_noise_to_the_other_columns(prepared, data):
    model = build_nifty("gcn", noise_rate=0.25)
    original_x = data.x.clone()
    edges = PreparedGraph(data) if prepared else data.edge_index
    first, second = zip(*(model.views(data.x, edges) for _ in range(200)), strict=True)
    assert all(torch.equal(view.x[:, 2], data.sens.float()) for view in first)
    assert all(torch.equal(view.x[:, 2], 1 - data.sens.float()) for view in second)
    noise = torch.stack([(view.x - data.x).t()[[0, 1, 3, 4]] for view in first + second])
    is_noisy = noise.any(2)
    assert is_noisy.float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert noise[is_noisy].std().item() == pytest.approx(1, abs=0.03)
    assert torch.equal(data.x, original_x)


def test_views_drop_edges_with_their_weights(data):
    weight = data.edge_index[0] * 100.0 + data.edge_index[1]
    for view in build_nifty("gcn", edge_drop=0.3).views(data.x, data.edge_index, weight):
        assert len(view.edge_weight) / len(weight) == pytest.approx(0.7, abs=0.04)
        assert torch.equal(view.edge_weight, view.edge_index[0] * 100.0 + view.edge_index[1])


def test_own_loss_is_zero_for_gcn_and_decreases_for_infomax():
    torch.manual_seed(0)
    data = two_group_sbm(200, intra=0.2, inter=0.0, num_features=5)
    data.x += 2 * data.sens[:, None] - 1
    assert Encoder("gcn", 5).own_loss(data.x, data.edge_index) == 0
    encoder = Encoder("infomax", 5)
    graph = PreparedGraph(data)
    optimizer = torch.optim.Adam(encoder.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        loss = encoder.own_loss(data.x, graph)
        loss.backward()
        optimizer.step()
    assert loss < 0.3  # The loss at chance level is 2 log 2.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NIFTY("gcn", sens_column=0), "must be a module"),
        (lambda: NIFTY(GCNConv(-1, 4), sens_column=0), "lazy"),
        (lambda: NIFTY(torch.nn.Identity(), sens_column=0), "hidden_channels"),
        (lambda: build_nifty("gcn", similarity_weight=2), "similarity_weight"),
        (lambda: build_nifty("gcn", edge_drop=1), "edge_drop"),
        (
            lambda: build_nifty("gcn").views(torch.ones(3, 2), torch.ones(2, 0).long()),
            "include_sens",
        ),
        (lambda: build_nifty("gcn").views(torch.ones(3, 5), torch.eye(3)), "PreparedGraph"),
        (lambda: Encoder("gat", 5), "kind"),
    ],
)
def test_invalid_options_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
