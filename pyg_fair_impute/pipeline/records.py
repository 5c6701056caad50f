"""The stored form of a ``FittedState``: the only module that knows its keys and value layouts.

A record is a flat dict, whose keys are the names of the enclosing scopes and of the entry, joined
by "/". Users' files and pickles hold these records, so no key or layout may change.

Version 2 only adds to version 1: the entries "identity", "uninformed map", "uninformed weights",
"node weights" and "trust", the scope "edgeless/", and the last three fields of a ``QuantileMap``.
Their defaults serve a record of version 1 as its release did.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from pyg_fair_impute.constraints.base import FittedCorrection, FittedIdentity
from pyg_fair_impute.constraints.categorical.fitted import FittedCategoricalCorrection, OneHotBlock
from pyg_fair_impute.constraints.quantile.fitted import FittedQuantileMap
from pyg_fair_impute.constraints.quantile.quantile_map import QuantileMap
from pyg_fair_impute.constraints.shift.correction import FittedShift
from pyg_fair_impute.core import problem
from pyg_fair_impute.core.categories import CategoryTable
from pyg_fair_impute.core.serialization import Record, Records, find_subclass, get_class_name
from pyg_fair_impute.core.state import FittedState, Mode, StateKey, StatePath
from pyg_fair_impute.data import bounds, categories, epsilon, fitted_columns, relations, sens
from pyg_fair_impute.linalg import Summary, to_numpy
from pyg_fair_impute.linalg.percentiles import PercentileRange
from pyg_fair_impute.methods import confidence, indicators, standardization
from pyg_fair_impute.methods.diffusion import fixed_steps
from pyg_fair_impute.methods.regression import (
    ensemble,
    neighbor_prediction,
    propagation,
    refinement,
    ridge,
)
from pyg_fair_impute.methods.trees import categorical, classes, numeric, predictors
from pyg_fair_impute.pipeline import read
from pyg_fair_impute.pipeline.constrain import (
    CATEGORICAL_CORRECTION,
    HASHES_IDENTITY,
    NUMERIC_CORRECTION,
)
from pyg_fair_impute.pipeline.equalization import HOP_SCOPE


class _Codec(NamedTuple):
    """An entry's stored key, with ``{}`` for each index, and the conversions of its value."""

    template: str
    decode: Callable[[Any], Any] = lambda stored: stored
    encode: Callable[[Any], Any] = lambda value: value


def _decode_schema(stored: dict[str, Any]) -> fitted_columns.ColumnSchema:
    spans = [slice(*span) for span in stored["marks"]]
    return fitted_columns.ColumnSchema(stored["names"], spans, stored["types"])


def _encode_schema(schema: fitted_columns.ColumnSchema) -> dict[str, Any]:
    spans = [(span.start, span.stop) for span in schema.categorical_spans]
    return {"names": schema.names, "marks": spans, "types": schema.column_types}


def _decode_mixture(stored: list[tuple[float, Any]]) -> categorical.Mixture:
    def decode_model(model: Any) -> Any:
        if isinstance(model, int):
            return model
        if "trees" in model:
            return categorical.Forest(model["owner"], model["trees"], model["last"], model["share"])
        return categorical.ContingencyTable(model["other"], model["starts"], model["table"])

    return [(weight, decode_model(model)) for weight, model in stored]


def _encode_mixture(mixture: categorical.Mixture) -> list[tuple[float, Any]]:
    def encode_model(model: Any) -> Any:
        if isinstance(model, categorical.Forest):
            return {
                "owner": model.x_column,
                "trees": model.classifiers,
                "last": model.last_class,
                "share": model.last_code_fraction,
            }
        if isinstance(model, categorical.ContingencyTable):
            return {
                "other": model.predictor_column,
                "starts": model.bin_edges,
                "table": model.frequencies,
            }
        return model

    return [(weight, encode_model(model)) for weight, model in mixture]


_TABLE_CODEC = _Codec(
    "categories {}",
    lambda stored: CategoryTable(*to_numpy(stored)),
    lambda table: torch.from_numpy(np.stack(table)),
)
_CODECS: dict[StateKey[Any], _Codec] = {
    fitted_columns.COLUMN_SCHEMA: _Codec("columns", _decode_schema, _encode_schema),
    sens.HAS_GROUPS: _Codec("grouped"),
    sens.GROUP_LABELS: _Codec("groups"),
    sens.GROUP_SIZES: _Codec("group sizes"),
    bounds.KNOWN_SUMMARY: _Codec("observed", Summary._make),
    categories.OBSERVED_BLOCK_COLUMNS: _Codec("seen {}"),
    categories.CATEGORY_TABLE: _TABLE_CODEC,
    epsilon.EPSILON: _Codec("epsilon", epsilon.Epsilon._make),
    relations.PASS_THROUGH_RELATIONS: _Codec("relays"),
    read.IS_FILLED_INDIRECTLY: _Codec("incomplete"),
    read.MEAN_DEGREE: _Codec("mean degree"),
    HASHES_IDENTITY: _Codec("identity"),
    problem.COLUMN_MEAN: _Codec("mean"),
    problem.VALUE_RANGE: _Codec("ends"),
    problem.HAS_EDGES: _Codec("linked"),
    problem.PERCENTILE_RANGE: _Codec("bulk", PercentileRange._make),
    problem.OUTLIER_FENCES: _Codec("fences"),
    fixed_steps.EMPTY_COLUMNS: _Codec("solve/unseen"),
    indicators.CODES_PER_BLOCK: _Codec("solve/codes at once"),
    standardization.COLUMN_SCALES: _Codec("solve/scales"),
    standardization.VARYING_COLUMNS: _Codec("solve/varying"),
    confidence.COLUMN_MOMENTS: _Codec("moments"),
    propagation.WINSORIZED_MEAN: _Codec("solve/tamed mean"),
    neighbor_prediction.NEIGHBOR_WEIGHTS: _Codec("solve/neighbors"),
    refinement.RESIDUAL_SCALE_AND_RANGE: _Codec("spread"),
    refinement.STACKING_WEIGHTS: _Codec("rest/weights"),
    refinement.CALIBRATION_WEIGHTS: _Codec("curve/weights"),
    ridge.RESIDUAL_OPERATOR: _Codec("rest"),
    ensemble.HAS_NODE_WEIGHTS: _Codec("node weights"),
    ensemble.TRUST_TABLE: _Codec("trust"),
    predictors.PREDICTORS: _Codec("predictors {}"),
    numeric.RESIDUAL_TREES: _Codec("trees {}"),
    categorical.MIXTURE: _Codec("mixture {}", _decode_mixture, _encode_mixture),
}
_SCOPE_TEMPLATES: dict[StateKey[None], str] = {
    propagation.WINSORIZED_SCOPE: "tamed/",
    ensemble.EDGELESS_SCOPE: "edgeless/",
    indicators.JOINT_SCOPE: "joint/",
    indicators.INDICATOR_SCOPE: "{} from {}/",
    HOP_SCOPE: "hop {}/",
}
# The names of ``Problem.learn`` follow it. Some of the entries above do too.
_USER_PREFIX = "solve/"
# A record omits these entries when they have these values.
_DEFAULTS: dict[StateKey[Any], Any] = {
    sens.GROUP_LABELS: None,
    sens.GROUP_SIZES: None,
    relations.PASS_THROUGH_RELATIONS: None,
    read.IS_FILLED_INDIRECTLY: False,
}


def encode_state(state: FittedState) -> Record:
    """Return the record of a fit. The order of its keys is part of a ``Fitted``'s digest."""
    record: Record = {}
    for (*scope, key), value in state.entries.items():
        prefix = "".join(_SCOPE_TEMPLATES[StateKey(s.name)].format(*s.index) for s in scope)
        for name, stored in _encode_entry(key, value).items():
            if prefix + name in record:
                raise ValueError(
                    f"The built-in imputers store a statistic under the name of the {key}: pass "
                    "another name to problem.learn"
                )
            record[prefix + name] = stored
    return record


def decode_state(record: Record) -> FittedState:
    """Return the state to serve with. Raise if the record is inconsistent."""
    by_scope: dict[StatePath, Record] = defaultdict(dict, {(): {}})
    for path, stored in record.items():
        scope, name = _split_scope(path)
        by_scope[scope][name] = stored
    entries: dict[StatePath, Any] = {(key,): value for key, value in _DEFAULTS.items()}
    try:
        _check_corrections(by_scope[()])
        for scope, scope_record in by_scope.items():
            if not scope or scope[-1].name == HOP_SCOPE.name:
                entries[*scope, HASHES_IDENTITY] = False
                entries[*scope, NUMERIC_CORRECTION] = _pop_numeric_correction(scope_record)
                entries[*scope, CATEGORICAL_CORRECTION] = _pop_categorical_correction(scope_record)
            if "rest" in scope_record and "trust" not in scope_record:
                entries[*scope, ensemble.HAS_NODE_WEIGHTS] = False
            for name, stored in scope_record.items():
                for key, value in _decode_entry(name, stored).items():
                    entries[*scope, key] = value
    except KeyError as error:
        raise ValueError(
            f"The stored fit lacks its entry {error}: copy it again, or fit again"
        ) from None
    return FittedState(Mode.SERVE, entries)


def migrate_unversioned_pickle(attributes: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of an unversioned ``Fitted`` pickle to the versioned state."""

    def to_plain(model: Any) -> Any:
        return vars(model) if isinstance(model, classes._Forest | classes._Tally) else model

    records: Records = attributes["_state"]
    for record in records.values():
        for path in record:
            if _match_template("mixture {}", _split_scope(path)[1]) is not None:
                record[path] = [(weight, to_plain(model)) for weight, model in record[path]]
    transform, digest = attributes["transform"], attributes["_digest"]
    return {"version": 1, "transform": transform, "records": records, "digest": digest}


def _encode_entry(key: StateKey[Any], value: Any) -> Record:
    if key == NUMERIC_CORRECTION:
        return _encode_numeric_correction(value)
    if key == CATEGORICAL_CORRECTION:
        return _encode_categorical_correction(value)
    if key.name == problem.USER_STATISTIC.name:
        return {f"{_USER_PREFIX}{key.index[0]}": value}
    if key in _DEFAULTS and value is _DEFAULTS[key]:
        return {}
    codec = _CODECS[StateKey(key.name)]
    return {codec.template.format(*key.index): codec.encode(value)}


def _decode_entry(name: str, stored: Any) -> dict[StateKey[Any], Any]:
    """Return the entry under each key that it may have: a user's name can equal a built-in one."""
    entries = {}
    if name.startswith(_USER_PREFIX):
        entries[problem.USER_STATISTIC.with_index(name.removeprefix(_USER_PREFIX))] = stored
    for key, codec in _CODECS.items():
        if (index := _match_template(codec.template, name)) is not None:
            entries[key.with_index(*index)] = codec.decode(stored)
    if not entries:
        raise ValueError(
            f"The stored fit has an unknown entry {name!r}: copy it again, or fit again"
        )
    return entries


def _encode_numeric_correction(correction: FittedCorrection) -> Record:
    if type(correction) is FittedIdentity:
        return {}
    if type(correction) is FittedShift:
        return {"shift": correction.amount}
    if type(correction) is FittedQuantileMap:
        return {
            "stairs": correction.quantile_map,
            "moves known": correction.maps_known,
            "uninformed map": correction.uninformed_map,
        }
    return {"correction": (get_class_name(type(correction)), vars(correction))}


def _pop_numeric_correction(record: Record) -> FittedCorrection:
    if "shift" in record:
        return FittedShift(record.pop("shift"))
    if "stairs" in record or "moves known" in record:
        quantile_map = QuantileMap(*record.pop("stairs"))
        uninformed = None if quantile_map.support is None else record.pop("uninformed map")
        uninformed_map = None if uninformed is None else QuantileMap(*uninformed)
        return FittedQuantileMap(quantile_map, record.pop("moves known"), uninformed_map)
    if "correction" in record:
        class_name, attributes = record.pop("correction")
        return find_subclass(FittedCorrection, class_name, "The stored fit")(**attributes)
    return FittedIdentity()


def _encode_categorical_correction(correction: FittedCategoricalCorrection) -> Record:
    record = {}
    if (blocks := correction.detected_blocks) is not None:
        for columns, table in blocks:
            record[_TABLE_CODEC.template.format(columns.start)] = _TABLE_CODEC.encode(table)
        record["blocks"] = [(columns.start, columns.stop) for columns, _ in blocks]
    for column, weights in correction.weights.items():
        record[f"weights {column}"] = torch.from_numpy(weights)
    for column, weights in correction.uninformed_weights.items():
        record[f"uninformed weights {column}"] = torch.from_numpy(weights)
    return record


def _pop_weights(record: Record, template: str) -> dict[int, np.ndarray]:
    indices = {name: _match_template(template, name) for name in record}
    return {index[0]: to_numpy(record.pop(name)) for name, index in indices.items() if index}


def _pop_categorical_correction(record: Record) -> FittedCategoricalCorrection:
    weights = _pop_weights(record, "weights {}")
    uninformed_weights = _pop_weights(record, "uninformed weights {}")
    if "blocks" not in record:
        return FittedCategoricalCorrection(weights, None, uninformed_weights)
    blocks = []
    for start, stop in record.pop("blocks"):
        table = _TABLE_CODEC.decode(record.pop(_TABLE_CODEC.template.format(start)))
        blocks.append(OneHotBlock(slice(start, stop), table))
    return FittedCategoricalCorrection(weights, blocks, uninformed_weights)


def _check_corrections(record: Record) -> None:
    """Raise a ``KeyError`` if a column with a finite ε would be served without its correction.

    An absent correction means the identity, so its absence must agree with the other entries.
    """
    if "groups" not in record and record.keys() & {"shift", "stairs", "blocks", "correction"}:
        raise KeyError("groups")
    if "stairs" in record and "blocks" not in record:
        raise KeyError("blocks")
    if "groups" not in record or "epsilon" not in record:
        return
    is_constrained = epsilon.Epsilon(*record["epsilon"]).limits[0].isfinite()
    for start, stop in [*record["columns"]["marks"], *record.get("blocks", ())]:
        if is_constrained[start:stop].any() and f"weights {start}" not in record:
            raise KeyError(f"weights {start}")
        is_constrained[start:stop] = False
    # Only matching searches for blocks, and it maps every numeric column with a finite ε.
    if "blocks" in record and is_constrained.any() and not record.keys() & {"stairs", "correction"}:
        raise KeyError("stairs")


def _split_scope(path: str) -> tuple[StatePath, str]:
    """Return the scopes at the start of a stored key, and the rest of it."""
    head, separator, tail = path.partition("/")
    for key, template in _SCOPE_TEMPLATES.items():
        if (index := _match_template(template, head + separator)) is not None:
            scope, name = _split_scope(tail)
            return (key.with_index(*index), *scope), name
    return (), path


def _match_template(template: str, text: str) -> list[Any] | None:
    """Return the indices, each an integer or None, with which ``template`` gives ``text``."""
    match = re.fullmatch(template.replace("{}", r"(\d+|None)"), text)
    return match and [None if group == "None" else int(group) for group in match.groups()]
