"""Fast, fair imputation of missing node features for PyTorch Geometric."""

from pyg_fair_impute import _quiet_import, metrics, theory  # noqa: F401
from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.data.filled_frame import to_frame
from pyg_fair_impute.data.frames import from_frames
from pyg_fair_impute.errors import ConvergenceError, InfeasibleError
from pyg_fair_impute.report import audit
from pyg_fair_impute.transforms.base import load
from pyg_fair_impute.transforms.cap_degree import CapDegree
from pyg_fair_impute.transforms.confidence_propagation import ConfidencePropagation
from pyg_fair_impute.transforms.fair_hops import FairHops
from pyg_fair_impute.transforms.fair_projection import FairProjection
from pyg_fair_impute.transforms.fair_quantiles import FairQuantiles
from pyg_fair_impute.transforms.feature_propagation import FeaturePropagation
from pyg_fair_impute.transforms.fitted import Fitted
from pyg_fair_impute.transforms.global_mean import GlobalMean
from pyg_fair_impute.transforms.graph_regularization import GraphRegularization
from pyg_fair_impute.transforms.imputer import Imputer
from pyg_fair_impute.transforms.mark_categorical import MarkCategorical
from pyg_fair_impute.transforms.mask_features import MaskFeatures
from pyg_fair_impute.transforms.neighbor_mean import NeighborMean
from pyg_fair_impute.transforms.one_hot import OneHot
from pyg_fair_impute.transforms.regression_propagation import RegressionPropagation
from pyg_fair_impute.transforms.similarity_graph import SimilarityGraph
from pyg_fair_impute.transforms.tree_propagation import TreePropagation

__all__ = [
    "CapDegree",
    "ConfidencePropagation",
    "ConvergenceError",
    "Estimate",
    "FairHops",
    "FairProjection",
    "FairQuantiles",
    "FeaturePropagation",
    "Fitted",
    "GlobalMean",
    "GraphRegularization",
    "Imputer",
    "InfeasibleError",
    "MarkCategorical",
    "MaskFeatures",
    "NeighborMean",
    "OneHot",
    "Problem",
    "RegressionPropagation",
    "SimilarityGraph",
    "TreePropagation",
    "audit",
    "from_frames",
    "load",
    "metrics",
    "theory",
    "to_frame",
]
