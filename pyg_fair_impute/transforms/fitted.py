"""A fitted transform, for new nodes. Pickles refer to ``Fitted`` by this module's path."""

from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute.core.serialization import (
    VERSION,
    FileContent,
    Records,
    check_version,
    compute_digest,
    copy_to_device,
    get_class_name,
    serialize_file,
)
from pyg_fair_impute.core.state import FittedState
from pyg_fair_impute.data import NodeSet, get_node_sets
from pyg_fair_impute.data.files import write_atomically
from pyg_fair_impute.data.fitted_columns import conform_columns
from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.pipeline.records import decode_state, migrate_unversioned_pickle


class Fitted(BaseTransform):
    """A transform for one new node, a batch or a graph: the result of ``fit`` and :func:`load`.

    It reads only each node's own row, its group and the nodes that it is connected to. Means,
    regressions and the correction all come from the fit. So it never raises for ε, and meets that
    up to sampling error on nodes like those of the fit. It follows the device of its input,
    pickles, and may be called from several threads.

    - A group or a node type that the fit never saw raises, and so do other columns or another order
      of them. A category that it never saw is kept, and counts as unknown when other entries are
      filled. Codes from another call of ``from_frames`` become those of the fit.
    - ``"once"`` stores each group's shift. ``"match"`` stores a monotone map for each group and
      column, whose results are known values of the fit, and a weight for each group and category.
      Where ε did not bind in the fit, all groups share them. Other nodes in the call change an
      estimate by less than ``tol``, which can still take a rare entry to the map's next value.
    - A hash of the node's known values and of its id (``node_ids`` or ``n_id``) breaks ties between
      estimates, in the proportions of the fit. Nodes that are equal in both are split by their
      order in the call, so give ids to nodes that come one at a time.
    - With ``"match"``, an entry that the imputer knows nothing about, such as an isolated node's,
      is drawn from the column's distribution, moved as far as ε requires.
    - Where the fit had few missing entries or none, ``"match"`` learns from known entries as if
      they were missing. In a column that was complete, the filled values alone then meet ε.
    - The gap can exceed ε if the new nodes have much higher missing rates than the fit, or other
      degrees. ``audit`` reports such drift.
    - A file of version 1 serves as it did in the release that wrote it. Fit again to get the above.
    - The ``repr`` has a digest of what was learned, so PyG's cache notices a new fit.

    Attributes:
        transform: A copy of the transform that was fitted.

    Example:
        >>> from pyg_fair_impute import GlobalMean
        >>> fitted = GlobalMean().fit(Data(x=torch.tensor([[1.0], [3.0]])))
        >>> fitted(Data(x=torch.tensor([[torch.nan]]))).x
        tensor([[2.]])
    """

    def __init__(self, transform: Any, state: Records) -> None:
        self._initialize(transform, state, compute_digest(state))

    @torch.compiler.disable
    def forward[Graph: (Data, HeteroData)](self, data: Graph) -> Graph:
        node_sets = get_node_sets(data, self.transform.attr)
        self.transform.transform_nodes([self.attach_state(nodes) for nodes in node_sets])
        return data

    def attach_state(self, nodes: NodeSet) -> NodeSet:
        """Return ``nodes`` with the fit's state. This writes to their graph, which must be a copy.

        :meta private:
        """
        if nodes.node_type not in self._records:
            node_types = [node_type for node_type in self._records if node_type is not None]
            expected = f"the {format_list('node type', node_types)}" if node_types else "a Data"
            actual = "a Data" if nodes.node_type is None else f"the node type {nodes.node_type!r}"
            raise ValueError(
                f"The fit was on {expected}: pass a graph like that, or fit again (got {actual})"
            )
        nodes = nodes.with_state(self._get_state(nodes.node_type, nodes.device))
        conform_columns(nodes)
        return nodes

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file for :func:`load`, atomically.

        It holds some real values of each column, and the names of groups and categories. A
        column's maps take up to 20 KB, and 16 KB more for each group. An imputer that mixes
        columns adds a matrix of columns × columns.

        Raises:
            ValueError: For ``TreePropagation``, whose trees only ``pickle`` can store.
        """
        transform = self.transform
        if pickle_only_state := transform.get_tags().pickle_only_state:
            raise ValueError(
                f"A fitted {type(transform).__name__} holds {pickle_only_state}, which a file that "
                "runs no code cannot: store it with pickle, and open only pickles that you trust"
            )
        options = {f.name: getattr(transform, f.name) for f in fields(transform) if f.init}
        content = serialize_file(
            FileContent(get_class_name(type(transform)), options, self._records)
        )
        if not Path(path).resolve().parent.is_dir():
            raise FileNotFoundError(
                f"{path} cannot be written: name a file in a directory that exists"
            )
        with write_atomically(Path(path), [content]):
            pass

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.transform!r}, state={self._digest!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "transform": self.transform,
            "records": self._records,
            "digest": self._digest,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:
            state = migrate_unversioned_pickle(state)
        check_version(state["version"], "This pickle")
        self._initialize(state["transform"], state["records"], state["digest"])

    def _initialize(self, transform: Any, records: Records, digest: str) -> None:
        for record in records.values():
            decode_state(record)  # An inconsistent record raises now, and not in a request.
        self.transform = transform
        self._records, self._digest = records, digest
        self._states: dict[tuple[str | None, torch.device], FittedState] = {}

    def _get_state(self, node_type: str | None, device: torch.device) -> FittedState:
        # Two threads may both decode it, which is harmless.
        if (state := self._states.get((node_type, device))) is None:
            with torch.inference_mode(False):
                state = decode_state(copy_to_device(self._records[node_type], device))
            self._states[node_type, device] = state
        return state
