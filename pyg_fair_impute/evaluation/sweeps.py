"""A resumable sweep over every combination of settings."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from tqdm import tqdm

from pyg_fair_impute.data import Sens, checks
from pyg_fair_impute.evaluation.classifier import Cut
from pyg_fair_impute.evaluation.grid import (
    Dataset,
    Grid,
    Rate,
    Transform,
    check_distinct_items,
    check_named_items,
    read_epsilons,
    read_models,
    read_rates,
)
from pyg_fair_impute.evaluation.masked_graph import MaskedGraph
from pyg_fair_impute.evaluation.recipe import Model
from pyg_fair_impute.evaluation.store import KEY_COLUMNS, Row, Store, build_frame, open_store
from pyg_fair_impute.linalg.processes import preserve_start_method


def sweep(
    path: str | os.PathLike[str],
    datasets: Mapping[str, Dataset],
    imputers: Mapping[str, Transform | None],
    *,
    rates: Iterable[Rate] = (0.5,),
    epsilons: Iterable[float | str | None] = (None,),
    projection: Literal["match", "once"] = "match",
    models: Sequence[str] | Mapping[str, Model] = ("linear",),
    seeds: Iterable[int] = range(5),
    cuts: Iterable[Cut] = ("argmax",),
    max_epochs: int | None = None,
    kind: Literal["uniform", "structural"] = "uniform",
    target: Literal["y", "groups"] = "y",
    noise: float = 1.0,
    sens: Sens = "sens",
    unknown_group: Any = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """Mask, impute, train and evaluate every combination, and return one row for each.

    Each row is written once it is computed. The same call resumes a sweep that was stopped,
    and may add seeds. An imputation that is infeasible or does not converge gives rows with an
    ``error`` and no metrics. Any other error stops the sweep.

    Every imputer gets the same masks, and the graph's split is used. From another library's
    transform, ``x``, the edges and any hops are used. On resuming, a change in a graph, an
    imputer's attribute, a function's source or the device type raises, and leaves the file
    unchanged. A change in a class's code, or in a global that a function reads, is not detected. A
    ``.lock`` file next to ``path`` prevents concurrent writers.

    Args:
        path: The file of rows, in JSON Lines. :func:`read_sweep` opens it.
        datasets: By name, a graph or a function from a seed to one, such as :class:`Synthetic`.
        imputers: By name, any transform that fills the NaN in ``x``; it also gets
            ``missing_mask``. None leaves ``x`` as it is, for ``rates=[0]``.
        rates: Missing rates, each a float or ``{group: rate}``.
        epsilons: Values of ε or ``"observed"``, with None for no constraint. An ``Imputer`` gets it
            as its option, and any other transform is followed by ``FairProjection``.
        projection: The option of that ``FairProjection``. It does not affect an ``Imputer``.
        models: Names in ``MODELS``, or by name anything that :func:`evaluate` takes. With none,
            only the imputation is measured.
        seeds: Each seeds the mask, the model and a dataset's function.
        cuts: Values of :func:`evaluate`'s ``cut``. They share one training run.
        max_epochs: As for :func:`evaluate`, for every model.
        kind: As for ``MaskFeatures``.
        target: With ``"groups"``, the models predict the group and give ``group_accuracy``, the
            paper's MI. It is allowed only on :class:`Synthetic` datasets.
        noise: As for :func:`evaluate`.
        sens: The attribute with the groups, for the mask, ε and the metrics.
        unknown_group: A value of ``sens`` that means "in no group".
        device: The device to impute and train on.
        progress: Show a progress bar on standard error.

    Raises:
        ValueError: If the file holds results for other settings, or another sweep is writing it.

    Example:
        >>> import tempfile
        >>> from pyg_fair_impute import NeighborMean
        >>> from pyg_fair_impute.evaluation import Synthetic
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     rows = sweep(
        ...         Path(directory, "rows.jsonl"),
        ...         {"sbm": Synthetic(200)},
        ...         {"neighbors": NeighborMean()},
        ...         epsilons=[0.1, 0.2],
        ...         seeds=[0],
        ...         progress=False,
        ...     )
        >>> (rows.discrimination_risk <= rows.epsilon + 1e-6).tolist()
        [True, True]
    """
    grid = Grid(
        datasets=check_named_items("datasets", datasets),
        imputers=check_named_items("imputers", imputers),
        rates=read_rates(rates),
        epsilons=read_epsilons(epsilons),
        projection=projection,
        models=read_models(models, max_epochs),
        cuts=check_distinct_items("cuts", cuts, lambda cut: cut),
        target=target,
        kind=kind,
        noise=noise,
        sens=sens,
        unknown_group=unknown_group,
        device=torch.device(device),
    )
    seeds = check_distinct_items("seeds", seeds, lambda seed: checks.check_integer("seed", seed, 0))
    keys = _list_row_keys(grid, seeds)
    settings = grid.serialize_settings()
    with open_store(Path(path), settings) as store:
        completed_count = sum(key in store.rows for key in keys)
        title = Path(path).stem
        with preserve_start_method():
            progress_bar = tqdm(
                desc=title, total=len(keys), initial=completed_count, disable=not progress
            )
        with progress_bar:
            for seed, dataset, rate in product(seeds, grid.datasets, grid.rates):
                for row in _iter_missing_rows(grid, store, dataset, rate, seed):
                    store.append_row(row)
                    progress_bar.update()
        return build_frame([store.rows[key] for key in keys], settings)


def _list_row_keys(grid: Grid, seeds: list[int]) -> list[tuple[Any, ...]]:
    """Return the key of every row, in the order in which the rows are computed."""
    combinations = product(
        seeds, grid.datasets, grid.rates, grid.imputers, grid.epsilons, grid.model_cut_pairs
    )
    return [
        (dataset, rate, imputer, epsilon, model, cut, seed)
        for seed, dataset, rate, imputer, epsilon, (model, cut) in combinations
    ]


def _iter_missing_rows(
    grid: Grid, store: Store, dataset: str, rate: str, seed: int
) -> Iterator[Row]:
    """Compute and yield the rows for one dataset, rate and seed that are not yet in ``store``."""
    masked_graph = None
    for imputer, epsilon in product(grid.imputers, grid.epsilons):
        keys = {
            pair: (dataset, rate, imputer, epsilon, *pair, seed) for pair in grid.model_cut_pairs
        }
        pending_pairs = [pair for pair, key in keys.items() if key not in store.rows]
        if not pending_pairs:
            continue
        if masked_graph is None:
            masked_graph = MaskedGraph(grid, grid.load_graph(dataset, seed), grid.rates[rate], seed)
        rows = masked_graph.iter_rows(imputer, epsilon, pending_pairs)
        for pair, metrics in zip(pending_pairs, rows, strict=True):
            yield dict(zip(KEY_COLUMNS, keys[pair], strict=True)) | metrics
