"""Running the steps in order, and step 4: writing the result to the graph."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from pyg_fair_impute.constraints.feasibility import Feasibility
from pyg_fair_impute.core.state import Mode
from pyg_fair_impute.core.sub_batches import split_by_group_count
from pyg_fair_impute.data import NodeSet
from pyg_fair_impute.linalg.backends.dispatch import MIN_KERNEL_ENTRIES
from pyg_fair_impute.pipeline.constrain import apply_constraint, require_feasible
from pyg_fair_impute.pipeline.estimate import compute_estimate
from pyg_fair_impute.pipeline.inputs import Inputs


def run_pipeline(node_sets: list[NodeSet], read: Callable[[NodeSet], Inputs]) -> None:
    """Read every node type, compute every result, and only then write to the graph."""
    uses_inference_mode = bool(node_sets) and _should_use_inference_mode(node_sets[0])
    with torch.inference_mode() if uses_inference_mode else nullcontext():
        all_inputs = [read(nodes) for nodes in node_sets]
        results = [cast_result(inputs, compute_result(inputs)) for inputs in all_inputs]
    for inputs, x in zip(all_inputs, results, strict=True):
        write_result(inputs, x, copy=uses_inference_mode)


def compute_result(inputs: Inputs) -> Tensor:
    """Estimate and constrain, in sub-batches if a batch's graphs differ in their group counts."""
    problem = inputs.problem
    if not (sub_batches := split_by_group_count(problem, inputs.groups)):
        return apply_constraint(inputs, compute_estimate(inputs))[0]
    x = torch.empty_like(problem.x)
    feasibility = Feasibility.create_feasible(torch.zeros_like(problem.known.size))
    for sub_batch in sub_batches:
        sub_inputs = inputs.select_sub_batch(sub_batch)
        sub_x, sub_feasibility = apply_constraint(sub_inputs, compute_estimate(sub_inputs))
        x[sub_batch.node_mask] = sub_x.to(x.dtype)
        feasibility.epsilon[sub_batch.graph_mask] = sub_feasibility.epsilon
        feasibility.cause[sub_batch.graph_mask] = sub_feasibility.cause
    require_feasible(inputs, feasibility)
    return x


def cast_result(inputs: Inputs, x: Tensor) -> Tensor:
    """Return ``x`` in the result's dtype, and raise if the cast or a correction has overflowed."""
    is_checked = inputs.groups is None and x.dtype == inputs.features.dtype
    return x if is_checked else inputs.features.cast_result(x)


def write_result(inputs: Inputs, x: Tensor, copy: bool) -> None:
    """Put ``x`` and its mask on the graph. A ``copy`` turns inference tensors into normal ones."""
    missing = inputs.features.missing
    inputs.features.write_result(x.clone() if copy else x, missing.clone() if copy else missing)


def _should_use_inference_mode(nodes: NodeSet) -> bool:
    """Inference mode saves a sixth of a small graph's time, but its result must be copied."""
    if nodes.state.mode is Mode.FIT:  # What a fit stores must work under autograd later.
        return False
    values = (value for store in nodes.data.stores for value in store.values())
    return all(
        isinstance(value, Tensor) and not value.requires_grad and value.numel() < MIN_KERNEL_ENTRIES
        for value in values
        if hasattr(value, "requires_grad")
    )
