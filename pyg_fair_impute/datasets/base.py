"""The base class of the three benchmarks, which builds a cached graph from a published table."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data, InMemoryDataset

from pyg_fair_impute.data import checks
from pyg_fair_impute.datasets.download import download_file, hash_file, verify_checksum
from pyg_fair_impute.datasets.edge_list import read_edge_list
from pyg_fair_impute.datasets.splits import create_split_masks
from pyg_fair_impute.names import FeatureNames
from pyg_fair_impute.transforms.fingerprint import compute_fingerprint
from pyg_fair_impute.transforms.similarity_graph import SimilarityGraph

_BASE_URL = (
    "https://raw.githubusercontent.com/chirag126/nifty/6c270c5ec736c5138d455609112cf6dfcc63dcca"
)
# Increment it when the same options produce a different graph, to invalidate old caches.
_CACHE_VERSION = 2


class TableDataset(InMemoryDataset):
    """A dataset of one graph, whose nodes are the rows of a published table.

    The graph has ``x``, ``edge_index`` (sorted, symmetric, no self-loops), ``y``, ``sens``,
    ``feature_names``, and ``train_mask``, ``val_mask`` and ``test_mask``, which split the nodes
    50/25/25 within each label. Each combination of options has a separate cache file.

    The edges are those of :class:`SimilarityGraph` with ``standardize=False``, on the features and
    the group. The file is checked against a pinned SHA-256, and a download times out after 30
    seconds without data. The cache is loaded with ``weights_only=True``, so a ``pre_transform`` may
    add only tensors and plain values. Several processes may build one dataset at once.

    Args:
        root: The directory that contains ``<name>/raw/<name>.csv``, which is downloaded if absent.
        transform: Applied to the graph at every access.
        pre_transform: Applied once, before the graph is cached. The cache key includes its
            class and attributes, or a function's source.
        normalize: Scale each column of ``x`` to [0, 1]. The edges do not depend on it.
        include_sens: Keep the group as a column of ``x``, under the name ``sens_name``.
        edges: A file with two row indices on each line, used instead of the similarity graph.
        seed: The seed of the split.
        force_reload: Build the graph again even if it is cached.
    """

    name: ClassVar[str]
    url: ClassVar[str]
    sha256: ClassVar[str]
    label_name: ClassVar[str]
    sens_name: ClassVar[str]
    sens_value: ClassVar[str | int] = 1
    dropped_columns: ClassVar[tuple[str, ...]] = ()
    threshold: ClassVar[float]

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Data], Data] | None = None,
        pre_transform: Callable[[Data], Data] | None = None,
        *,
        normalize: bool = True,
        include_sens: bool = False,
        edges: str | os.PathLike[str] | None = None,
        seed: int = 0,
        force_reload: bool = False,
    ) -> None:
        self.normalize = bool(normalize)
        self.include_sens = bool(include_sens)
        self.edges = None if edges is None else Path(edges).expanduser()
        self.seed = checks.check_integer("seed", seed, 0)
        if self.edges is not None and not self.edges.is_file():
            raise ValueError(
                "edges must be the path of an edge list. Omit it to use the similarity "
                f"graph (got '{self.edges}', which is not a file)"
            )
        # PyG's reprs hide most options, and a transform may change once it has run.
        self._pre_transform_fingerprint = compute_fingerprint(pre_transform)
        super().__init__(os.fspath(root), transform, pre_transform, force_reload=force_reload)

        # PyG's own caching prints, unpickles without limits and lets two processes read each
        # other's half-written files, so there is no `process` method for it to call.
        cache_path = Path(self.processed_paths[0])
        if force_reload or not cache_path.exists():
            data = self._build_graph()
            _save_atomically(data if pre_transform is None else pre_transform(data), cache_path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Validating sparse tensor")
            self.data = Data.from_dict(torch.load(cache_path, weights_only=True))

    @property
    def raw_dir(self) -> str:
        return os.path.join(self.root, self.name, "raw")

    @property
    def processed_dir(self) -> str:
        return os.path.join(self.root, self.name, "processed")

    @property
    def raw_file_names(self) -> str:
        return f"{self.name}.csv"

    @property
    def processed_file_names(self) -> str:
        edges_hash = None if self.edges is None else hash_file(self.edges)
        options = (
            self.normalize,
            self.include_sens,
            edges_hash,
            self.seed,
            self._pre_transform_fingerprint,
        )
        digest = hashlib.sha256(repr((_CACHE_VERSION, options)).encode()).hexdigest()
        return f"data_{digest[:16]}.pt"

    def download(self) -> None:
        download_file(self.url, Path(self.raw_paths[0]), self.sha256)

    def _scale_for_distance(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the table in the units in which the benchmark measures distance."""
        return table

    def _build_graph(self) -> Data:
        """Verify and read the raw table, and return its graph."""
        verify_checksum(self.url, Path(self.raw_paths[0]), self.sha256)
        table = pd.read_csv(self.raw_paths[0]).drop(columns=list(self.dropped_columns))
        y = _to_tensor(table.pop(self.label_name) == 1).long()
        table[self.sens_name] = (table[self.sens_name] == self.sens_value).astype(int)

        if self.edges is None:
            points = Data(x=_to_tensor(self._scale_for_distance(table)))
            edge_index = SimilarityGraph(self.threshold, standardize=False)(points).edge_index
        else:
            edge_index = read_edge_list(self.edges, len(table))

        features = table if self.include_sens else table.drop(columns=self.sens_name)
        return Data(
            x=_to_tensor(scale_to_unit_range(features) if self.normalize else features).float(),
            edge_index=edge_index,
            y=y,
            sens=_to_tensor(table[self.sens_name]).long(),
            feature_names=FeatureNames(features.columns),
            **create_split_masks(y, np.random.default_rng(self.seed)),
        )


def get_source_url(name: str) -> str:
    """Return the URL of the table `name` in NIFTY's repository, at a fixed commit."""
    return f"{_BASE_URL}/dataset/{name}/{name}.csv"


def scale_to_unit_range(table: pd.DataFrame) -> pd.DataFrame:
    """Scale each column to [0, 1]."""
    return (table - table.min()) / (table.max() - table.min())


def _to_tensor(values: pd.DataFrame | pd.Series) -> Tensor:
    return torch.tensor(values.to_numpy(dtype=np.float64)).contiguous()


def _save_atomically(data: Data, path: Path) -> None:
    """Write `data` to a temporary file and rename it, so that no reader sees a partial file."""
    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        torch.save(data.to_dict(), temporary_path)
        temporary_path.replace(path)
