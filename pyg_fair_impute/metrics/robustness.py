"""Robustness metrics: the fraction of predictions that change when the input is perturbed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_fair_impute.data import Features, Sens, checks, get_node_sets, read_features
from pyg_fair_impute.metrics.group_column import (
    Column,
    find_group_columns,
    flip_columns,
    resolve_group_columns,
)
from pyg_fair_impute.metrics.selection import Mask, read_mask

Model = Callable[..., Tensor]


def counterfactual_unfairness(
    model: Model,
    data: Data,
    *,
    sens_column: Column | None = None,
    sens: Sens = "sens",
    unknown_group: Any = None,
    mask: Mask = None,
    attr: str = "x",
) -> float:
    """Return the fraction of predictions that change when every node's group is flipped in ``x``.

    A model that predicts one class scores 0, so read it beside the AUC and the positive rate.

    The edges and the other columns stay as they are, so a model can score 0 and still have a wide
    parity gap.

    Args:
        model: Called as ``model(x, edge_index)``, with ``adj_t`` where that holds the edges, with
            ``edge_weight`` as a third argument where the graph has it, and as ``model(x)`` where
            it has no edges. It returns logits, of shape [N, classes] or [N] or [N, 1], or integer
            classes. A module runs in evaluation mode, and its modes are then restored.
        data: A graph whose ``x`` has the group as a column.
        sens_column: The index or name of that column, or a list for a one-hot pair. By
            default, the columns that have one value in each of the two groups.
        sens: The attribute with the groups. It serves only to find the column.
        unknown_group: A value of ``sens`` that means "in no group". The search skips such nodes.
        mask: The nodes to count, as a boolean tensor or the name of an attribute.
        attr: The node attribute that the model reads, instead of ``x``.

    Raises:
        ValueError: If no column holds two groups, ``x`` has NaN, no node is selected, or the model
            returns NaN or probabilities.

    Example:
        >>> x = torch.tensor([[0.0, -3.0], [0.0, -0.5], [1.0, 2.0], [1.0, 3.0]])
        >>> data = Data(x=x, sens=torch.tensor([0, 0, 1, 1]))
        >>> counterfactual_unfairness(lambda x: x.sum(1), data)
        0.25
    """
    features = read_complete_features(data, attr)
    if sens_column is not None:
        columns = resolve_group_columns(features, sens_column, sens, unknown_group)
    else:
        columns = find_group_columns(features, sens, unknown_group)
    if not columns:
        raise ValueError(
            "Counterfactual unfairness needs two groups as a column of x: load the dataset with "
            f"include_sens=True, or name the column with sens_column= (got none that matches "
            f"{sens!r})"
        )
    flipped_x = flip_columns(features.x, columns, features.missing)
    return _compute_changed_fraction(model, features, flipped_x, mask)


def instability(
    model: Model,
    data: Data,
    *,
    noise: checks.PerColumn = 1.0,
    seed: int = 0,
    mask: Mask = None,
    attr: str = "x",
) -> float:
    """Return the fraction of predictions that change when Gaussian noise is added to all of ``x``.

    Args:
        model: As for :func:`counterfactual_unfairness`.
        data: A graph with ``x``.
        noise: The noise's standard deviation in the units of ``x``: one number, or one for each
            column. The default is NIFTY's, and dominates a column that is scaled to [0, 1].
        seed: It gives the same noise on any device, and does not affect the global generator.
        mask: The nodes to count, as a boolean tensor or the name of an attribute.
        attr: The node attribute that the model reads, instead of ``x``.

    Raises:
        ValueError: If ``x`` has NaN, no node is selected, or the model returns NaN or
            probabilities.

    Example:
        >>> data = Data(x=torch.tensor([[-5.0], [5.0]]))
        >>> instability(lambda x: x, data, noise=0.1)
        0.0
    """
    features = read_complete_features(data, attr)
    x = features.x
    noise = checks.check_per_column("noise", noise, lambda value: 0 <= value < inf, "at least 0")
    scale = features.to_column_vector("noise", noise)
    generator = torch.Generator().manual_seed(checks.check_integer("seed", seed, 0))
    standard_noise = torch.randn(x.shape, generator=generator, dtype=torch.float32).to(x.device)
    noisy_x = x + (scale * standard_noise).to(x.dtype)
    return _compute_changed_fraction(model, features, noisy_x, mask)


def read_complete_features(data: Data, attr: str = "x") -> Features:
    """Read the features for a model. Raise unless ``data`` is a ``Data`` with no NaN in them."""
    if not isinstance(data, Data):
        raise ValueError(
            "A model is run on a Data: take one graph from a dataset with [0], or convert a "
            f"HeteroData with to_homogeneous() (got {type(data).__name__})"
        )
    features = read_features(get_node_sets(data, attr)[0])
    features.require_filled()
    return features


def get_edge_arguments(data: Data) -> tuple[Any, ...]:
    """Return the arguments that follow ``x`` in a call of a PyG model."""
    if data.edge_index is None:
        return (data.adj_t,) if "adj_t" in data else ()
    return (data.edge_index,) if data.edge_weight is None else (data.edge_index, data.edge_weight)


def predict_classes(logits: Tensor) -> Tensor:
    """Return the argmax of ``logits``; with one logit per node, whether it is positive."""
    if logits.dim() == 2 and logits.size(1) > 1:
        return logits.argmax(1)
    return (logits.flatten() > 0).long() if logits.is_floating_point() else logits.flatten().long()


def _compute_changed_fraction(
    model: Model, features: Features, perturbed_x: Tensor, mask: Mask
) -> float:
    """Compute the fraction of the nodes of ``mask`` whose class changes with ``perturbed_x``."""
    nodes = features.nodes
    node_mask = read_mask(nodes, mask)
    if not nodes.num_nodes or (node_mask is not None and not node_mask.any()):
        raise ValueError("The metric is undefined for no nodes: select some with mask= (got none)")
    with _use_eval_mode(model):
        before, after = (_run_model(model, features, x) for x in (features.x, perturbed_x))
    outputs = torch.cat([before, after])
    # Interpreted as logits, these would all be positive, and no prediction would seem to change.
    is_scalar_score = outputs.is_floating_point() and outputs.numel() == len(outputs)
    if is_scalar_score and 0 <= outputs.min() < 0.5 < outputs.max() <= 1:
        raise ValueError(
            "The model seems to return probabilities: return logits, or integer classes as in "
            "(p > 0.5).long() (got one value for each node, all from 0 to 1)"
        )
    changed = predict_classes(before) != predict_classes(after)
    return float((changed if node_mask is None else changed[node_mask]).double().mean())


def _run_model(model: Model, features: Features, x: Tensor) -> Tensor:
    """Call ``model`` on ``x`` and the graph's edges, and validate its output."""
    output = model(features.to_input_format(x), *get_edge_arguments(features.nodes.data))
    if not isinstance(output, Tensor) or output.dim() not in (1, 2) or len(output) != len(x):
        actual = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"The model must return one tensor, with a row for each of the {len(x)} nodes: wrap "
            f"it in a function that picks the logits (got {actual})"
        )
    output = output.to(x.device)
    has_nan = output.isnan().reshape(len(x), -1).any(1)
    if has_nan.any():
        raise ValueError(
            "The model's predictions are undefined: check that its training converged (got NaN "
            f"at {features.nodes.locate_nodes(has_nan)})"
        )
    return output


@contextmanager
def _use_eval_mode(model: Model) -> Iterator[None]:
    """Disable gradients and training mode, and restore each submodule's mode on exit."""
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    training_flags = [module.training for module in modules]
    try:
        if modules:
            modules[0].eval()
        with torch.no_grad():
            yield
    finally:
        for module, is_training in zip(modules, training_flags, strict=True):
            module.training = is_training
