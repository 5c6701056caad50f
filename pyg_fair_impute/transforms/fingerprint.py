"""Fingerprints: text that identifies a graph, a transform or a model in any process.

Stored sweeps and dataset caches hold them, so the text for an existing object must not change.
"""

import hashlib
import inspect
import re
from collections.abc import Mapping
from functools import partial
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.typing import SparseTensor

from pyg_fair_impute.data import get_node_sets
from pyg_fair_impute.names import FeatureNames, Labels
from pyg_fair_impute.transforms.constrained import ConstrainedTransform
from pyg_fair_impute.transforms.fitted import Fitted
from pyg_fair_impute.transforms.propagation import Propagation


def _hash_bytes(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def compute_fingerprint(value: Any, ancestor_ids: tuple[int, ...] = ()) -> str:
    """Return the fingerprint from attributes: a PyG transform's default ``repr`` has no options."""

    def fingerprint_member(member: Any) -> str:
        return compute_fingerprint(member, (*ancestor_ids, id(value)))

    def fingerprint_fields(items: Mapping[Any, Any]) -> str:
        return ", ".join(
            sorted(f"{name}={fingerprint_member(member)}" for name, member in items.items())
        )

    name = type(value).__name__
    if id(value) in ancestor_ids or isinstance(value, Logger):  # Neither holds an option.
        return name
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, pd.DataFrame | pd.Series):
        return f"{name}({_hash_bytes(value.to_csv().encode())})"
    if isinstance(value, Tensor):
        return _fingerprint_tensor(value)
    if isinstance(value, SparseTensor):
        return fingerprint_member(value.coo())
    if isinstance(value, Data):
        return f"Data({_hash_bytes(fingerprint_fields(_get_graph_attributes(value)).encode())})"
    if isinstance(value, list | tuple | FeatureNames):
        return f"[{', '.join(map(fingerprint_member, value))}]"
    if isinstance(value, set | frozenset):
        return fingerprint_member(sorted(map(fingerprint_member, value)))
    if isinstance(value, Mapping):
        return f"{{{fingerprint_fields(value)}}}"
    if isinstance(value, np.ndarray | np.generic):
        return f"array({_hash_bytes(fingerprint_member(value.tolist()).encode())})"
    if isinstance(value, partial):
        return f"partial({fingerprint_member([value.func, value.args, value.keywords])})"
    if isinstance(value, MethodType):
        return f"{fingerprint_member(value.__self__)}.{value.__name__}"
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        options = fingerprint_member([value.__defaults__, value.__kwdefaults__, captured])
        return f"{value.__name__}({_hash_bytes((_get_source(value) + options).encode())})"
    if isinstance(value, Fitted):
        return re.sub(", attr='x'|, relations=None", "", repr(value))
    if not isinstance(value, type) and hasattr(value, "__dict__"):
        return f"{name}({fingerprint_fields(_get_options(value))})"
    return re.sub(r" at 0x\w+", "", repr(value))


def _get_graph_attributes(data: Data) -> dict[str, Any]:
    """Return the attributes, with codes as lists of labels, as stored sweeps have them."""
    items = data.to_dict()
    for key in [key for key in items if isinstance(items.get(f"{key}_labels"), Labels)]:
        if isinstance(
            decoded := get_node_sets(data, required_attr=key)[0].get_node_attribute(key), np.ndarray
        ):
            items[key] = decoded.tolist()
            del items[f"{key}_labels"]
    return items


def _get_options(value: Any) -> dict[str, Any]:
    """Return the attributes, omitting options at the value that older sweeps imply."""
    implied: dict[str, Any] = {}
    if any(cls.__module__.startswith(__package__) for cls in type(value).__mro__):
        implied = {"attr": "x", "relations": None, "epsilon_unit": "column"}
    if isinstance(value, ConstrainedTransform) and not isinstance(value, Propagation):
        implied["projection"] = "once"
    return {k: v for k, v in vars(value).items() if k not in implied or v != implied[k]}


def _fingerprint_tensor(value: Tensor) -> str:
    value = value.detach().cpu()
    if value.layout != torch.strided:
        value = value.to_sparse_coo().coalesce()
        return (
            f"sparse({_fingerprint_tensor(value.indices())}, {_fingerprint_tensor(value.values())})"
        )
    tensor = value.as_tensor() if hasattr(value, "as_tensor") else value  # an EdgeIndex
    content = tensor.contiguous().flatten().view(torch.uint8).numpy()
    return f"{value.dtype}{list(value.shape)}({_hash_bytes(content)})"


def _get_source(function: FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # typed at a prompt
        code = function.__code__
        return compute_fingerprint([code.co_code, code.co_names, code.co_consts])
