"""The settings, seeds and epoch limits of each experiment, for each value of ``--size``."""

from dataclasses import dataclass
from itertools import product

from pyg_fair_impute.nn import ENCODERS

Pairs = tuple[tuple[float, float], ...]

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
EPSILONS = (0.0, 0.025, 0.05, None)
_ALL_PAIRS = tuple(product(LEVELS, LEVELS))
_ANTIDIAGONAL_PAIRS = ((0.1, 0.9), (0.5, 0.5), (0.9, 0.1))
_EXTREME_EPSILONS = (0.0, None)
_LAMBDAS = tuple(step / 10 for step in range(11))


@dataclass(frozen=True)
class TableSize:
    """The size of one appendix table.

    ``settings`` are group fractions, pairs of link rates or pairs of missing rates.
    """

    settings: tuple[float, ...] | Pairs
    seed_count: int
    epsilons: tuple[float | None, ...] = EPSILONS
    max_epochs: int | None = None


@dataclass(frozen=True)
class NiftySize:
    """The size of one graph's table of encoders, and of its λ sweep."""

    encoders: tuple[str, ...]
    seed_count: int
    lambdas: tuple[float, ...]
    lambda_seed_count: int
    max_epochs: int | None = None


@dataclass(frozen=True)
class RunSize:
    """The sizes of all experiments for one value of ``--size``."""

    sbm_node_count: int
    figure_seed_count: int
    tables: dict[str, TableSize]
    nifty: dict[str, NiftySize]
    parity_seed_count: int


SIZES = {
    "quick": RunSize(
        sbm_node_count=300,
        figure_seed_count=2,
        tables={
            "sizes": TableSize((0.3, 0.7), 2, _EXTREME_EPSILONS, 100),
            "links": TableSize(((0.1, 0.5), (0.5, 0.5)), 2, _EXTREME_EPSILONS, 100),
            "german": TableSize(((0.5, 0.5),), 2, _EXTREME_EPSILONS, 100),
            "credit": TableSize(((0.5, 0.5),), 2, _EXTREME_EPSILONS, 30),
        },
        nifty={
            "german": NiftySize(ENCODERS, 2, (0.0, 0.5, 0.9), 2, 300),
            "bail": NiftySize(("gcn",), 2, (0.0, 0.9), 2, 100),
            "credit": NiftySize(("gcn",), 2, (0.0, 0.9), 2, 100),
        },
        parity_seed_count=2,
    ),
    "medium": RunSize(
        sbm_node_count=1000,
        figure_seed_count=3,
        tables={
            "sizes": TableSize(LEVELS, 2),
            "links": TableSize(_ANTIDIAGONAL_PAIRS, 2),
            "german": TableSize(_ANTIDIAGONAL_PAIRS, 3),
            "credit": TableSize(((0.5, 0.5),), 2, _EXTREME_EPSILONS),
        },
        nifty={
            "german": NiftySize(ENCODERS, 5, (0.0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0), 3),
            "bail": NiftySize(("gcn", "gin"), 2, (0.0, 0.5, 0.9), 1),
            "credit": NiftySize(("gcn",), 2, (0.0, 0.5, 0.9), 1),
        },
        parity_seed_count=5,
    ),
    "full": RunSize(
        sbm_node_count=1000,
        figure_seed_count=5,
        tables={
            "sizes": TableSize(LEVELS, 5),
            **{name: TableSize(_ALL_PAIRS, 5) for name in ("links", "german", "credit")},
        },
        nifty={name: NiftySize(ENCODERS, 5, _LAMBDAS, 5) for name in ("german", "bail", "credit")},
        parity_seed_count=5,
    ),
}
