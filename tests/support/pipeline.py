"""The intermediate results of a call, which no transform returns."""

from pyg_fair_impute.data import get_node_sets, read_features
from pyg_fair_impute.pipeline import compute_estimate, read_inputs


def _read_inputs(transform, data):
    (nodes,) = get_node_sets(data, transform.attr)
    return read_inputs(transform.build_config(), read_features(nodes))


def compute_epsilon_limits(transform, data):
    """Return the largest permitted gaps [graphs, F], in the columns' units."""
    return _read_inputs(transform, data).epsilon.limits.cpu()


def compute_leave_one_out(imputer, data):
    """Return the leave-one-out estimates [N, F] that matching would receive."""
    inputs = _read_inputs(imputer.with_options(epsilon=0), data)
    return compute_estimate(inputs).get_leave_one_out().cpu()
