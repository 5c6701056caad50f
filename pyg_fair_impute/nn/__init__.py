"""NIFTY, its encoders, and the two-layer models that are trained to evaluate an imputer."""

from pyg_fair_impute.nn.encoders import ENCODERS, Encoder
from pyg_fair_impute.nn.nifty import NIFTY
from pyg_fair_impute.nn.prepared_graph import PreparedGraph
from pyg_fair_impute.nn.two_layer import GCN

__all__ = ["ENCODERS", "GCN", "NIFTY", "Encoder", "PreparedGraph"]
