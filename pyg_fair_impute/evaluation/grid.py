"""Validation of a sweep's settings, and their serialized form."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Any

import torch
from torch_geometric.data import Data

from pyg_fair_impute.constraints.registry import get_projection_names
from pyg_fair_impute.data import Sens, checks
from pyg_fair_impute.data.epsilon import OBSERVED
from pyg_fair_impute.evaluation.classifier import Cut, check_scoring_options
from pyg_fair_impute.evaluation.recipe import Recipe, to_recipe
from pyg_fair_impute.evaluation.store import Row
from pyg_fair_impute.evaluation.synthetic import Synthetic
from pyg_fair_impute.transforms.constrained import ConstrainedTransform
from pyg_fair_impute.transforms.fingerprint import compute_fingerprint
from pyg_fair_impute.transforms.mask_features import MaskFeatures

type Dataset = Data | Callable[[int], Data]
Transform = Callable[[Data], Data]
Rate = float | Mapping[Any, float]


@dataclass(frozen=True, eq=False)
class Grid:
    """All settings that determine a sweep's rows, except the seeds.

    If ``models`` is empty, each row has None as its model and cut.
    """

    datasets: dict[str, Dataset]
    imputers: dict[str, Transform | None]
    rates: dict[str, Rate]
    epsilons: list[float | str | None]
    projection: str
    models: dict[str, Recipe]
    cuts: list[Cut]
    target: str
    kind: Any
    noise: float
    sens: Sens
    unknown_group: Any
    device: torch.device

    def __post_init__(self) -> None:
        checks.check_choice("target", self.target, "y", "groups")
        checks.check_choice("kind", self.kind, "uniform", "structural")
        checks.check_choice(
            "projection", self.projection, *get_projection_names(has_dynamics=False)
        )
        for cut in self.cuts:
            check_scoring_options(cut, self.noise)
        for name, dataset in self.datasets.items():
            if not (isinstance(dataset, Data) or callable(dataset)):
                raise ValueError(
                    "A dataset must be a Data, or a function from a seed to one: take its graph "
                    f"with [0] (got a {type(dataset).__name__} for {name!r})"
                )
            if self.target == "groups" and not isinstance(dataset, Synthetic):
                raise ValueError(
                    "Inferring real people's groups can harm them, so target='groups' takes only "
                    f"Synthetic datasets: use target='y' (got the dataset {name!r})"
                )
        for name, imputer in self.imputers.items():
            if isinstance(imputer, type) or not (imputer is None or callable(imputer)):
                raise ValueError(
                    "An imputer must be a transform: build it, as in GlobalMean() (got "
                    f"{imputer!r} for {name!r})"
                )
            if isinstance(imputer, ConstrainedTransform) and imputer.epsilon is not None:
                raise ValueError(
                    "The sweep sets ε, so that each row records it: move it to epsilons= (got "
                    f"epsilon={imputer.epsilon} in {name!r})"
                )

    @property
    def model_cut_pairs(self) -> list[tuple[Any, Any]]:
        """The ``(model, cut)`` pair of each row that one imputation produces."""
        return list(product(self.models, self.cuts)) or [(None, None)]

    def load_graph(self, name: str, seed: int) -> Data:
        """Return a copy of the dataset ``name`` for ``seed``, on the sweep's device."""
        dataset = self.datasets[name]
        data = dataset if isinstance(dataset, Data) else dataset(seed)
        if not isinstance(data, Data):
            raise ValueError(
                "A dataset's function must return a Data: take its graph with [0] (got a "
                f"{type(data).__name__} for {name!r})"
            )
        return data.clone().to(self.device)

    def serialize_settings(self) -> Row:
        """Return the settings stored in the file's header, which a resumed sweep must match."""

        def sample_dataset(name: str, dataset: Dataset) -> Any:
            return dataset if isinstance(dataset, Data | Synthetic) else self.load_graph(name, 0)

        # Files with no "projection" key were written with "once".
        has_other_transforms = not all(
            isinstance(imputer, ConstrainedTransform) for imputer in self.imputers.values()
        )
        records_projection = (
            has_other_transforms and self.epsilons != [None] and self.projection != "once"
        )
        return {
            "datasets": {
                name: compute_fingerprint(sample_dataset(name, dataset))
                for name, dataset in self.datasets.items()
            },
            "imputers": {
                name: compute_fingerprint(imputer) for name, imputer in self.imputers.items()
            },
            "rates": list(self.rates),
            "epsilons": self.epsilons,
            "models": {name: compute_fingerprint(recipe) for name, recipe in self.models.items()},
            "cuts": self.cuts,
            "options": {
                "target": self.target,
                "kind": self.kind,
                "noise": float(self.noise),
                "sens": compute_fingerprint(self.sens),
                "unknown_group": compute_fingerprint(self.unknown_group),
                "device": self.device.type,
                **({"projection": self.projection} if records_projection else {}),
            },
        }


def check_named_items(name: str, items: Any) -> dict[str, Any]:
    """Return the argument ``name`` as a dict, which must be non-empty and have string keys."""
    if not isinstance(items, Mapping) or not items or {type(key) for key in items} != {str}:
        raise ValueError(
            f"{name} must map at least one name to its object: pass {{'name': ...}} (got {items!r})"
        )
    return dict(items)


def check_distinct_items[Item](name: str, items: Any, check: Callable[[Any], Item]) -> list[Item]:
    """Return ``check(item)`` for each item, raising if there are none or any is repeated."""
    is_sequence = isinstance(items, Iterable) and not isinstance(items, str | Mapping)
    checked = [check(item) for item in items] if is_sequence else []
    if not checked or any(item in checked[:index] for index, item in enumerate(checked)):
        raise ValueError(f"{name} must list one or more values, each once (got {items!r})")
    return checked


def read_rates(rates: Any) -> dict[str, Rate]:
    """Validate the missing rates, and return them keyed by the text of their ``rate`` column."""
    checked = check_distinct_items("rates", rates, lambda rate: MaskFeatures(rate).rate)
    return {_format_rate(rate): rate for rate in checked}


def read_epsilons(epsilons: Any) -> list[float | str | None]:
    def check_epsilon(epsilon: Any) -> float | str | None:
        if epsilon is None or epsilon == OBSERVED:
            return epsilon
        return checks.check_number(
            "ε", epsilon, lambda value: 0 <= value < inf, "None, 'observed', or at least 0"
        )

    return check_distinct_items("epsilons", epsilons, check_epsilon)


def read_models(models: Any, max_epochs: int | None) -> dict[str, Recipe]:
    """Return a ``Recipe`` by name for each of ``models``, a sequence of names or a mapping."""
    if not models:
        return {}
    if not isinstance(models, Mapping):
        models = {name: name for name in check_distinct_items("models", models, lambda name: name)}
    return {
        name: to_recipe(model, max_epochs)
        for name, model in check_named_items("models", models).items()
    }


def _format_rate(rate: Rate) -> str:
    if isinstance(rate, Mapping):
        return ", ".join(f"{group}: {group_rate}" for group, group_rate in rate.items())
    return str(rate)
