"""The entry point of the audit."""

import copy
from itertools import compress

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.core import Groups
from pyg_fair_impute.core.state import STATELESS
from pyg_fair_impute.data import read_features
from pyg_fair_impute.data.checks import check_integer
from pyg_fair_impute.metrics.reconstruction import read_like_x
from pyg_fair_impute.metrics.risk import require_columns
from pyg_fair_impute.metrics.selection import (
    Mask,
    read_compared_groups,
    require_single_type,
    select_node_sets,
    select_single_graph,
)
from pyg_fair_impute.report.report import AuditReport
from pyg_fair_impute.report.subject import AuditSubject
from pyg_fair_impute.transforms.constrained import ConstrainedTransform
from pyg_fair_impute.transforms.fitted import Fitted
from pyg_fair_impute.transforms.similarity_graph import SimilarityGraph


@torch.no_grad()
def audit(
    data: Data | HeteroData,
    imputer: ConstrainedTransform | Fitted,
    *,
    x_true: Tensor | None = None,
    node_type: str | None = None,
    seed: int = 0,
    edges_from: SimilarityGraph | None = None,
    mask: Mask = None,
) -> AuditReport:
    """Report the effect of an imputer on each column and group, with and without its ε.

    An ε that is infeasible for some columns does not raise here. The report lists those columns
    first, with the cause and the minimum gap that each can reach.

    With a :class:`Fitted` imputer, it reports whether the fit's ε still holds on these nodes. Each
    gap then has a standard error, and a column is listed first if its gap exceeds ε by more than
    three standard errors.

    The standard error includes the sampling error of the fit. With more than two groups or
    categories the threshold rises, so that false positives stay at about 3 in 1,000 columns.

    Args:
        data: One graph with missing entries and groups. It is not modified.
        imputer: Any :class:`Imputer`, fitted or not. Its ``sens`` defines the groups. After another
            library's imputer, pass a ``FairProjection`` and the filled graph with its
            ``missing_mask``.
        x_true: The true features, for the error curve; NaN where they are unknown. Without
            them, the curve is measured on known entries that are held out.
        node_type: The type to audit, where several in a ``HeteroData`` have the groups.
        seed: Selects the held-out entries. The global random generators are not affected.
        edges_from: The transform that built the edges from this incomplete ``x``, so that they are
            rebuilt without the held-out entries. It is detected on a ``SimilarityGraph``'s result,
            unless that has been saved to a file or collated into a ``Batch``.
        mask: With a fitted imputer, the nodes to compare: booleans, or the name of an attribute.
            The graph may then contain the training nodes too.

    Raises:
        ValueError: For fewer than two groups, input that the imputer rejects, or a ``Batch`` of
            several graphs with an imputer that is not fitted.

    Example:
        >>> from pyg_fair_impute import GlobalMean
        >>> data = Data(
        ...     x=torch.tensor([[0.0, 0.0], [torch.nan, 1.0], [2.0, 3.0], [4.0, 4.0]]),
        ...     sens=torch.tensor([0, 0, 1, 1]),
        ... )
        >>> report = audit(data, GlobalMean(epsilon=0.5, projection="once"))
        >>> report.infeasible_columns
        [1]
        >>> report.to_frame()["gap_with_epsilon"].round(3).tolist()
        [3.0, 0.5]
    """
    transform = copy.copy(imputer.transform if isinstance(imputer, Fitted) else imputer)
    if not isinstance(transform, ConstrainedTransform):
        raise ValueError(
            "imputer must be one imputer of this package, or a FairProjection: apply the rest of "
            f"a pipeline first, and pass FeaturePropagation(epsilon=0.1), say (got {imputer!r})"
        )
    if not isinstance(edges_from, SimilarityGraph | None):
        raise ValueError(
            f"edges_from must be the SimilarityGraph that built the edges (got {edges_from!r})"
        )
    # The curve is computed later, and must not see attributes that are rebound in the meantime.
    data = copy.copy(data)
    if isinstance(imputer, Fitted):
        node_sets = select_node_sets(data, node_type, transform.sens, transform.attr)
        nodes = require_single_type(node_sets, "An audit")
        stateless_nodes = nodes.with_state(STATELESS)
        nodes = imputer.attach_state(nodes)
    elif mask is None:
        nodes = select_single_graph(data, node_type, transform.sens, transform.attr, "An audit")
        stateless_nodes = nodes
    else:
        raise ValueError("mask is for a fitted imputer: pass imputer.fit(train), or a subgraph")
    features = read_features(nodes)
    require_columns(features)
    groups = read_compared_groups(stateless_nodes, transform.sens, transform.unknown_group, mask)
    truth = None if x_true is None else read_like_x(features, x_true, "x_true")
    subject = AuditSubject(transform, features, _drop_empty_groups(groups), edges_from)
    return AuditReport(subject, truth, check_integer("seed", seed, 0))


def _drop_empty_groups(groups: Groups) -> Groups:
    """Renumber ``groups`` without those that a mask has emptied."""
    # The padding keeps the last index, which stands for "in no group".
    keep_mask = torch.nn.functional.pad(groups.sizes[0] > 0, (0, 1), value=True)
    labels = list(compress(groups.labels, keep_mask.tolist()))
    return Groups((keep_mask.cumsum(0) - 1)[groups.index], labels, groups.graphs)
