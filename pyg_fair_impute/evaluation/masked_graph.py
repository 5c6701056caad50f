"""One masked graph of a sweep, and the metrics of each imputer and model on it."""

from collections.abc import Iterator, Mapping
from copy import copy, deepcopy
from dataclasses import asdict, fields
from typing import Any

from torch import Tensor
from torch_geometric.data import Data

from pyg_fair_impute import metrics
from pyg_fair_impute.data import get_node_sets, read_features
from pyg_fair_impute.data.nodes import get_hop_names
from pyg_fair_impute.errors import ConvergenceError, InfeasibleError
from pyg_fair_impute.evaluation.classifier import Evaluation
from pyg_fair_impute.evaluation.grid import Grid, Rate, Transform
from pyg_fair_impute.evaluation.store import Row
from pyg_fair_impute.evaluation.training import train
from pyg_fair_impute.evaluation.training_loop import seed_generators
from pyg_fair_impute.pipeline.shared_estimate import SharedEstimate
from pyg_fair_impute.transforms.constrained import ConstrainedTransform
from pyg_fair_impute.transforms.fair_projection import FairProjection
from pyg_fair_impute.transforms.fingerprint import compute_fingerprint
from pyg_fair_impute.transforms.mask_features import MaskFeatures

METRIC_COLUMNS = (
    "reconstruction_error",
    "missing_error",
    "discrimination_risk",
    "alpha",
    *(field.name for field in fields(Evaluation)),
    "group_accuracy",
)
_EDGE_ATTRIBUTES = ("edge_index", "edge_weight", "adj_t")


class MaskedGraph:
    """A graph with one mask, shared by all imputers and models so that comparisons are paired."""

    def __init__(self, grid: Grid, data: Data, rate: Rate, seed: int) -> None:
        self._grid = grid
        self._seed = seed
        self._group_options: dict[str, Any] = {
            "sens": grid.sens,
            "unknown_group": grid.unknown_group,
        }
        self._truth = read_features(get_node_sets(data)[0])
        self._masked = MaskFeatures(rate, kind=grid.kind, seed=seed, **self._group_options)(data)
        for name in get_hop_names(data):  # Hops of the complete x would leak the masked entries.
            del self._masked[name]
        rates_by_group = rate if isinstance(rate, Mapping) else {}
        self._rate_columns = {
            f"rate_{group}": group_rate for group, group_rate in rates_by_group.items()
        }
        # The last imputer's name, input graph and unconstrained estimate.
        self._cached_estimate: tuple[str, Data, SharedEstimate] | None = None
        self._alpha_cache: dict[str, float | None] = {}
        # Metrics by cut, keyed by the fingerprint of the model's input and the model's name.
        self._metrics_cache: dict[tuple[str, str], dict[str, Row]] = {}

    def iter_rows(
        self, imputer_name: str, epsilon: float | str | None, model_cut_pairs: list[tuple[Any, Any]]
    ) -> Iterator[Row]:
        """Yield the metrics for each ``(model, cut)`` pair. Those that do not apply are None."""
        row = {**self._rate_columns, **dict.fromkeys(METRIC_COLUMNS), "error": None}
        try:
            filled = self._impute_graph(imputer_name, epsilon)
        except (InfeasibleError, ConvergenceError) as error:
            yield from [{**row, "error": f"{type(error).__name__}: {error}"}] * len(model_cut_pairs)
            return
        row |= self._compute_errors(filled.x)
        row["discrimination_risk"] = metrics.discrimination_risk(filled, **self._group_options)
        row["alpha"] = self._compute_alpha(imputer_name)
        for model, cut in model_cut_pairs:
            yield row if model is None else row | self._evaluate_model(filled, model)[cut]

    def _impute_graph(self, name: str, epsilon: float | str | None) -> Data:
        """Return the graph filled by the imputer ``name`` at ``epsilon``.

        Rows are ordered by imputer, so caching the last estimate solves once for all values of ε.
        """
        if self._cached_estimate is None or self._cached_estimate[0] != name:
            imputer = self._grid.imputers[name]
            data = self._masked
            if not isinstance(imputer, ConstrainedTransform) or imputer.attr != "x":
                data = self._apply_transform(name, imputer)
                imputer = FairProjection(None, projection=self._grid.projection)
            # The imputer's explicit group options take precedence over the sweep's.
            if imputer.sens in ("sens", self._grid.sens) and imputer.unknown_group is None:
                imputer = imputer.with_options(**self._group_options)
            elif imputer.sens == "sens":
                imputer = imputer.with_options(sens=self._grid.sens)
            with seed_generators(self._seed, self._grid.device):
                estimate = SharedEstimate(
                    imputer.build_config(), read_features(get_node_sets(data)[0])
                )
            self._cached_estimate = (name, data, estimate)
        _, data, estimate = self._cached_estimate
        return copy(data).update({"x": estimate.apply_epsilon(epsilon)[0].reshape(data.x.shape)})

    def _apply_transform(self, name: str, imputer: Transform | None) -> Data:
        """Return the masked graph with the ``x``, hops and edges that ``imputer`` produces.

        Labels, groups and splits stay those of the masked graph.
        """
        filled = copy(self._masked)
        if imputer is not None:
            # The transform may use random numbers, keep state or modify its input.
            with seed_generators(self._seed, self._grid.device):
                result = deepcopy(imputer)(self._masked.clone())
            x = getattr(result, "x", None)
            if not isinstance(x, Tensor) or x.shape != filled.x.shape:
                raise ValueError(
                    f"An imputer must return the graph, with an x of shape {list(filled.x.shape)}: "
                    f"correct {name!r} (got {list(x.shape) if isinstance(x, Tensor) else 'no x'})"
                )
            filled.update({key: result[key].detach() for key in ("x", *get_hop_names(result))})
            if any(key in result for key in _EDGE_ATTRIBUTES):
                for key in _EDGE_ATTRIBUTES:
                    filled[key] = result.get(key)
        if filled.x.isnan().any():
            raise ValueError(
                "An imputer must fill every NaN of x: pass one that does, or rates=[0] for a "
                f"complete graph (got NaN after {name!r})"
            )
        return filled

    def _compute_errors(self, x: Tensor) -> Row:
        """Return the reconstruction errors of ``x``.

        Entries that were missing before masking have no ground truth, and count as zero.
        """
        truth = self._truth.x
        originally_missing = self._truth.missing
        scored_mask = self._masked.missing_mask.reshape(truth.shape) & ~originally_missing
        truth = truth.masked_fill(originally_missing, 0)
        if not (truth[scored_mask].any() or (self._truth.categorical_spans and scored_mask.any())):
            return {}
        result = Data(
            x=x.reshape(truth.shape).masked_fill(originally_missing, 0), missing_mask=scored_mask
        )
        result.categorical = self._masked.get("categorical")
        return {
            "reconstruction_error": metrics.reconstruction_error(result, truth),
            "missing_error": metrics.reconstruction_error(result, truth, missing_only=True),
        }

    def _compute_alpha(self, name: str) -> float | None:
        """Return the contraction coefficient α of the imputer ``name``, or None if undefined."""
        if name not in self._alpha_cache:
            imputer: Any = self._grid.imputers[name]
            try:
                alpha = metrics.contraction_coefficient(
                    self._masked, imputer, **self._group_options
                )
            except ValueError:  # α is defined for two groups and the paper's four imputers.
                alpha = None
            self._alpha_cache[name] = alpha
        return self._alpha_cache[name]

    def _evaluate_model(self, filled: Data, model: str) -> dict[str, Row]:
        """Train ``model`` on ``filled``, and return its metrics for each cut."""
        # An inactive ε leaves x unchanged and training is seeded, so results can be reused.
        inputs = [filled.get(key) for key in ("x", *_EDGE_ATTRIBUTES, *get_hop_names(filled))]
        grid = self._grid
        key = (compute_fingerprint(inputs), model)
        if key in self._metrics_cache:
            return self._metrics_cache[key]
        if grid.target == "groups":
            filled = copy(filled).update({"y": filled.sens})
        classifier = train(filled, grid.models[model], self._seed, **self._group_options)
        self._metrics_cache[key] = {
            cut: {"group_accuracy": classifier.accuracy(cut=cut), "epochs": classifier.epochs}
            if grid.target == "groups"
            else asdict(classifier.evaluate(cut=cut, noise=grid.noise))
            for cut in grid.cuts
        }
        return self._metrics_cache[key]
