"""The ``pyg-fair-impute`` command-line interface."""

from pyg_fair_impute.cli.command import main

__all__ = ["main"]
