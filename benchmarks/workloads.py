"""The graphs that the benchmarks run on."""

import os
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import Delaunay, KDTree
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.utils import grid, remove_self_loops, to_undirected

from pyg_fair_impute import MaskFeatures, from_frames
from pyg_fair_impute.datasets import CreditDefaulter, GermanCredit, Recidivism
from pyg_fair_impute.datasets.base import scale_to_unit_range

DATA_ROOT = os.environ.get("PYG_FAIR_IMPUTE_DATA", "data")


def _build_graph(x, pairs):
    """Return an undirected graph with the edges ``pairs``, and a third of the nodes in group 1."""
    edge_index = to_undirected(remove_self_loops(pairs.long())[0], num_nodes=len(x))
    # The groups differ in every column, so that the ε constraint is active.
    sens = (torch.arange(len(x)) % 3 == 0).long()
    return Data(x=x + 0.2 * sens[:, None], edge_index=edge_index, sens=sens)


def load_cora():
    with redirect_stderr(StringIO()):
        data = Planetoid(DATA_ROOT, "Cora")[0]
    return Data(x=data.x, edge_index=data.edge_index, sens=(data.y >= 4).long())


def _build_labeled_graph(table, y, sens, edges):
    """Return an undirected graph with labels, and the columns of ``table`` scaled to [0, 1]."""
    x = torch.tensor(scale_to_unit_range(table).to_numpy(), dtype=torch.float32)
    edge_index = to_undirected(
        remove_self_loops(torch.from_numpy(edges).long())[0], num_nodes=len(x)
    )
    return Data(
        x=x, edge_index=edge_index, y=torch.tensor(y).long(), sens=torch.tensor(sens).long()
    )


def load_twitch(language):
    """Load the friendships among streamers, from Rozemberczki, Allen and Sarkar (2021).

    The columns are the account's age and the 40 tags of highest variance. The group is mature
    content, and the label is views above the median.
    """
    with np.load(Path(DATA_ROOT, "twitch", f"{language}.npz")) as file:
        arrays = dict(file)
    tags = np.zeros((len(arrays["days"]), arrays["tags"][1].max() + 1), np.float32)
    tags[tuple(arrays["tags"])] = 1
    tag_index = np.argsort(-tags.var(0), kind="stable")[:40]
    table = pd.DataFrame(np.column_stack([np.log1p(arrays["days"]), tags[:, tag_index]]))
    return _build_labeled_graph(
        table, arrays["views"] > np.median(arrays["views"]), arrays["mature"], arrays["edges"]
    )


def load_income():
    """Load UCI Adult (Becker and Kohavi) with BIND's graph (Dong and others), grouped by race."""
    table = pd.read_csv(Path(DATA_ROOT, "income", "income.csv"))
    y, sens = (table.pop(name).to_numpy() for name in ("income", "race"))
    with np.load(Path(DATA_ROOT, "income", "edges.npz")) as file:
        return _build_labeled_graph(table, y, sens, file["edges"])


def sample_power_law_edges(num_nodes, num_edges, rng):
    """Return edges whose degrees have a tail exponent of 2.5, with nodes in random order."""
    by_rank = (num_nodes * rng.random((2, num_edges)) ** 3).astype(np.int64)
    return rng.permutation(num_nodes)[by_rank]


def build_power_law(num_nodes=170_000, num_edges=1_160_000, column_count=128):
    """Return a power-law graph with normal features. The defaults are ogbn-arxiv's size."""
    rng = np.random.default_rng(0)
    pairs = sample_power_law_edges(num_nodes, num_edges, rng)
    x = rng.standard_normal((num_nodes, column_count), np.float32)
    return _build_graph(torch.from_numpy(x), torch.from_numpy(pairs))


def _sample_smooth_features(positions, column_count, rng):
    """Return noisy features that vary smoothly with ``positions``."""
    waves = np.sin(positions @ rng.normal(0, 6, (positions.shape[1], column_count)))
    return torch.from_numpy(waves + rng.normal(0, 0.1, waves.shape)).float()


def build_mesh(side=300, column_count=32):
    edge_index, positions = grid(side, side)
    x = _sample_smooth_features(positions.numpy() / side, column_count, np.random.default_rng(0))
    return _build_graph(x, edge_index)


def build_knn_graph(num_nodes=50_000, column_count=64, neighbor_count=10):
    rng = np.random.default_rng(0)
    points = rng.random((num_nodes, 3))
    _, nearest = KDTree(points).query(points, neighbor_count + 1)
    pairs = np.stack([np.arange(num_nodes).repeat(neighbor_count + 1), nearest.ravel()])
    return _build_graph(_sample_smooth_features(points, column_count, rng), torch.from_numpy(pairs))


def build_road_network(num_nodes=60_000, column_count=16):
    """Return a planar graph of mean degree 2.4: a minimum spanning tree, plus short edges."""
    rng = np.random.default_rng(0)
    points = rng.random((num_nodes, 2))
    triangles = np.sort(Delaunay(points).simplices)
    pairs = np.unique(triangles[:, [0, 1, 1, 2, 0, 2]].reshape(-1, 2), axis=0).T
    length = np.linalg.norm(points[pairs[0]] - points[pairs[1]], axis=1)
    tree = minimum_spanning_tree(
        coo_array((length, pairs), (num_nodes, num_nodes)).tocsr()
    ).nonzero()
    extra_mask = (rng.random(len(length)) < 0.15) & (length < 1.5 * np.median(length))
    pairs = np.concatenate([tree, pairs[:, extra_mask]], 1)
    return _build_graph(_sample_smooth_features(points, column_count, rng), torch.from_numpy(pairs))


def build_path(num_nodes=20_000, column_count=11):
    x = _sample_smooth_features(
        np.linspace(0, 1, num_nodes)[:, None], column_count, np.random.default_rng(0)
    )
    return _build_graph(x, torch.stack([torch.arange(num_nodes - 1), torch.arange(1, num_nodes)]))


def build_heavy_tailed():
    """Return a graph in which every fourth column is log-normal.

    Such a column's range is about a thousand times that of its typical values.
    """
    data = build_power_law(40_000, 300_000, 32)
    data.x[:, ::4] = (3 * data.x[:, ::4]).exp()
    return data


def build_small_world(num_nodes=80_000, column_count=24):
    """Return a ring with edges to the next four nodes, of which 2% are rewired at random."""
    rng = np.random.default_rng(0)
    source = np.arange(num_nodes).repeat(4)
    target = (source + np.tile([1, 2, 3, 4], num_nodes)) % num_nodes
    target = np.where(
        rng.random(len(source)) < 0.02, rng.integers(num_nodes, size=len(source)), target
    )
    x = _sample_smooth_features(np.linspace(0, 1, num_nodes)[:, None], column_count, rng)
    return _build_graph(x, torch.from_numpy(np.stack([source, target])))


def build_communities(num_nodes=25_000, column_count=50):
    """Return a graph of 250 communities, with mean degree 30 and 5% of edges between them."""
    rng = np.random.default_rng(0)
    members = rng.permutation(num_nodes).reshape(250, -1)
    source_community = rng.integers(250, size=15 * num_nodes)
    member_index = rng.integers(members.shape[1], size=(2, 15 * num_nodes))
    target_community = np.where(
        rng.random(len(source_community)) < 0.05,
        rng.integers(250, size=len(source_community)),
        source_community,
    )
    x = rng.standard_normal((num_nodes, column_count), np.float32)
    x[members] += rng.standard_normal((250, 1, column_count), np.float32)
    pairs = members[np.stack([source_community, target_community]), member_index]
    return _build_graph(torch.from_numpy(x), torch.from_numpy(pairs))


def build_campus(num_nodes=40_000, school_count=3000, degree=30):
    """Return a friendship graph of students, homophilous in year, dorm, major and school.

    All four columns are categorical, and the major is correlated with the group.
    """
    rng = np.random.default_rng(0)

    def sample_skewed_codes(category_count):
        return (category_count * rng.random(num_nodes) ** 2).astype(int)

    sens = rng.integers(2, size=num_nodes)
    year = rng.integers(4, size=num_nodes)
    major = np.where(
        sens & (rng.random(num_nodes) < 0.5), 39 - sample_skewed_codes(40), sample_skewed_codes(40)
    )
    columns = {
        "year": year,
        "dorm": 100 + 15 * np.where(rng.random(num_nodes) < 0.7, year, 4) + sample_skewed_codes(15),
        "major": major,
        "school": sample_skewed_codes(school_count),
    }
    pairs = [rng.integers(num_nodes, size=(2, num_nodes * degree // 5))]
    for codes, edge_fraction in zip(columns.values(), (0.1, 0.08, 0.06, 0.06), strict=True):
        order = codes.argsort()
        source = rng.integers(num_nodes, size=int(num_nodes * degree * edge_fraction))
        start, stop = (codes[order].searchsorted(codes[source], side) for side in ("left", "right"))
        pairs.append(np.stack([source, order[rng.integers(start, stop)]]))
    table = pd.DataFrame(columns).astype("category").assign(sex=sens)
    edges = pd.DataFrame(np.hstack(pairs).T, columns=["source", "target"])
    return from_frames(table, edges, sens="sex", dtype=torch.float32)


def build_tiny_graph(seed=0):
    """Return a graph of 30 nodes and 16 columns, as in a dataset of molecules."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(30, 16, generator=generator)
    return _build_graph(x, torch.randint(30, (2, 60), generator=generator))


STANDARD = {
    "German": lambda: GermanCredit(DATA_ROOT)[0],
    "Recidivism": lambda: Recidivism(DATA_ROOT)[0],
    "Credit": lambda: CreditDefaulter(DATA_ROOT)[0],
    "Cora": load_cora,
    "arxiv-size": build_power_law,
}
LABELED = {name: STANDARD[name] for name in ("German", "Recidivism", "Credit")} | {
    "Income": load_income,
    "Twitch ENGB": partial(load_twitch, "ENGB"),
    "Twitch FR": partial(load_twitch, "FR"),
}
ADDITIONAL = {name: LABELED[name] for name in ("Twitch ENGB", "Twitch FR")} | {
    "heavy-tailed": build_heavy_tailed,
    "road": build_road_network,
    "mesh": build_mesh,
    "10-NN": build_knn_graph,
}
# Not used to tune the solver.
HELD_OUT = {"small world": build_small_world, "communities": build_communities}
ALL = STANDARD | ADDITIONAL | HELD_OUT


def mask_graph(data, rate, kind="uniform", device="cpu", seed=0):
    """Return only ``x``, the edges and the groups of ``data``, with NaN in the masked entries."""
    data = Data(x=data.x, edge_index=data.edge_index, sens=data.sens)
    return MaskFeatures(rate, kind=kind, seed=seed)(data).to(device)
