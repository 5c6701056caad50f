"""Rerun the papers' experiments. The same command resumes an interrupted run."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch_geometric.data import Data

from pyg_fair_impute.evaluation.papers.run import Run
from pyg_fair_impute.evaluation.papers.sizes import SIZES

_EXPERIMENT_MODULES = {"appendix": "appendix", "nifty": "nifty", "parity": "linear_parity"}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    args = parser.parse_args(arguments)
    if args.experiment != "parity" and find_spec("matplotlib") is None:
        parser.error("The figures need matplotlib: pip install 'pyg-fair-impute[plot]'")
    if args.experiment == "nifty" and args.imputer:
        parser.error("NIFTY's experiments impute nothing: use --imputer with appendix or parity")
    try:
        graph = None if args.graph is None else _import_object(args.graph)
        if not isinstance(graph, Data | None):
            raise ValueError(
                f"--graph must name a Data: take a dataset's with [0] (got {type(graph).__name__})"
            )
        imputers = {name: _import_object(name) for name in args.imputer}
        run = Run(SIZES[args.size], args.data, args.out / args.size, args.device, imputers, graph)
        import_module(f"{__package__}.{_EXPERIMENT_MODULES[args.experiment]}").run_experiments(run)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command resumes.\n")
    print(f"The results are in {run.output_directory}")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m pyg_fair_impute.evaluation", description=__doc__)
    add = parser.add_argument
    add(
        "experiment",
        choices=list(_EXPERIMENT_MODULES),
        help="appendix: the fair-imputation paper's Tables 3-7 and Figures 2-12; nifty: its tables "
        "and lambda sweep; parity: a linear model with and without epsilon = 0",
    )
    add("--size", choices=SIZES, default="quick", help="default: quick")
    add("--data", type=Path, default=Path("data"), help="the datasets' root; default: data")
    add("--out", type=Path, default=Path("results"), help="default: results")
    add("--device", default="cpu", help="default: cpu")
    add(
        "--imputer",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="a custom transform, to run in addition to the paper's; may be repeated",
    )
    add("--graph", metavar="MODULE:NAME", help="a custom Data, to use instead of the real graphs")
    return parser


def _import_object(name: str) -> Any:
    """Import and return the object that ``name``, of the form ``module:attribute``, refers to."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"That object cannot be imported ({error}): write mine:imputer for the variable "
            f"imputer in mine.py (got {name!r})"
        ) from error
