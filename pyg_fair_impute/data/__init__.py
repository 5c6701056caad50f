"""Reading, validating and writing ``Data``, ``Batch`` and pandas objects."""

from pyg_fair_impute.data.features import Features, read_features
from pyg_fair_impute.data.graph import has_graph, read_graph
from pyg_fair_impute.data.nodes import NodeSet, get_node_sets
from pyg_fair_impute.data.sens import Sens, has_groups, read_groups, select_sets_with_groups
