"""The base of the transforms that have checked options and ``fit``."""

from abc import abstractmethod
from copy import copy, deepcopy
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, Self, dataclass_transform, final

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute.core.serialization import copy_to_device, find_subclass, read_file
from pyg_fair_impute.core.state import FittedState, Mode
from pyg_fair_impute.data import NodeSet, get_node_sets
from pyg_fair_impute.data.fitted_columns import record_column_schema
from pyg_fair_impute.pipeline import Tags
from pyg_fair_impute.pipeline.records import encode_state
from pyg_fair_impute.transforms.fitted import Fitted
from pyg_fair_impute.transforms.options import build_docstring


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
@dataclass(kw_only=True, eq=False)
class FittableTransform(BaseTransform):
    """A transform that takes every statistic of a graph through its nodes' ``FittedState``.

    Each subclass becomes a dataclass, whose fields are its options.
    """

    attr = "x"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__doc__ = build_docstring(dataclass(kw_only=True, eq=False)(cls))

    def __post_init__(self) -> None:
        for option in fields(self):
            if check := option.metadata.get("check"):
                setattr(self, option.name, check(option.name, getattr(self, option.name)))

    @abstractmethod
    def get_tags(self) -> Tags:
        """Return the properties that the pipeline depends on.

        :meta private:
        """

    @abstractmethod
    def transform_nodes(self, node_sets: list[NodeSet]) -> None:
        """Write the result to the graph that these nodes belong to.

        :meta private:
        """

    @final
    @torch.compiler.disable
    def forward[Graph: (Data, HeteroData)](self, data: Graph) -> Graph:
        self.transform_nodes(get_node_sets(data, self.attr))
        return data

    def with_options(self, **changes: Any) -> Self:
        """Return a copy of this transform, with some options changed."""
        if unknown := changes.keys() - {option.name for option in fields(self)}:
            raise ValueError(f"{type(self).__name__} has no such option (got {sorted(unknown)})")
        changed = copy(self)
        changed.__dict__.update(changes)
        changed.__post_init__()
        return changed

    @torch.compiler.disable
    def fit(self, data: Data | HeteroData) -> Fitted:
        """Return a :class:`Fitted` transform, which treats new nodes as a call treats these.

        It raises wherever a call would. Neither this transform nor the graph is changed.

        Args:
            data: The training nodes. All graphs of a ``Batch`` count as one population.
        """
        transform = deepcopy(self)
        node_sets = get_node_sets(copy(data), self.attr)
        node_sets = [nodes.with_state(FittedState(Mode.FIT)) for nodes in node_sets]
        for nodes in node_sets:
            if not nodes.num_nodes:
                raise ValueError(f"There is no node{nodes.format_location()} to fit on: pass some")
            record_column_schema(nodes)
        with torch.inference_mode(False), torch.no_grad():
            transform.transform_nodes(node_sets)
            records = {nodes.node_type: encode_state(nodes.state) for nodes in node_sets}
            return Fitted(transform, copy_to_device(records, torch.device("cpu")))


def load(path: str | PathLike[str]) -> Fitted:
    """Return the transform that :meth:`Fitted.save` wrote. No code in the file is run.

    Raises:
        ValueError: If the file is damaged, is of another kind, or comes from a newer release.
    """
    class_name, options, records = read_file(path)
    return Fitted(find_subclass(FittableTransform, class_name, str(path))(**options), records)
