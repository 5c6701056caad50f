"""Downloading and caching, on a small table that a loopback server serves."""

import hashlib
import io
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

import pooch
import psutil
import pytest
import torch
import torch_geometric.transforms as T

from pyg_fair_impute.datasets.base import TableDataset

TABLE = b"label,group,a,b\n1,0,0,2\n0,0,1,2\n1,1,10,4\n0,1,11,6\n"
EDGES = [[0, 1, 2, 3], [1, 0, 3, 2]]
# The status code, the Content-Length and the body.
RESPONSES = {
    "/complete": (200, len(TABLE), TABLE),
    "/not-found": (404, 0, b""),
    "/interrupted": (200, len(TABLE), TABLE[:20]),
    "/truncated": (200, 20, TABLE[:20]),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, length, body = RESPONSES[self.path]
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


@pytest.fixture
def toy_dataset(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class ToyDataset(TableDataset):
        name = "toy"
        url = f"{server}/complete"
        sha256 = hashlib.sha256(TABLE).hexdigest()
        label_name = "label"
        sens_name = "group"
        threshold = 0.8

    return ToyDataset


def list_files(root):
    return [path for path in root.rglob("*") if path.is_file()]


def test_download_and_build_print_nothing(toy_dataset, tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # PyG prints nothing if this is set.
    log = io.StringIO()
    monkeypatch.setattr(pooch.get_logger().handlers[0], "stream", log)
    data = toy_dataset(tmp_path)[0]
    assert (tmp_path / "toy/raw/toy.csv").read_bytes() == TABLE
    assert data.edge_index.tolist() == EDGES
    assert (*capfd.readouterr(), log.getvalue()) == ("", "", "")


@pytest.mark.parametrize("url_path", ["/not-found", "/interrupted", "/truncated"])
def test_failed_download_reports_the_url_and_path(toy_dataset, server, tmp_path, url_path):
    toy_dataset.url = server + url_path
    with pytest.raises(ValueError, match=r"Could not download toy\.csv") as error:
        toy_dataset(tmp_path)
    raw_path = tmp_path.resolve() / "toy/raw/toy.csv"
    assert str(raw_path) in str(error.value)
    assert toy_dataset.url in str(error.value)
    assert list_files(tmp_path) == []
    peer_ports = [
        connection.raddr.port
        for connection in psutil.Process().net_connections()
        if connection.raddr
    ]
    assert urlsplit(server).port not in peer_ports

    raw_path.write_bytes(TABLE)
    assert toy_dataset(tmp_path)[0].y.tolist() == [1, 0, 1, 0]


def test_existing_file_with_wrong_checksum_raises_and_is_not_modified(toy_dataset, tmp_path):
    path = tmp_path / "toy/raw/toy.csv"
    path.parent.mkdir(parents=True)
    edited = TABLE.replace(b"11", b"12")
    path.write_bytes(edited)
    with pytest.raises(ValueError, match=r"toy\.csv is not the published file"):
        toy_dataset(tmp_path)
    assert list_files(tmp_path) == [path]
    assert path.read_bytes() == edited


def test_each_option_has_a_separate_cache(toy_dataset, tmp_path):
    default = toy_dataset(tmp_path)[0]
    assert default.x[:, 1].tolist() == [0, 0, 0.5, 1]
    assert toy_dataset(tmp_path, normalize=False)[0].x[:, 1].tolist() == [2, 2, 4, 6]
    assert list(toy_dataset(tmp_path, include_sens=True)[0].feature_names) == ["group", "a", "b"]
    assert (
        len({tuple(toy_dataset(tmp_path, seed=seed)[0].val_mask.tolist()) for seed in range(8)}) > 1
    )
    for value in (1.0, 2.0):
        assert (toy_dataset(tmp_path, pre_transform=T.Constant(value))[0].x[:, 2] == value).all()
    assert torch.equal(toy_dataset(tmp_path)[0].x, default.x)


def test_cache_is_used_until_force_reload(toy_dataset, tmp_path):
    class CountingTransform:
        calls: ClassVar = []  # An instance attribute would change the cache key.

        def __call__(self, data):
            self.calls.append(data)
            return data

    transform = CountingTransform()
    toy_dataset(tmp_path, pre_transform=transform)
    toy_dataset(tmp_path, pre_transform=transform)
    assert len(transform.calls) == 1
    toy_dataset(tmp_path, pre_transform=transform, force_reload=True)
    assert len(transform.calls) == 2


def test_pre_transform_may_return_a_sparse_adjacency(toy_dataset, tmp_path):
    """`adj_t` is a `torch_sparse.SparseTensor` where that library is installed."""
    adj_t = toy_dataset(tmp_path, pre_transform=T.ToSparseTensor())[0].adj_t
    assert adj_t.to_dense().nonzero().T.tolist() == EDGES


def test_cache_with_arbitrary_objects_is_rejected(toy_dataset, tmp_path):
    torch.save({"x": Fraction(1, 2)}, toy_dataset(tmp_path).processed_paths[0])
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        toy_dataset(tmp_path)


def test_concurrent_builds_write_one_cache_file(toy_dataset, tmp_path):
    class BarrierTransform:
        barrier = threading.Barrier(4, timeout=60)

        def __call__(self, data):
            self.barrier.wait()
            return data

    transform = BarrierTransform()
    with ThreadPoolExecutor(4) as pool:
        datasets = list(
            pool.map(lambda _: toy_dataset(tmp_path, pre_transform=transform), range(4))
        )
    assert [dataset[0].edge_index.tolist() for dataset in datasets] == [EDGES] * 4
    assert list_files(tmp_path / "toy/processed") == [Path(datasets[0].processed_paths[0])]


def test_edge_list_is_symmetrized_without_self_loops(toy_dataset, tmp_path):
    path = tmp_path / "edges.txt"
    path.write_text("3.0e+00 0.0e+00\n1 1\n0 3\n")
    assert toy_dataset(tmp_path, edges=path)[0].edge_index.tolist() == [[0, 3], [3, 0]]
    path.write_text("2 1\n")
    assert toy_dataset(tmp_path, edges=str(path))[0].edge_index.tolist() == [[1, 2], [2, 1]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 4", "the id 4"),
        ("0 -1", "the id -1"),
        ("0 1.5", "the id 1.5"),
        ("0 1 1", r"shape \[1, 3\]"),
        ("source target", "'source'"),
        (None, "not a file"),
    ],
)
def test_invalid_edge_list_raises(toy_dataset, tmp_path, text, cause):
    path = tmp_path / "edges.txt"
    if text:
        path.write_text(text)
    with pytest.raises(ValueError, match=rf"edges\.txt.*{cause}"):
        toy_dataset(tmp_path, edges=path)


def test_cache_key_includes_options_absent_from_the_repr(toy_dataset, tmp_path):
    for size in 1, 2:
        data = toy_dataset(tmp_path, pre_transform=T.RandomNodeSplit(num_val=size, num_test=1))[0]
        assert data.val_mask.sum() == size


def test_download_times_out_on_an_unresponsive_server(toy_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("pyg_fair_impute.datasets.download._TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        toy_dataset.url = f"http://127.0.0.1:{listener.getsockname()[1]}/complete"
        with pytest.raises(ValueError, match="Timeout"):
            toy_dataset(tmp_path)
    assert not list_files(tmp_path)
