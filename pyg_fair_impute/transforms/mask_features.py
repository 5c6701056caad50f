from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute.data import (
    NodeSet,
    Sens,
    checks,
    get_node_sets,
    read_features,
    read_groups,
    select_sets_with_groups,
)
from pyg_fair_impute.data.nodes import check_attr, format_list
from pyg_fair_impute.data.sens import get_attribute_names
from pyg_fair_impute.linalg import select_entries


@dataclass(eq=False)
class MaskFeatures(BaseTransform):
    """Transform that sets random entries of ``x`` to NaN, and adds them to ``missing_mask``.

    A marked one-hot block counts as one entry.

    Args:
        rate: The probability that an entry is masked, or ``{group: probability}`` for every group.
        kind: ``"uniform"`` samples each entry, and ``"structural"`` samples entire nodes.
        seed: With a seed, graphs of one shape get the same mask, on any device and inside a
            ``Batch`` too, and the global generator is not used. Without one, torch's generator is.
        sens: The attribute with the groups, if ``rate`` is set by group.
        unknown_group: The value that means "in no group". Such nodes are not masked, unless
            ``rate`` has that key.
        attr: The node attribute to process instead of ``x``.

    Example:
        >>> data = Data(x=torch.ones(4, 1), sens=["a", "a", "b", "b"])
        >>> MaskFeatures({"a": 1.0, "b": 0.0})(data).x.flatten()
        tensor([nan, nan, 1., 1.])
    """

    rate: float | Mapping[Any, float]
    _: KW_ONLY
    kind: Literal["uniform", "structural"] = "uniform"
    seed: int | None = None
    sens: Sens = "sens"
    unknown_group: Any = None
    attr: str = "x"

    def __post_init__(self) -> None:
        if isinstance(self.rate, Mapping):
            self.rate = {
                checks.to_builtin(group): _check_rate(rate) for group, rate in self.rate.items()
            }
        else:
            self.rate = _check_rate(self.rate)
        checks.check_choice("kind", self.kind, "uniform", "structural")
        self.seed = None if self.seed is None else checks.check_integer("seed", self.seed, 0)
        self.unknown_group = checks.to_builtin(self.unknown_group)
        get_attribute_names(self.sens)
        check_attr(self.attr)

    @torch.compiler.disable
    def forward[Graph: (Data, HeteroData)](self, data: Graph) -> Graph:
        node_sets = get_node_sets(data, self.attr)
        if isinstance(self.rate, Mapping):
            node_sets = select_sets_with_groups(node_sets, self.sens)
        results = []
        for nodes in node_sets:
            features = read_features(nodes)
            samples_per_node = features.num_columns if self.kind == "uniform" else 1
            new_mask = self._sample_uniform(nodes, samples_per_node) < self._get_node_rates(nodes)
            if features.categorical_spans and samples_per_node > 1:
                new_mask = new_mask[:, features.block_start_columns]
            missing = features.missing | new_mask
            nan_row = features.x.new_full((1, features.num_columns), torch.nan)
            results.append((features, select_entries(missing, nan_row, features.x), missing))
        for features, x, missing in results:
            features.write_result(x, missing)
        return data

    def _sample_uniform(self, nodes: NodeSet, samples_per_node: int) -> Tensor:
        """Return [N, samples_per_node] samples from the uniform distribution on [0, 1)."""
        if self.seed is None:
            shape = (nodes.num_nodes, samples_per_node)
            return torch.rand(shape, dtype=torch.float32, device=nodes.device)
        graphs = nodes.graphs
        # NumPy fills row by row, so a smaller graph's samples are a prefix of a larger one's.
        shape = (int(graphs.sizes.max()), samples_per_node)
        samples = torch.from_numpy(np.random.default_rng(self.seed).random(shape, np.float32))
        samples = samples.to(nodes.device)
        return samples if graphs.index is None else samples[graphs.positions]

    def _get_node_rates(self, nodes: NodeSet) -> Tensor | float:
        """Return the scalar ``rate``, or the rate of each node's group with shape [N, 1]."""
        if not isinstance(self.rate, Mapping):
            return self.rate
        groups = read_groups(nodes, self.sens, self.unknown_group, limit_group_count=False)
        omitted_groups = [label for label in groups.labels if label not in self.rate]
        if omitted_groups:
            raise ValueError(
                f"rate has no entry for {format_list('group', omitted_groups)}"
                f"{nodes.format_location()}: pass a rate for every group, 0 to mask none of it "
                f"(got rates for {list(self.rate)})"
            )
        unknown_group = self.unknown_group
        unknown_group_rates = [
            rate
            for group, rate in self.rate.items()
            # The second test matches a NaN key to a NaN unknown_group.
            if group == unknown_group or (group != group and unknown_group != unknown_group)
        ]
        # Nodes in no group index the first entry after those of the labels.
        rates = [*(self.rate[label] for label in groups.labels), *unknown_group_rates, 0.0]
        return torch.tensor(rates, dtype=torch.float32, device=nodes.device)[groups.index, None]


def _check_rate(rate: Any) -> float:
    return checks.check_number("rate", rate, lambda rate: 0 <= rate <= 1, "a number from 0 to 1")
