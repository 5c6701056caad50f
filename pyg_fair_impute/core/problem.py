"""The input of an imputer's ``solve``."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.core.state import STATELESS, FittedState, Mode, StateKey
from pyg_fair_impute.linalg import Adjacency, HeteroAdjacency, Segments, Summary, select_entries
from pyg_fair_impute.linalg.percentiles import PercentileRange, estimate_percentile_range

USER_STATISTIC = StateKey[Any]("statistic")
COLUMN_MEAN = StateKey[Tensor]("column mean")
VALUE_RANGE = StateKey[tuple[Tensor, Tensor]]("range of the known values")
HAS_EDGES = StateKey[bool]("presence of edges")
PERCENTILE_RANGE = StateKey[PercentileRange]("percentile range")
OUTLIER_FENCES = StateKey[tuple[Tensor, Tensor] | None]("outlier fences")


@dataclass(frozen=True, eq=False)
class Problem:
    """A matrix to fill, read and checked: the argument of :meth:`Imputer.solve`.

    A ``Batch`` comes as one problem, with no edge between its graphs. On the new nodes of a fitted
    transform, ``mean`` is that of the fit, ``known`` spans the range of the fit too, and a
    ``Batch`` counts as one graph.

    Attributes:
        x: [N, F], float32 or float64. It may be the caller's own memory, so never write into it.
            Its missing entries hold arbitrary values, possibly the true ones.
        missing: [N, F], boolean.
        graphs: Each node's graph. ``graphs.sum(values)`` gives a table [graphs, F] of totals, and
            ``graphs.spread(table)`` gives each node its graph's row of one.
        known: The ``size``, ``total``, ``low`` and ``high`` of the known values, each [graphs, F].
        mean: [graphs, F], their mean, or ``fill_value`` where there is none.
        rounding: The relative rounding error of the result's dtype.
        edges: ``adjacency``, or None if the graph was not read.
        constrained: Whether a correction for ε will follow.
        first_column: The index of the first column in the whole matrix, if a job is split.
        categories: The categorical columns. In ``x`` they are known zeros, and ``solve`` is also
            given their categories as 0/1 columns to fill.
        memory: The fitted state behind :meth:`learn`.
        own_share: The smallest fraction of a graph's rows that are not nodes of another type.
    """

    x: Tensor
    missing: Tensor
    graphs: Segments
    known: Summary
    mean: Tensor
    rounding: float
    edges: Adjacency | HeteroAdjacency | None
    constrained: bool = False
    first_column: int = 0
    categories: tuple[CategoricalFeature, ...] = ()
    memory: FittedState = STATELESS
    own_share: float = 1.0

    def learn[Learned](self, name: str, find: Callable[[], Learned]) -> Learned:
        """Return ``find()`` or, on new nodes, what it returned in :meth:`Imputer.fit`.

        Compute every statistic of the whole graph through this, so that a new node's result does
        not depend on the other nodes in the call.

        Args:
            name: A different one for each statistic. A fit raises if a name is used twice, and a
                fitted transform raises for a name that the fit did not use.
            find: To be saved, it must give tensors, numbers or text, or lists and tuples of them.
        """
        return self.memory.learn_value(USER_STATISTIC.with_index(name), find)

    @property
    def adjacency(self) -> Adjacency:
        """The symmetric weights. ``adjacency @ values`` sums [N, C] values over the neighbours.

        A node of another type passes on the weighted mean of its neighbours. A graph with such
        nodes offers only this product, and ``degree``.
        """
        if self.edges is None:
            raise ValueError("This imputer's class says that it needs no edges: set uses_graph")
        return cast(Adjacency, self.edges)

    def filled(self, values: Tensor | float | None = None) -> Tensor:
        """Return a new ``x``, with ``values`` in its missing entries. By default, the mean."""
        if values is None:
            values = self.graphs.spread(self.mean.to(self.x.dtype))
        values = torch.as_tensor(values, dtype=self.x.dtype, device=self.x.device)
        return select_entries(self.missing, values.expand_as(self.x), self.x)

    @property
    def must_learn_every_column(self) -> bool:
        """Whether complete columns need a model too, because new nodes may miss any column.

        :meta private:
        """
        return self.memory.mode is Mode.FIT

    @property
    def must_be_batch_invariant(self) -> bool:
        """Whether a node's result must not depend on which unconnected nodes come with it.

        :meta private:
        """
        return self.memory.mode is Mode.SERVE

    def find_isolated_empty_nodes(self) -> Tensor:
        """Return the mask [N] of the nodes that have no edge and no known value.

        :meta private:
        """
        missing = self.missing
        is_empty = missing.sum(1) + sum(f.x.size(1) for f in self.categories) == missing.size(1)
        for feature in self.categories:
            is_empty &= torch.from_numpy(feature.missing).to(missing.device)
        return is_empty if self.edges is None else is_empty & (self.edges.num_edges == 0)

    def extend_to_fitted_range(self) -> "Problem":
        """Widen ``known`` to the range of the fit: a few new nodes do not show a column's scale.

        :meta private:
        """
        self.memory.record_value(VALUE_RANGE, self._compute_value_range)
        if (fitted_range := self.memory.recall_value(VALUE_RANGE)) is None:
            return self
        low, high = fitted_range
        known = self.known._replace(low=self.known.low.fmin(low), high=self.known.high.fmax(high))
        return replace(self, known=known)

    @property
    def value_range(self) -> tuple[Tensor, Tensor]:
        """The minimum and maximum of the known values, or ``fill_value`` where there is none.

        :meta private:
        """
        return self.memory.learn_shared_value(VALUE_RANGE, self._compute_value_range)

    @property
    def has_edges(self) -> bool:
        """Whether there are edges to learn from.

        :meta private:
        """
        return self.memory.learn_shared_value(HAS_EDGES, lambda: self.adjacency.num_entries > 0)

    @cached_property
    def percentile_range(self) -> PercentileRange:
        """The 5th and 95th percentiles [graphs, F] of the known values.

        :meta private:
        """
        return self.memory.learn_shared_value(
            PERCENTILE_RANGE,
            lambda: estimate_percentile_range(self.x, self.missing, self.graphs, self.known),
        )

    @cached_property
    def outlier_fences(self) -> tuple[Tensor, Tensor] | None:
        """The limits [graphs, F] beyond which a known value is an outlier, or None if none is.

        :meta private:
        """
        return self.memory.learn_shared_value(OUTLIER_FENCES, self._compute_outlier_fences)

    def _compute_value_range(self) -> tuple[Tensor, Tensor]:
        return self.known.low.minimum(self.mean), self.known.high.maximum(self.mean)

    def _compute_outlier_fences(self) -> tuple[Tensor, Tensor] | None:
        low, high = self.percentile_range.get_outlier_fences()
        low = low.where(low > self.known.low, -torch.inf)
        high = high.where(high < self.known.high, torch.inf)
        return None if (low.isinf() & high.isinf()).all() else (low, high)
