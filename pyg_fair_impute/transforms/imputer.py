"""The base of every imputer."""

from abc import abstractmethod
from dataclasses import replace
from math import isfinite

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.data import checks
from pyg_fair_impute.data.relations import Relations
from pyg_fair_impute.pipeline import PipelineConfig, Tags
from pyg_fair_impute.transforms.constrained import ATTR_DESCRIPTION, ConstrainedTransform
from pyg_fair_impute.transforms.options import (
    bind_check,
    declare_attr,
    declare_edge_weight,
    declare_option,
    declare_relations,
)


class Imputer(ConstrainedTransform):
    """Fills the entries of ``x`` that are NaN or marked in ``missing_mask``.

    The result has the filled ``x``, and a boolean ``missing_mask`` of what was filled.

    These forms of input are read:

    - ``edge_index`` may be unsorted, int32 or an ``EdgeIndex``. It is used if there is an ``adj_t``
      too. ``adj_t`` may be CSR, CSC, COO, dense or a ``SparseTensor``, and its values are the
      weights.
    - An edge links both ways. Where its two directions' weights differ, the larger counts. Repeated
      edges count once if unweighted, and weights add up. Self-loops are kept. A weight of zero
      links nothing, and the unit of the weights plays no part.
    - ``x`` may be sparse, 1-D or not contiguous, and comes back dense. float16 and bfloat16 are
      computed in float32, and rounded once. Integers and booleans come back in the default floating
      dtype, or in float64 if only that holds them; from 2⁵³ on they raise.
    - Inside ``autocast``, ``inference_mode`` or ``torch.compile`` the answer is the same. A graph
      on Apple's MPS, which has no float64, is computed on the CPU and returned on the device. That
      has run only against a stand-in for the device.

    To write an imputer, subclass this and define :meth:`solve`. The base class reads and checks the
    graph, and applies ε. Annotated class attributes become options, as in a dataclass.
    """

    edge_weight: str | None = declare_edge_weight(
        "The edge attribute that holds the weights. The default name may be absent; the values of "
        "``adj_t`` are then used, if there are any. None ignores all weights."
    )
    fill_value: checks.PerColumn | None = declare_option(
        None,
        "The value for a column with no known entry: one number, or one for each column. Matching "
        "uses the estimates there.",
        bind_check(checks.check_per_column, isfinite, "a finite number"),
    )
    attr: str = declare_attr(ATTR_DESCRIPTION)
    relations: Relations | None = declare_relations(
        "In a ``HeteroData``, the edge types to propagate over, or their middle names. By default "
        "a node type uses its relations to itself or, if it has none, all that touch it. Nodes "
        "of other types pass values on, and keep their own."
    )

    @property
    def uses_graph(self) -> bool:
        """Whether :meth:`solve` reads the edges. Set it to False in a class that does not."""
        return True

    @property
    def needs_graph(self) -> bool:
        """Whether a graph with no ``edge_index`` raises. If not, it counts as having no edges."""
        return True

    @property
    def mixes_columns(self) -> bool:
        """Whether a column's estimate may depend on the others. Only False lets a job be split."""
        return True

    @abstractmethod
    def solve(self, problem: Problem) -> Estimate:
        """Return the estimate, with no regard to ε or the groups."""

    def get_tags(self) -> Tags:
        return Tags(
            name=type(self).__name__,
            uses_graph=self.uses_graph,
            needs_graph=self.needs_graph,
            mixes_columns=self.mixes_columns,
            tie_tol=getattr(self, "tol", 0.0),
        )

    def build_config(self) -> PipelineConfig:
        return replace(
            super().build_config(),
            fill_value=self.fill_value,
            edge_weight=self.edge_weight,
            relations=self.relations,
        )
