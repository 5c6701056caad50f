from pyg_fair_impute.transforms.propagation import Propagation


class FeaturePropagation(Propagation):
    """Fills the missing entries so that each is the weighted mean of all its neighbours.

    This is the fixed point of ``x ← P x`` with the known entries held, from Rossi and others,
    "On the Unreasonable Effectiveness of Feature Propagation in Learning on Graphs with Missing
    Node Features". An entry that no known value reaches takes its column's known mean.

    Example:
        >>> path = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])
        >>> nan = float("nan")
        >>> data = Data(x=torch.tensor([0, nan, nan, nan, 8]), edge_index=path)
        >>> FeaturePropagation()(data).x.round(decimals=2)
        tensor([0., 2., 4., 6., 8.])
        >>> data.sens = torch.tensor([0, 0, 0, 1, 1])
        >>> FeaturePropagation(epsilon=1.0, projection="once")(data).x.round(decimals=2)
        tensor([0.0000, 4.8200, 6.8200, 1.7600, 8.0000])
    """

    smoothing = 0.0
