import pytest
import torch
from torch_geometric.data import Batch

from pyg_fair_impute.linalg import row_chunks
from tests.support.graphs import make_random_graph
from tests.support.imputers import every_linear_imputer


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(row_chunks, "_CHUNK_ENTRIES", 1)
    monkeypatch.setattr(row_chunks, "_MIN_CHUNK_ROWS", 7)


def test_chunked_evaluation_equals_unchunked_evaluation(monkeypatch):
    use_small_chunks(monkeypatch)
    stack = torch.rand(3, 20, 4)
    row = torch.rand(1, 4)
    chunk_sizes = []

    def multiply_rows(stack, row):
        chunk_sizes.append(stack.size(1))
        return stack * row

    assert torch.equal(row_chunks.map_rows(multiply_rows, stack, row), stack * row)
    assert chunk_sizes == [7, 7, 6]
    total = row_chunks.sum_rows(lambda *chunks: multiply_rows(*chunks).sum(1), stack, row)
    torch.testing.assert_close(total.float(), (stack * row).sum(1))


@every_linear_imputer
@pytest.mark.parametrize("sizes", [[70], [70, 45, 20]])
def test_chunks_change_no_result_and_no_gradient(make, sizes, monkeypatch):
    data = Batch.from_data_list([make_random_graph(size, dtype=torch.float64) for size in sizes])
    imputer = make(epsilon=0.05)
    tracked = data.clone()
    tracked.x.requires_grad_()

    def compute_values_and_gradients():
        return imputer(data).x, *torch.autograd.grad(imputer(tracked).x.sin().sum(), tracked.x)

    expected = compute_values_and_gradients()
    use_small_chunks(monkeypatch)
    torch.testing.assert_close(compute_values_and_gradients(), expected)
